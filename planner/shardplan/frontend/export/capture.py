"""A module that torch can export, to a Graph."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import InputKind, InputSpec

from shardplan.compat.tracers import tracing_alone
from shardplan.errors import InputError
from shardplan.frontend.arguments import Arguments, split_inputs
from shardplan.frontend.export.likeness import LayerState, find_layers
from shardplan.frontend.export.lowering import Lowering, Value
from shardplan.frontend.export.mutation import remove_mutation
from shardplan.frontend.export.repeats import DoubtError
from shardplan.frontend.export.symbols import Symbols
from shardplan.frontend.export.tracing import PREFIX, ExportTrace, trace
from shardplan.frontend.huggingface.adapters import peft_origin
from shardplan.frontend.huggingface.configs import config_document
from shardplan.frontend.huggingface.hf_attention import hugging_face_parts
from shardplan.frontend.huggingface.hf_experts import unmarked_experts
from shardplan.frontend.refusal import NoGraphError
from shardplan.frontend.silence import quiet
from shardplan.graph.garbage import seldom_collected
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import SOURCES, Node
from shardplan.graph.ops.bag_op import BAG_LOOKUP
from shardplan.graph.passes.routers import has_experts
from shardplan.graph.passes.simplify import simplify

MAX_CONSTANT_ELEMENTS = 1 << 20


@seldom_collected()
def capture_module(
    model: torch.nn.Module,
    example_inputs: Any,
    name: str | None = None,
    *,
    skip_repeats: bool = False,
    layers: Sequence[LayerState] = (),
) -> Graph:
    """Captures a module. `skip_repeats` copies equal layers, for code that keeps no state outside its modules.

    Giving `layers` does so too, for a module that knows its own.
    """
    graph = None
    if skip_repeats or layers:
        with contextlib.suppress(DoubtError):
            graph = raw_graph(model, example_inputs, name, layers or find_layers(model))
    graph = _renumbered(_with_ranges(simplify(graph or raw_graph(model, example_inputs, name))))
    return graph if has_experts(graph) else replace(graph, warnings=tuple(unmarked_experts(model)))


@tracing_alone()
def raw_graph(
    model: torch.nn.Module, example_inputs: Any, name: str | None = None, layers: Sequence[LayerState] = ()
) -> Graph:
    """The trace as a graph that can run, before the passes that only simplify it."""
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    arguments = example_inputs
    if not isinstance(arguments, Arguments):
        arguments = Arguments.bind(model.forward, *split_inputs(example_inputs))
    traced = trace(model, arguments, list(layers))
    given = [fake for spec, fake in _placeholders(traced) if spec.kind == InputKind.USER_INPUT]
    inputs = dict(zip(arguments.tensors, given, strict=True))
    symbols = Symbols(inputs, traced.symbols)
    wide = sum(p.numel() * (1 if p.dtype == torch.float32 else -1) for p in model.parameters()) >= 0
    while True:
        lowering = Lowering(symbols, traced.calls, marks_float32=wide)
        with quiet():
            outputs = lowering.run(traced.program.graph_module, _sources(lowering, model, traced, inputs))
        symbols = Symbols(inputs, traced.symbols)
        # Otherwise a decomposition has fixed a size, as an unrolled RNN does.
        if symbols.names == lowering.symbols.names:
            break
    lowering.replay.check_nothing_escapes([output.name for output in outputs])
    tensors = arguments.tensors
    sizes = {s: tensors[path].shape[d] for path, dims in traced.symbols.items() for d, s in dims.items()}
    if any(sizes[symbol] != size for symbol, size in symbols.fixed.items()):
        raise InputError("The model fixes its batch size; give it example inputs of at least 2 samples.")
    example = {symbol: sizes[symbol] for symbol in symbols.names}
    graph = Graph(
        tuple(lowering.nodes),
        outputs[traced.loss].name,
        name or type(model).__name__,
        example,
        symbols.guards(example),
        tuple(output.name for output in outputs),
        origin=origin_of(model),
        passes=dict(lowering.passes),
    )
    return remove_mutation(graph, lowering.views)


def origin_of(model: torch.nn.Module) -> dict[str, Any]:
    """Returns what it takes to build the model again, and which of its weights are tied."""
    evaluating = [path for path, part in model.named_modules() if not part.training]
    origin: dict[str, Any] = {"evaluating": evaluating}
    first_names = {id(parameter): name for name, parameter in model.named_parameters()}
    every = model.named_parameters(remove_duplicate=False)
    if tied := {name: first_names[id(weight)] for name, weight in every if name != first_names[id(weight)]}:
        origin["tied"] = tied
    if model in hugging_face_parts(model):
        origin["config"] = config_document(model)
    return origin | peft_origin(model)


def _placeholders(traced: ExportTrace) -> list[tuple[InputSpec, Any]]:
    """What each input of the program is, and its fake tensor."""
    fakes = [node.meta.get("val") for node in traced.program.graph.nodes if node.op == "placeholder"]
    return list(zip(traced.program.graph_signature.input_specs, fakes, strict=True))


def _sources(
    lowering: Lowering, model: torch.nn.Module, traced: ExportTrace, inputs: dict[str, Tensor]
) -> list[Value]:
    """One node for each tensor, under the name that `named_parameters()` gives it; tied weights share one."""
    values: dict[int, Value] = {}
    state: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    state |= model.named_buffers(remove_duplicate=False)
    given = iter([lowering.source(input_name(path, state), "input", fake) for path, fake in inputs.items()])
    for name, parameter in model.named_parameters():
        frozen = {} if parameter.requires_grad else {"trainable": False}
        values[id(parameter)] = lowering.source(name, "parameter", parameter, **frozen)
    for name, buffer in model.named_buffers():
        values[id(buffer)] = lowering.source(name, "buffer", buffer)
    sources = []
    for spec, fake in _placeholders(traced):
        name = (spec.target or "").removeprefix(PREFIX)
        if spec.kind == InputKind.USER_INPUT:
            sources.append(next(given))
        elif name in state:
            sources.append(Value(values[id(state[name])].name, fake))
        else:
            constant = _values(name, traced.program.constants[spec.target or ""])
            sources.append(lowering.source(f"%{name}", "constant", fake, values=constant))
    return sources


def input_name(path: str, taken: Any) -> str:
    return f"input:{path}" if path in taken else path


def _values(name: str, constant: Any) -> tuple[Any, ...]:
    if type(constant) is not Tensor or constant.is_meta or constant.is_complex():
        raise NoGraphError("", f"the constant '{name}' is complex, or has no values")
    if constant.numel() > MAX_CONSTANT_ELEMENTS:
        raise NoGraphError("", f"the constant '{name}' has over 2^20 elements")
    return tuple(constant.detach().flatten().tolist())


def _with_ranges(graph: Graph) -> Graph:
    """Notes the values that each integer input may take: the rows of the table, or the classes, it picks from."""
    picks_from: dict[str, int] = {}
    for node in reversed(graph.nodes):
        if node.kind in ("embedding", "cross_entropy_loss", "nll_loss_nd"):
            table = graph.by_name[node.operands[0]].shape
            limit, names = table[0 if node.kind == "embedding" or len(table) == 1 else 1], node.operands[1:2]
        elif node.kind == BAG_LOOKUP:
            limit, names = graph.by_name[node.operands[0]].shape[0], node.operands[1:2]
        elif node.name in picks_from and node.kind not in ("arange", "cumsum", "eq", "ne"):
            limit, names = picks_from[node.name], node.operands
        else:
            continue
        for name in names:
            if isinstance(limit, int) and "int" in graph.by_name[name].dtype:
                picks_from[name] = min(limit, picks_from.get(name, limit))
    ranges = {name: {"range": (0, n)} for name, n in picks_from.items() if graph.by_name[name].op == "input"}
    return graph.mapped(lambda node: replace(node, attrs=ranges[node.name]) if node.name in ranges else node)


def _renumbered(graph: Graph) -> Graph:
    """Gives the nodes names such as `linear_3`, in order, whatever the passes did on the way."""
    counts: Counter[str] = Counter()
    names: dict[str, str] = {}
    for node in graph.nodes:
        name = node.name
        while name.startswith("%") or (name != node.name and name in graph.by_name):
            counts[node.kind] += 1
            name = f"{node.kind}_{counts[node.kind]}"
        names[node.name] = name

    def renamed(node: Node) -> Node:
        inputs = tuple([name and names[name] for name in node.inputs])
        return Node(names[node.name], node.op, inputs, node.shape, node.dtype, node.attrs, node.module)

    ordered = sorted(graph.nodes, key=lambda node: SOURCES.index(node.op) if node.is_source else len(SOURCES))
    return replace(
        graph,
        nodes=tuple(renamed(node) for node in ordered),
        loss=names[graph.loss],
        outputs=tuple(names[name] for name in graph.outputs),
        updates={target: names[value] for target, value in graph.updates.items()},
    )
