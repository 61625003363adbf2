"""A call's tensors: checked against the graph, and cut into micro-batches and shards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardplan.errors import InputError
from shardplan.graph.graph import Graph
from shardplan.graph.sizes import bind_shape
from shardplan.plans.reading import Reading
from shardplan.resharding import Layout, PathTable
from shardplan.runtime.comm.collectives import run_steps
from shardplan.runtime.comm.groups import Groups
from shardplan.runtime.dtensors import own_slice, placements
from shardplan.runtime.ops.interpreter import torch_dtype


@dataclass(frozen=True)
class InputPart:
    """This rank's part of an input. It is either whole, or split evenly over the data axes by `shard_inputs`."""

    local: Tensor
    shape: tuple[int, ...]
    layout: Layout

    def as_layout(self, target: Layout, reading: Reading, groups: Groups) -> Tensor:
        if not self.layout.sharded:
            return own_slice(self.local, target, groups)
        if target == self.layout:
            return self.local
        steps = PathTable(self.shape, self.local.itemsize, reading.mesh).steps(self.layout, target)
        return run_steps(self.local, self.shape, self.layout, steps, groups)


def batch_layout(reading: Reading, rank: int) -> Layout:
    axes = tuple(axis for axis in reading.plan.mesh.data_axes if reading.mesh.shape[axis] > 1)
    return Layout((axes, *((),) * (rank - 1)))


def has_batch(reading: Reading, name: str) -> bool:
    return 0 in reading.analysis.facts[reading.analysis.index[name]].batch[-1]


def read_parts(reading: Reading, tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, InputPart]:
    parts, mesh = {}, reading.mesh.shape
    for node in reading.graph.sources("input"):
        tensor = tensors[node.name]
        local, layout = tensor, Layout.replicated(tensor.dim())
        if isinstance(tensor, DTensor):
            split = batch_layout(reading, tensor.dim())
            as_loaded = tensor.device_mesh.shape == mesh and [*tensor.placements] == placements(split, mesh)
            if as_loaded and tensor.dim() > 0 and len(tensor) % reading.plan.data_shard(0).count == 0:
                local, layout = tensor.to_local(), split
            else:
                local = tensor.full_tensor()
        local = local.detach().to(device, torch_dtype(node.dtype))
        parts[node.name] = InputPart(local, tuple(tensor.shape), layout)
    return parts


def sizes_of(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """Returns the values of the graph's symbols for inputs of these shapes."""
    sizes = dict(graph.symbols)
    for node in reversed(graph.sources("input")):
        pairs = zip(node.shape, shapes[node.name], strict=False)
        sizes |= {dim: size for dim, size in pairs if isinstance(dim, str) and dim in sizes}
    return sizes


def read_sizes(graph: Graph, parts: Mapping[str, InputPart]) -> dict[str, int]:
    sizes = sizes_of(graph, {name: part.shape for name, part in parts.items()})
    for node in graph.sources("input"):
        given, expected = parts[node.name].shape, bind_shape(node.shape, sizes)
        if given != expected or 0 in sizes.values():
            cause = "and no size may be 0" if given == expected else f"which here is {list(expected)}"
            raise InputError(
                f"The input '{node.name}' has the shape {list(given)}, but was traced as {list(node.shape)}, {cause}."
            )
    graph.check_sizes(sizes)
    return sizes


def micro_batch_size(reading: Reading) -> int:
    """Returns the samples that all ranks together take in one micro-batch."""
    if "batch" not in reading.graph.symbols:
        return reading.analysis.example_batch
    return int(reading.plan.micro_batch * reading.plan.data_shard(0).count)


def split_micro_batches(
    reading: Reading,
    parts: Mapping[str, InputPart],
    groups: Groups,
    filled: Mapping[str, Sequence[int]] | None = None,
) -> list[dict[str, InputPart]]:
    """Cuts a batch into micro-batches of the plan's size. The last may be short.

    `filled` has, by symbol and sample, the slots that are in use. A micro-batch keeps those of its fullest sample.
    """
    batched = [name for name in parts if has_batch(reading, name)]
    lengths = {name: parts[name].shape[0] if parts[name].shape else 0 for name in batched}
    if len(set(lengths.values())) > 1:
        raise InputError(f"The inputs have different numbers of samples: {lengths}.")
    ranks, total = reading.plan.data_shard(0).count, max(lengths.values(), default=0)
    size = micro_batch_size(reading)
    if total <= size:
        return [dict(parts)]
    if size % ranks or not all(parts[name].layout.sharded for name in batched):  # all must be cut alike
        parts = {name: whole_part(part, reading, groups) for name, part in parts.items()}

    def piece(name: str, start: int) -> InputPart:
        part = parts[name]
        count, among = min(size, total - start), ranks if part.layout.sharded else 1
        local = part.local[start // among : (start + count) // among]
        shape = [count, *part.shape[1:]]
        for symbol, slots in (filled or {}).items():
            if reading.graph.by_name[name].shape[1:2] == (symbol,):
                firsts = [(rank * total + start) // among for rank in range(among)]
                shape[1] = max(1, *(max(slots[first : first + len(local)]) for first in firsts))
                local = local[:, : shape[1]]
        return InputPart(local, tuple(shape), part.layout)

    return [
        {name: piece(name, start) if name in batched else part for name, part in parts.items()}
        for start in range(0, total, size)
    ]


def whole_part(part: InputPart, reading: Reading, groups: Groups) -> InputPart:
    whole = Layout.replicated(len(part.shape))
    return InputPart(part.as_layout(whole, reading, groups), part.shape, whole)
