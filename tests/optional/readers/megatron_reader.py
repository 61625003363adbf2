"""Gives each folder's flags to Megatron-LM's parser, `validate_args` and `TransformerConfig`."""

import json
import os
import sys
import typing
from pathlib import Path

import typing_extensions

typing.override = typing_extensions.override  # all that it needs of Python 3.12

USERS_OWN = ["--train-iters", "10", "--lr", "1e-4", "--mock-data", "--tokenizer-type", "NullTokenizer"]
WITHOUT_TRANSFORMER_ENGINE = ["--no-rope-fusion", "--cross-entropy-fusion-impl", "native"]


def read(folder, ranks, environment):
    from megatron.training import arguments

    arguments.get_device_arch_version = lambda: 9  # an H100
    os.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
    os.environ.update(environment, WORLD_SIZE=str(ranks), RANK="0")
    flags = Path(folder, "megatron.args").read_text().split()
    sys.argv = ["pretrain_gpt.py", *flags, *USERS_OWN, *WITHOUT_TRANSFORMER_ENGINE]
    given = arguments.parse_args()
    arguments.validate_args(given)
    config = arguments.core_transformer_config_from_args(given)
    plain = {
        key: value
        for key, value in vars(given).items()
        if isinstance(value, int | float | str | list | tuple)
    }
    head = config.kv_channels
    attention = config.hidden_size * head * 2 * (config.num_attention_heads + config.num_query_groups)
    mlp = config.hidden_size * config.ffn_hidden_size * (2 + config.gated_linear_unit)
    tables = given.vocab_size * config.hidden_size * (1 + given.untie_embeddings_and_output_weights)
    return {
        "ranks": given.data_parallel_size * config.tensor_model_parallel_size * config.context_parallel_size,
        "passes": given.global_batch_size / given.micro_batch_size / given.data_parallel_size,
        "matrices": config.num_layers * (attention + mlp) + tables,
        "arguments": json.loads(json.dumps(plain, default=str)),
    }


print(json.dumps([read(*job) for job in json.load(sys.stdin)]))
