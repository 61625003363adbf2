"""Runs a graph's operators in plain PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardplan.compat.dispatch import OpOverload, schema_of
from shardplan.errors import InputError
from shardplan.frontend.ops.attention import attend
from shardplan.frontend.ops.bags import plain_lookup
from shardplan.frontend.ops.experts import unsharded_experts
from shardplan.frontend.ops.rows import plain_take_rows
from shardplan.frontend.scans.scan_kernels import run_scan
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Call, Node
from shardplan.graph.ops.scan_ops import SCANS
from shardplan.graph.passes.fusion import plain_attrs

Operands = Sequence[Any]
"""Tensors, with None for an optional one that is left out."""
Slots = dict[str, int | slice | None]
"""For each tensor parameter of an overload, the operand or operands that go to it."""


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _attention(call: Call, operands: Operands, device: torch.device) -> Tensor:
    return attend(*operands, **{key: value for key, value in call.attrs.items() if key != "enable_gqa"})


def _cross_entropy(call: Call, operands: Operands, device: torch.device) -> Tensor:
    """Classes go last, where they lie in memory; torch would otherwise copy the logits."""
    logits, target, *weight = operands
    if logits.dim() > 2:
        soft = target.dim() == logits.dim()
        logits = logits.movedim(1, -1).flatten(0, -2)
        target = target.movedim(1, -1).flatten(0, -2) if soft else target.flatten()
    loss: Tensor = torch.ops.aten.cross_entropy_loss(logits, target, *weight, **call.attrs)
    return loss.reshape(call.shape)


def _ranking(call: Call, operands: Operands, device: torch.device) -> Tensor:
    scores = operands[0].detach()
    places: Tensor = scores.topk(**call.attrs).indices if "k" in call.attrs else scores.argsort(**call.attrs)
    return places


def _put_along(call: Call, operands: Operands, device: torch.device) -> Tensor:
    start, places, *given = operands
    put = torch.scatter_add if call.attrs.get("add") else torch.scatter
    return put(start, call.attrs["dim"], places, given[0] if given else call.attrs["value"])


def _made(function: Callable[..., Tensor], *attrs: str) -> Callable[[Call, Operands, torch.device], Tensor]:
    return lambda call, operands, device: function(
        call.shape, *(call.attrs[name] for name in attrs), dtype=torch_dtype(call.dtype), device=device
    )


# Operators whose arguments are the node's own shape or type, which on a device is its share of it.
_BY_SHAPE: dict[str, Callable[[Call, Operands, torch.device], Tensor]] = {
    "view": lambda call, operands, device: operands[0].reshape(call.shape),
    "expand": lambda call, operands, device: operands[0].expand(call.shape),
    "to": lambda call, operands, device: operands[0].to(torch_dtype(call.dtype)),
    "clone": lambda call, operands, device: (
        operands[0].contiguous()
        if call.attrs.get("memory_format") == "contiguous_format"
        else operands[0].clone()
    ),
    "fan_out": lambda call, operands, device: operands[0],
    "result": lambda call, operands, device: operands[0],
    "full": _made(torch.full, "fill_value"),
    "rand": _made(torch.rand),
    "randn": _made(torch.randn),
    "scaled_dot_product_attention": _attention,
    "cross_entropy_loss": _cross_entropy,
    "experts": lambda call, operands, device: unsharded_experts(call, operands),
    "bag_lookup": lambda call, operands, device: plain_lookup(
        *operands, mode=call.attrs["mode"], padding_idx=call.attrs["padding_idx"]
    ),
    "ranking": _ranking,
    "put_along": _put_along,
    "take_rows": lambda call, operands, device: plain_take_rows(*operands),
}


def run_operator(node: Node, call: Call, operands: Operands, device: torch.device) -> Tensor:
    return bind_operator(node, call, device, len(operands))(operands)


def bind_operator(
    node: Node, call: Call, device: torch.device, count: int | None = None
) -> Callable[[Operands], Tensor]:
    """The operator as a function of its operands alone, which are by default as many as the node has."""
    if node.kind in SCANS:
        return lambda operands: run_scan(node.kind, operands, call.attrs).to(torch_dtype(call.dtype))
    if node.kind in _BY_SHAPE and "output" not in call.attrs:
        function = _BY_SHAPE[node.kind]
        return lambda operands: function(call, operands, device)
    attrs = {key: value for key, value in call.attrs.items() if key not in ("output", "rule", "flops")}
    lists, dtype = tuple(attrs.pop("list_sizes", ())), torch_dtype(call.dtype)
    count = len(node.inputs) if count is None else count
    overload, slots = _overload(node.op, count, lists, frozenset(attrs))
    fixed: dict[str, Any] = {name: None for name, slot in slots.items() if slot is None}
    for name, value in attrs.items():
        fixed[name] = getattr(torch, value) if name in ("dtype", "memory_format") and value else value
    if "device" in slots:
        fixed["device"] = device
    if "dtype" in slots and not count:
        fixed["dtype"] = dtype
    places = [(name, slot) for name, slot in slots.items() if slot is not None]
    leading = [(each.name, slot) for slot, each in enumerate(schema_of(overload).arguments[:count])]
    in_order = places == leading and not any(
        each.kwarg_only for each in schema_of(overload).arguments[:count]
    )
    output = call.attrs.get("output", 0)

    def run(operands: Operands) -> Tensor:
        if in_order:  # which is quicker
            result = overload(*operands, **fixed)
        else:
            result = overload(**{name: operands[slot] for name, slot in places}, **fixed)
        tensor: Tensor = result if isinstance(result, Tensor) else result[output]
        return tensor if tensor.dtype == dtype else tensor.to(dtype)

    return run


@cache
def _overload(op: str, count: int, lists: tuple[int, ...], attrs: frozenset[str]) -> tuple[Any, Slots]:
    """Returns the traced overload, and which operands go to which of its parameters.

    A graph written by hand may name none, and then gets the first that takes its arguments.
    """
    namespace, name, *given = op.split(".")
    packet = getattr(getattr(torch.ops, namespace), name, None)
    if packet is None:
        raise InputError(f"The graph uses {op}, which this process does not have. Import its library first.")
    for choice in [*given, "default", *packet.overloads()]:
        overload = getattr(packet, choice) if choice in packet.overloads() else None
        if overload and (slots := _slots(overload, count, lists, attrs)) is not None:
            return overload, slots
    raise InputError(f"{op} does not take {count} tensors and the attributes {sorted(attrs)}.")


def _slots(overload: OpOverload, count: int, lists: tuple[int, ...], attrs: frozenset[str]) -> Slots | None:
    parameters = schema_of(overload).arguments
    if schema_of(overload).is_mutable or not attrs <= {parameter.name for parameter in parameters}:
        return None
    tensors = [p for p in parameters if "Tensor" in str(p.type) and p.name not in attrs]
    slots: Slots = {}
    taken, sizes = 0, list(lists)
    for index, parameter in enumerate(tensors):
        if "List" in str(parameter.type):
            end = taken + sizes.pop(0) if sizes else count - (len(tensors) - index - 1)
            slots[parameter.name], taken = slice(taken, end), end
        elif taken < count:
            slots[parameter.name], taken = taken, taken + 1
        elif "Optional" in str(parameter.type):
            slots[parameter.name] = None
    for parameter in parameters:
        if parameter.name in ("device", "dtype") and "Optional" in str(parameter.type):
            slots.setdefault(parameter.name, None)
        elif parameter.name not in {*slots, *attrs} and not parameter.has_default_value():
            return None
    return slots if taken == count else None


def source_value(node: Node, device: torch.device) -> Tensor:
    values = torch.tensor(node.attrs["values"], dtype=torch_dtype(node.dtype), device=device)
    return values.reshape([int(dim) for dim in node.shape])


def run_graph(
    graph: Graph, tensors: Mapping[str, Tensor], sizes: Mapping[str, int] | None = None
) -> dict[str, Tensor]:
    """Computes every node's value, unsharded, from the graph's inputs, parameters and buffers by name."""
    device = next(iter(tensors.values())).device
    values: dict[str, Tensor] = {}
    for node in graph.nodes:
        if node.op == "constant":
            values[node.name] = source_value(node, device)
        elif node.is_source:
            values[node.name] = tensors[node.name].to(torch_dtype(node.dtype))
        else:
            operands = [None if name is None else values[name] for name in node.inputs]
            call = graph.call(node, sizes or graph.symbols)
            values[node.name] = run_operator(
                node, replace(call, attrs=plain_attrs(call.attrs)), operands, device
            )
    return values
