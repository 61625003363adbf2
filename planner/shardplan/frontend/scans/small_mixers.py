"""Shrinks a config's state-space and linear-attention layers, whose sizes must agree with each other."""

import math
import re
from collections.abc import Mapping
from typing import Any

from shardplan.frontend.scans.hf_scans import NO_LIMIT

FEW_HEADS, FEW_GROUPS = 8, 4
_HEADS = re.compile(r"mamba_n(um)?_heads|n_mamba_heads")
_GROUPS = re.compile(r"(mamba_)?n_?groups")
_LAYER_NUMBERS = ("attn_layer_indices", "hybrid_layer_ids")


def small_mixers(config: Mapping[str, Any], small: Mapping[str, Any], layers: int) -> dict[str, Any]:
    """Returns the settings that fit the mixers of `config` to the rest of `small`. Heads still share their keys."""
    numbers = {key: value for key, value in config.items() if type(value) is int}
    found: dict[str, Any] = {
        key: [n for n in config[key] if n < layers] for key in _LAYER_NUMBERS if config.get(key)
    }
    found |= {key: min(value, FEW_GROUPS) for key, value in numbers.items() if key == "linear_num_heads"}
    if keys := numbers.get("linear_num_key_heads"):
        sharing = min(numbers.get("linear_num_value_heads", keys) // keys, 2)
        found["linear_num_key_heads"] = min(keys, FEW_GROUPS)
        found["linear_num_value_heads"] = min(keys, FEW_GROUPS) * sharing
    if (limit := config.get("time_step_limit")) and isinstance(limit[1], float) and limit[1] >= NO_LIMIT:
        found["time_step_limit"] = [limit[0], math.inf]  # PyTorch cannot clamp float32 to 1e308
    if "attention_hidden_size" in numbers:  # a shared attention block that also reads the embeddings
        found["attention_hidden_size"] = width = 2 * small["hidden_size"]
        found["attention_head_dim"] = width // small["num_attention_heads"]
    heads = small.get("num_heads", 0)
    if key := next(filter(_HEADS.fullmatch, numbers), None):
        inner = small["hidden_size"] * numbers.get("mamba_expand", 2)
        found |= {"mamba_d_ssm": inner} if "mamba_d_ssm" in numbers else {}
        found[key] = heads = math.gcd(numbers[key], FEW_HEADS, inner)
        found |= {width: inner // heads for width in ("mamba_d_head", "mamba_headdim") if width in numbers}
    groups = filter(_GROUPS.fullmatch, numbers)
    return found | {key: math.gcd(numbers[key], FEW_GROUPS, heads) for key in groups}
