"""A module, weights and inputs made from a graph alone, for where the user's own are not at hand."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from shardplan.compat.modules import place_tensor
from shardplan.graph.analysis.denoising import PROMPTING
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.ops.experts_op import UP, expert_nodes
from shardplan.graph.passes.packing import is_packed
from shardplan.graph.sizes import bind_shape
from shardplan.plans.plan import Plan
from shardplan.plans.reading import Reading
from shardplan.runtime.executor.batch_parts import has_batch, sizes_of
from shardplan.runtime.executor.engine import Engine
from shardplan.runtime.executor.state import State
from shardplan.runtime.module.padding import IGNORED_LABEL
from shardplan.runtime.module.parallelized import parallelize, runner_of
from shardplan.runtime.ops.interpreter import run_graph, torch_dtype
from shardplan.runtime.weights.tensor_names import named_tensors


class GraphModule(torch.nn.Module):
    """The unsharded graph as a module, with its tensors under the graph's names."""

    def __init__(self, graph: Graph, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._graph = graph
        for node in (*graph.sources("parameter"), *graph.sources("buffer")):
            tensor = tensors[node.name].detach().to(torch_dtype(node.dtype), copy=True)
            tensor = tensor if node.op == "buffer" else Parameter(tensor, is_trained(node))
            place_tensor(self, node.name, tensor)

    def forward(self, /, **inputs: Tensor) -> Tensor:
        graph, buffers = self._graph, dict(self.named_buffers())
        values = self.values(inputs)
        for name in graph.updates.keys() & buffers.keys():
            buffers[name].data = values[graph.updates[name]].detach().clone()
        return values[graph.loss]

    def values(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        sizes = sizes_of(self._graph, {name: tuple(tensor.shape) for name, tensor in inputs.items()})
        return run_graph(self._graph, {**inputs, **dict(named_tensors(self))}, sizes)


class AsPlanned:
    """A plan's own graph on this rank, with no model's Python before it."""

    def __init__(self, plan: Plan, weights: Mapping[str, Tensor]) -> None:
        self.model = parallelize(GraphModule(Graph.from_dict(plan.graph), weights), plan)
        runner = runner_of(self.model, "validate")
        self.engine, self._shards = Engine(runner.reading, runner.groups, runner.device), runner.shards

    def state(self) -> State:
        with self._shards.absent.listed():
            return State(self._shards.local(), dict(self.model.named_buffers()), self._shards.deliver, (0,))


def is_trained(node: Node) -> bool:
    return bool(node.attrs.get("trainable", True)) and torch_dtype(node.dtype).is_floating_point


def expert_matrices(graph: Graph) -> set[str]:
    """Returns the parameters that hold a matrix for each expert."""
    found = set()
    for name in (name for node in expert_nodes(graph) for name in node.operands[UP:]):
        node = graph.by_name[name]
        while node.operands:
            node = graph.by_name[node.operands[0]]
        found.add(node.name)
    return found


def random_tensor(node: Node, shape: Sequence[int], *, flags: bool = True, stacked: bool = False) -> Tensor:
    """Returns a parameter or a buffer, or a shard of one, with values that keep activations near 1.

    A `stacked` one is many matrices.
    """
    dtype = torch_dtype(node.dtype)
    if not dtype.is_floating_point:
        return torch.full(tuple(shape), flags and dtype == torch.bool, dtype=dtype)
    if node.op == "buffer" or len(shape) < 2:
        return torch.rand(tuple(shape)) + 0.5
    whole = bind_shape(node.shape, {})
    return torch.randn(tuple(shape)) / math.sqrt(max(math.prod(whole[2 if stacked else 1 :]), 1))


def _positions(shape: Sequence[int], *, packed: bool) -> Tensor:
    """Packed samples have about four documents, of lengths that differ from sample to sample."""
    places = torch.arange(shape[-1]).expand(*shape)
    starts = places * (torch.rand(*shape) < 3 / shape[-1]) if packed else torch.zeros_like(places)
    return places - starts.cummax(-1).values


def random_inputs(reading: Reading, sizes: Mapping[str, int], repeats: int) -> dict[str, Tensor]:
    """Makes up a batch. A Hugging Face model's samples are padded unevenly, which is where means go wrong."""
    graph, inputs = reading.graph, {}
    for node in graph.sources("input"):
        shape, dtype = list(bind_shape(node.shape, sizes)), torch_dtype(node.dtype)
        shape[:1] = [size * repeats if has_batch(reading, node.name) else size for size in shape[:1]]
        if dtype.is_floating_point and len(shape) == 1 and PROMPTING in graph.origin:
            # Flux multiplies its timestep by 1,000 in half precision. Rounding that would change every sinusoid.
            tensor = 0.5 ** torch.randint(8, shape)
        elif dtype.is_floating_point:
            tensor = torch.rand(shape)
        elif node.name == "position_ids":
            tensor = _positions(shape, packed=is_packed(graph))
        elif "range" in node.attrs:
            tensor = torch.randint(node.attrs["range"][0], node.attrs["range"][1], shape)
        else:
            tensor = torch.ones(shape)
        if "config" in graph.origin and node.name in ("labels", "attention_mask") and len(shape) == 2:
            tensor[::3, (shape[1] + 3) // 2 :] = IGNORED_LABEL if node.name == "labels" else 0
        inputs[node.name] = tensor.to(dtype)
    return inputs
