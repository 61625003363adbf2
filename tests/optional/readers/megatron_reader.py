"""Gives each folder's flags to Megatron-LM's parser, `validate_args` and `TransformerConfig`."""

import json
import os
import sys
import typing
from pathlib import Path

import torch
import typing_extensions

typing.override = typing_extensions.override  # all that it needs of Python 3.12

USERS_OWN = ["--train-iters", "10", "--lr", "1e-4", "--mock-data", "--tokenizer-type", "NullTokenizer"]
WITHOUT_TRANSFORMER_ENGINE = ["--no-rope-fusion", "--cross-entropy-fusion-impl", "native"]


def matrices(given, config):
    """The elements of all weights with two or more dimensions."""
    hidden, heads = config.hidden_size, config.num_attention_heads
    if config.multi_latent_attention:
        queries, rank = heads * (config.qk_head_dim + config.qk_pos_emb_head_dim), config.q_lora_rank
        attention = rank * (hidden + queries) if rank else hidden * queries
        attention += hidden * (config.kv_lora_rank + config.qk_pos_emb_head_dim + heads * config.v_head_dim)
        attention += config.kv_lora_rank * heads * (config.qk_head_dim + config.v_head_dim)
    else:
        attention = hidden * config.kv_channels * 2 * (heads + config.num_query_groups)
    experts, routed = config.num_moe_experts or 0, 0
    widths = 0
    if experts:
        routed = config.num_layers if config.moe_layer_freq == 1 else sum(config.moe_layer_freq)
        widths = routed * (
            experts * config.moe_ffn_hidden_size + (config.moe_shared_expert_intermediate_size or 0)
        )
    widths += (config.num_layers - routed) * config.ffn_hidden_size
    tables = given.vocab_size * (1 + given.untie_embeddings_and_output_weights) + routed * experts
    return config.num_layers * attention + hidden * (widths * (2 + config.gated_linear_unit) + tables)


def placement(ranks, config):
    """The layers of each chunk, and the groups of ranks."""
    from megatron.core import parallel_state
    from megatron.core.transformer.transformer_block import get_num_layers_to_build
    from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

    pp, virtual = config.pipeline_model_parallel_size, config.virtual_pipeline_model_parallel_size
    places = [(turn, stage) for turn in (range(virtual) if virtual else [None]) for stage in range(pp)]
    starts, counts = [], []
    parallel_state.set_virtual_pipeline_model_parallel_world_size(virtual)
    for turn, stage in places:
        parallel_state.set_pipeline_model_parallel_rank(stage)
        starts.append(get_transformer_layer_offset(config, turn, stage))
        counts.append(get_num_layers_to_build(config, turn, stage))
    tp, ep = config.expert_tensor_parallel_size, config.expert_model_parallel_size
    mesh = parallel_state.RankGenerator(
        tp=tp, ep=ep, dp=ranks // (tp * ep * pp), pp=pp, cp=1, order="tp-cp-ep-dp-pp"
    )
    return {
        "chunks": [list(range(start, start + count)) for start, count in zip(starts, counts, strict=True)],
        "groups": {axis: sorted(mesh.get_ranks(axis)) for axis in ("pp", "ep", "tp")},
    }


def routing(config, logits):
    """Each token's weight for each expert, and the balancing loss if every layer has these logits."""
    from megatron.core.transformer.moe import moe_utils

    logits, chosen = torch.tensor(logits), config.moe_router_topk
    weights, taken = moe_utils.topk_routing_with_score_function(
        logits,
        chosen,
        config.moe_router_pre_softmax,
        config.moe_router_num_groups,
        config.moe_router_group_topk,
        config.moe_router_topk_scaling_factor,
        config.moe_router_score_function,
    )
    layers = config.num_layers if config.moe_layer_freq == 1 else sum(config.moe_layer_freq)
    loss = moe_utils.switch_load_balancing_loss_func(
        logits.softmax(-1),
        taken.sum(0),
        len(logits),
        chosen,
        config.num_moe_experts,
        config.moe_aux_loss_coeff,
    )
    return {"weights": weights.tolist(), "balancing": layers * loss.item()}


def read(folder, ranks, environment, logits=None):
    from megatron.training import arguments

    arguments.get_device_arch_version = lambda: 9  # an H100
    torch.cuda.get_device_capability = lambda: (9, 0)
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
    inside = config.tensor_model_parallel_size * config.context_parallel_size
    return placement(ranks, config) | {
        "ranks": given.data_parallel_size * inside * config.pipeline_model_parallel_size,
        "routing": logits and routing(config, logits),
        "passes": given.global_batch_size / given.micro_batch_size / given.data_parallel_size,
        "matrices": matrices(given, config),
        "arguments": json.loads(json.dumps(plain, default=str)),
    }


print(json.dumps([read(*job) for job in json.load(sys.stdin)]))
