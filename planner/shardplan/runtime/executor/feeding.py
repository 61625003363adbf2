"""What a micro-batch is given: the model's tensors on this rank, its inputs' shards, and the graph's constants."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph
from shardplan.plans.reading import Reading
from shardplan.runtime.executor.batch_parts import InputPart
from shardplan.runtime.executor.micro_batch import MicroBatch
from shardplan.runtime.executor.parameter_buckets import StepState
from shardplan.runtime.ops.interpreter import source_value, torch_dtype
from shardplan.runtime.ops.local_opaque import Calls


@dataclass(frozen=True)
class State:
    """A model's tensors on this rank, by name. With stages, it needs only its own stage's shards."""

    shards: Mapping[str, Tensor]
    buffers: Mapping[str, Tensor]
    deliver: Callable[[str, Tensor], None]
    seed: tuple[int, ...]
    calls: Calls | None = None
    """What the opaque nodes run. Without these, they only take up their memory."""
    numbers: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """By node, the attributes that differ in this call."""
    used: Callable[[str], None] = lambda name: None
    """Hears of the weights to which an opaque call gives a gradient."""
    done: Callable[[], None] = lambda: None
    """To be called once all gradients are delivered."""

    def for_step(self, analysis: AnalyzedGraph) -> StepState:
        nodes = analysis.nodes
        shards = {analysis.index[name]: shard for name, shard in self.shards.items()}
        return StepState(
            shards,
            lambda index, gradient: self.deliver(nodes[index].name, gradient),
            self.calls,
            self.numbers,
            self.used,
        )


class Feeder:
    def __init__(self, reading: Reading, device: torch.device) -> None:
        self._reading = reading
        with torch.inference_mode(False):  # they outlive the call that makes the engine
            self._constants = {
                node.name: source_value(node, device) for node in reading.graph.sources("constant")
            }

    def run(
        self,
        run: MicroBatch,
        state: State,
        parts: Mapping[str, InputPart],
        wanted: set[int],
        received: Mapping[int, Tensor],
    ) -> dict[int, Tensor]:
        """Forward through the micro-batch's chunk. It updates the buffers."""
        chunk, analysis = run.chunk, run.chunk.analysis
        updates, values = analysis.graph.updates, dict(received)
        for name in filter(analysis.index.__contains__, (*self._constants, *parts, *state.buffers)):
            index = analysis.index[name]
            if name in self._constants:
                values[index] = self._constants[name]
            elif name in parts:
                local = parts[name].as_layout(chunk.works[index].strategy.output, self._reading, chunk.groups)
                values[index] = local.clone() if name in updates else local
            else:
                buffer, dtype = state.buffers[name], torch_dtype(analysis.nodes[index].dtype)
                values[index] = (
                    buffer if is_statistic(analysis, index) else buffer.to(dtype, copy=name in updates)
                )
        results = run.forward(
            values, wanted | {analysis.index[name] for name in (analysis.graph.loss, *updates.values())}
        )
        for name, value in updates.items():
            if name in state.buffers:
                state.buffers[name].copy_(results[analysis.index[value]].detach())
        return results | {
            index: state.shards[analysis.nodes[index].name]
            for index in wanted
            if analysis.is_parameter(index)
        }


def is_statistic(analysis: AnalyzedGraph, index: int) -> bool:
    """Whether a batch norm reads this buffer, and so may write to it in place."""
    return any(analysis.nodes[reader].kind == "batch_norm" for reader, _ in analysis.readers[index])
