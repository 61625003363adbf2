"""Gives parsed flags to the config classes of the megatron-core that installs on Python 3.11, which has no parser."""

import dataclasses
import json
import sys

import torch
from megatron.core import __version__
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import MLATransformerConfig, TransformerConfig


def read(flags):
    """Returns the flags that no class has a field for."""
    rest = set(flags)
    model = MLATransformerConfig if flags.get("multi_latent_attention") else TransformerConfig
    flags |= {"pipeline_dtype": torch.bfloat16}
    for kind in (model, DistributedDataParallelConfig, OptimizerConfig):
        fields = {field.name for field in dataclasses.fields(kind)}
        kind(**{name: value for name, value in flags.items() if name in fields})
        rest -= fields
    return {"version": __version__, "rest": sorted(rest)}


print(json.dumps([read(flags) for flags in json.load(sys.stdin)]))
