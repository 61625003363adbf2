"""A plan made small enough for this machine, with its strategies kept."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardplan.cluster import format_shape, load_cluster
from shardplan.errors import InputError
from shardplan.frontend.adapters import wrapped
from shardplan.frontend.capture import capture_module
from shardplan.graph.dtypes import FLOATING
from shardplan.graph.graph import Graph
from shardplan.graph.lora import PREFIX, adapter_nodes, lora_of, with_lora
from shardplan.graph.precision import native_dtype
from shardplan.graph.sizes import bind_shape
from shardplan.plans.options import Options
from shardplan.plans.plan import OperatorPlan, Plan, Stage
from shardplan.plans.reading import Reading
from shardplan.plans.recompute import WORDS
from shardplan.plans.simulator import Simulation, simulate
from shardplan.plans.workload import make_workload
from shardplan.plans.writing import write_plan
from shardplan.resharding import Layout
from shardplan.runtime.interpreter import torch_dtype

MOST_PARAMETERS = 40_000_000
MOST_UNSHRINKABLE_PARAMETERS = 150_000_000
MOST_FLOPS = 3e11
MOST_BYTES = 6 << 30
SMALL_SEQ = 32


@dataclass(frozen=True)
class Scaled:
    plan: Plan
    changes: list[str]
    """What was made smaller. None means that the plan runs as it is."""
    notes: list[str]


def scaled(plan: Plan, reading: Reading, ranks: int, *, may_shrink_model: bool) -> Scaled:
    graph, shape = reading.graph, tuple(plan.mesh.shape)
    too_heavy = graph.parameter_count > MOST_PARAMETERS and may_shrink_model and "config" in graph.origin
    if not too_heavy and graph.parameter_count > MOST_UNSHRINKABLE_PARAMETERS:
        raise InputError(
            f"{graph.name} has {graph.parameter_count:,} parameters, and only a Hugging Face model can be "
            "made smaller. Use --dry-run, run `validate` under torchrun on the real cluster, or plan a smaller version."
        )
    flops = _simulated(reading).model_flops
    if (
        math.prod(shape) <= ranks
        and not too_heavy
        and flops <= MOST_FLOPS
        and plan.memory.peak_bytes * math.prod(shape) <= MOST_BYTES
    ):
        return Scaled(plan, [], [])
    small = _small_mesh(plan, ranks)
    changes = [f"mesh {format_shape(shape)} to {format_shape(small)}"] * (small != shape)
    if too_heavy:
        graph = _small_model(plan, graph)
        changes.append(f"{reading.graph.parameter_count:,} parameters to {graph.parameter_count:,}")
    data_ranks = math.prod(small[axis] for axis in plan.mesh.data_axes)
    sizes, passes = dict(graph.symbols), min(plan.passes, 2)
    for symbol in sizes:
        wanted = (
            min(plan.micro_batch, 2) * data_ranks
            if symbol == "batch"
            else min(reading.graph.symbols.get(symbol, SMALL_SEQ), SMALL_SEQ)
        )
        sizes[symbol] = sizes[symbol] if graph.broken_guard({**sizes, symbol: wanted}) else wanted
    samples = sizes.get("batch", reading.program.example_batch)
    result, lost = _transferred(plan, reading.graph, replace(graph, symbols=sizes), small, samples, passes)
    before, after = plan.workload, result.workload
    changes += [
        f"{name} {old:,} to {new:,}"
        for name, old, new in (("batch", before.batch, after.batch), ("sequence", before.seq, after.seq))
        if old != new
    ]
    notes = [
        f"Mesh axis {axis} was not split, for want of ranks."
        for axis, size in enumerate(small)
        if size == 1 < shape[axis]
    ]
    notes += [f"{lost} operators could not keep their strategy at the smaller size."] * bool(lost)
    return Scaled(result, changes, notes)


def _simulated(reading: Reading) -> Simulation:
    routes = reading.routes()
    return simulate(routes.prices, routes.assignment)


def _small_mesh(plan: Plan, ranks: int) -> tuple[int, ...]:
    """Two devices on each axis, model axes first; four if there is one axis."""
    shape = plan.mesh.shape
    if math.prod(shape) <= min(ranks, 4):
        return tuple(shape)
    small = [1] * len(shape)
    for axis in sorted(range(len(shape)), key=lambda axis: axis in plan.mesh.data_axes):
        if shape[axis] > 1 and 2 * math.prod(small) <= ranks:
            small[axis] = 4 if shape[axis] == math.prod(shape) >= 4 and ranks >= 4 else 2
    return tuple(small)


def small_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Two layers, a few heads of the same width, and a narrow MLP and vocabulary."""
    small = dict(config)
    kinds = config.get("layer_types") or []
    layers = max([2, *(kinds.index(kind) + 1 for kind in set(kinds))])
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
        elif key == "vocab_size":
            small[key] = min(value, 256 + value % 8)
        elif key.endswith("token_id") and value >= min(vocab, 256):
            small[key] = 1
        elif key == "sliding_window":
            small[key] = min(value, SMALL_SEQ // 4)
    return small | ({"layer_types": kinds[:layers]} if kinds else {})


def _small_model(plan: Plan, graph: Graph) -> Graph:
    from shardplan.frontend.huggingface import (
        build_model,
    )  # transformers is slow to import, and often not needed

    lora, traced = lora_of(graph), bool(graph.origin.get("peft"))
    with torch.device("meta"):
        model = build_model(small_config(graph.origin["config"]), torch.bfloat16)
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
    small = capture_module(model, inputs, graph.name)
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


def _some_blocks(recompute: str) -> str:
    """A shallower model still has blocks of both kinds."""
    return recompute if recompute in WORDS else "1 block"


def _places(graph: Graph) -> dict[str, Hashable]:
    """Each node by its module, its operator and how many like it came before: the same in a shallower model."""
    seen: Counter[Hashable] = Counter()
    places: dict[str, Hashable] = {}
    for node in graph.nodes:
        ranks = tuple(name and len(graph.by_name[name].shape) for name in (*node.inputs, node.name))
        kind = node.module, node.kind, ranks, node.name if node.is_source else None
        seen[kind] += 1
        places[node.name] = kind, seen[kind]
    return places


def _transferred(
    plan: Plan, large: Graph, graph: Graph, mesh: tuple[int, ...], samples: int, passes: int
) -> tuple[Plan, int]:
    """The plan's decisions on another graph and mesh, and how many of them did not carry over."""
    stage = plan.stages[0]
    decided = {
        place: stage.strategies[stage.operators[name]]
        for name, place in _places(large).items()
        if name in stage.operators
    }
    places = _places(graph)
    nodes = [node for node in graph.nodes if node.op != "parameter"]

    def whole(name: str | None) -> str | None:
        return name and str(Layout.replicated(len(graph.by_name[name].shape)))

    wanted = [
        decided.get(places[node.name])
        or OperatorPlan(
            inputs=list(map(whole, node.inputs)),
            input_gradients=list(map(whole, node.inputs)),
            output=whole(node.name) or "",
            output_gradient=whole(node.name) or "",
        )
        for node in nodes
    ]
    data_ranks = math.prod(mesh[axis] for axis in plan.mesh.data_axes)
    draft = plan.model_copy(
        update={
            "cluster": load_cluster(f"cpu:{math.prod(mesh)}").to_dict(),
            "mesh": plan.mesh.model_copy(update={"shape": list(mesh)}),
            "micro_batch": math.ceil(samples / data_ranks),
            "passes": passes,
            "recompute": _some_blocks(plan.recompute),
            "workload": plan.workload.model_copy(
                update={"batch": samples * passes, "seq": graph.symbols.get("seq")}
            ),
            "stages": [
                Stage(strategies=wanted, operators={node.name: number for number, node in enumerate(nodes)})
            ],
        }
    )
    result = write_plan(_simulated(Reading(draft, graph)), plan.id, [], plan.solver)
    got = result.stages[0]
    ignored = {"regather"}
    lost = sum(
        (places[node.name] not in decided and node.op != "constant")
        or got.strategies[got.operators[node.name]].model_dump(exclude=ignored)
        != want.model_dump(exclude=ignored)
        for node, want in zip(nodes, wanted, strict=True)
    )
    return result, lost
