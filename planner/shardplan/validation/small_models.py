"""A Hugging Face model made shallow and narrow, with its kinds of layers and its names kept."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from shardplan.errors import InputError
from shardplan.frontend.huggingface.adapters import wrapped
from shardplan.frontend.recording.discovery import capture_any
from shardplan.graph.analysis.structure import layer_of
from shardplan.graph.dtypes import FLOATING
from shardplan.graph.graph import Graph
from shardplan.graph.ops.experts_op import expert_nodes
from shardplan.graph.passes.lora import PREFIX, adapter_nodes, lora_of, with_lora
from shardplan.graph.passes.precision import native_dtype
from shardplan.graph.sizes import bind_shape
from shardplan.plans.plan import Plan
from shardplan.runtime.ops.interpreter import torch_dtype
from shardplan.sharding.options import Options
from shardplan.sharding.workload import make_workload

SMALL_SEQ = 32
FEW_EXPERTS, FEW_GROUPS, FEW_CHOICES = 8, 4, 2


def small_config(config: Mapping[str, Any], layers: int = 2, experts: int = FEW_EXPERTS) -> dict[str, Any]:
    """So many layers or one of each kind, a few heads of the same width, and a narrow MLP and vocabulary."""
    small = dict(config) | _fewer_experts(config, experts)
    lists = {key: kinds for key, kinds in config.items() if key.endswith("layer_types") and kinds}
    layers = max([layers, *(kinds.index(kind) + 1 for kinds in lists.values() for kind in set(kinds))])
    heads = next(
        (
            value
            for key, value in config.items()
            if re.fullmatch(r"n_head|num_heads|(num|encoder)_attention_heads", key) and isinstance(value, int)
        ),
        1,
    )
    kv_heads = config.get("num_key_value_heads") or heads
    fewer_kv = min(kv_heads, 4)
    fewer = fewer_kv * min(heads // kv_heads, 2 if fewer_kv > 1 else 4)
    vocab = config.get("vocab_size") or 0
    for key, value in config.items():
        if not isinstance(value, int) or isinstance(value, bool):
            continue
        if re.fullmatch(r"n_layer|num_(hidden_|decoder_)?layers|\w+coder_layers", key):
            small[key] = min(value, layers)
        elif key.endswith(("head", "heads")):
            small[key] = fewer if value == heads else min(value, fewer_kv)
        elif key in ("hidden_size", "n_embd", "d_model", "word_embed_proj_dim"):
            small[key] = value // heads * fewer
        elif re.search(r"intermediate_size|n_inner|d_ff|ffn", key):
            small[key] = min(value, 256)
        elif key in ("q_lora_rank", "kv_lora_rank"):
            small[key] = min(value, 96 if key == "q_lora_rank" else 32)
        elif key == "vocab_size":
            small[key] = min(value, 256 + value % 8)
        elif key.endswith("token_id") and value >= min(vocab, 256):
            small[key] = 1
        elif key == "sliding_window":
            small[key] = min(value, SMALL_SEQ // 4)
    return small | {key: kinds[:layers] for key, kinds in lists.items()}


def _fewer_experts(config: Mapping[str, Any], most: int) -> dict[str, int]:
    """A router with groups still leaves some out, and has two or more experts in each."""
    numbers = {key: value for key, value in config.items() if type(value) is int}
    counts = [key for key in numbers if re.fullmatch(r"(moe_)?(num|n)_(local_|routed_)?experts", key)]
    if all(numbers[key] <= most for key in counts):
        return {}
    groups = math.gcd(numbers.get("n_group", 1), FEW_GROUPS)
    limits = dict.fromkeys(counts, most) | {"n_group": groups, "topk_group": max(groups // 2, 1)}
    limits |= {
        key: FEW_CHOICES
        for key in numbers
        if re.fullmatch(r"num_experts_per_tok|moe_(top_?)?k|top_k_experts", key)
    }
    return {key: min(numbers[key], limit) for key, limit in limits.items() if key in numbers}


def _layers_of_both_kinds(graph: Graph) -> int:
    """Enough for the first dense layer and the first two with experts, if the model has experts."""
    layers = dict.fromkeys(filter(None, (layer_of(node.module) for node in graph.nodes)), False)
    layers |= {name: True for n in expert_nodes(graph) if (name := layer_of(n.module))}
    routed, dense = (
        sorted(int(name.rpartition(".")[2]) for name in layers if layers[name] == kind)
        for kind in (True, False)
    )
    return 1 + max(routed[:2] + dense[:1]) if routed else 0


def small_model(plan: Plan, graph: Graph, chunks: int, devices: int) -> Graph:
    """With a layer for each of a pipeline's `chunks`, and an expert for each of a stage's `devices`."""
    from shardplan.frontend.huggingface.building import build_model  # slow to import, and often not needed

    lora, traced = lora_of(graph), bool(graph.origin.get("peft"))
    layers = max(2, chunks, _layers_of_both_kinds(graph))
    config = small_config(graph.origin["config"], layers, FEW_EXPERTS * math.ceil(devices / FEW_EXPERTS))
    with torch.device("meta"):
        model = build_model(config, torch.bfloat16)
        if lora and traced:
            wide = any(node.dtype != native_dtype(graph) for node in adapter_nodes(graph).values())
            model = wrapped(model, lora, wide_adapters=wide)
    evaluating, prefix = set(graph.origin.get("evaluating", ())), PREFIX * bool(lora and not traced)
    for path, module in model.named_modules():
        module.training = (prefix + path).rstrip(".") not in evaluating
    sizes = dict.fromkeys(graph.symbols, SMALL_SEQ) | {"batch": 2}
    inputs = {
        node.name: torch.empty(
            bind_shape(node.shape, sizes),
            dtype=model.dtype if node.dtype in FLOATING else torch_dtype(node.dtype),
            device="meta",
        )
        for node in graph.sources("input")
    }
    unfused = any(node.attrs.get("unfused") for node in graph.nodes)
    options = Options.read(
        {
            "precision": plan.workload.precision.replace("fp8", "bf16-mixed"),
            "attention": "unfused" if unfused else "fused",
            "inference": plan.inference,
        }
    )
    small = capture_any(model, inputs, graph.name)
    if lora and not traced:
        small = with_lora(small, lora)
    if any(node.name not in graph.by_name for node in small.sources("parameter")):
        raise InputError(
            f"{graph.name} is not the model that its config builds, so it cannot be made smaller. Use --dry-run."
        )
    nodes = tuple(
        replace(n, attrs=graph.by_name[n.name].attrs) if n.op == "parameter" else n for n in small.nodes
    )
    return make_workload(replace(small, nodes=nodes), options).graph
