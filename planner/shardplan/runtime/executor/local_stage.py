"""What a rank's stage keeps from step to step: its constants, links and tied weights, and who writes each buffer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from shardplan.errors import InputError
from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph
from shardplan.graph.analysis.chunks import Chunk
from shardplan.plans.reading import Reading
from shardplan.pricing.chunking import all_chunks, holding_stages
from shardplan.runtime.comm.groups import Groups
from shardplan.runtime.comm.stage_links import StageLinks
from shardplan.runtime.executor.batch_parts import InputPart
from shardplan.runtime.executor.layers.micro_batch import MicroBatch
from shardplan.runtime.executor.state import State
from shardplan.runtime.ops.interpreter import source_value


class LocalStage:
    """It is made on the ranks of all stages together."""

    def __init__(
        self,
        reading: Reading,
        groups: Groups,
        device: torch.device,
        holders: Mapping[str, tuple[int, ...]] | None,
    ) -> None:
        self.analysis, self.groups, self.device = reading.analysis, groups, device
        self._reading, constants = reading, reading.graph.sources("constant")
        with torch.inference_mode(False):  # they outlive the call that makes the engine
            self._constants = {node.name: source_value(node, device) for node in constants}
        self._chunks: list[Chunk] = []
        self.places = reading.pipeline.places if reading.pipeline else [0]
        """The stage of each chunk."""
        self.tied: dict[int, tuple[int, ...]] = {}
        """By trained parameter, the stages that hold it, if there are several."""
        if groups.stages > 1:
            config, nodes = reading.routes().config, self.analysis.nodes
            self._chunks, holders = all_chunks(config), holders or holding_stages(config)
            trained = (i for i in self.analysis.parameters if self.analysis.facts[i].needs_gradient)
            self.tied = {i: stages for i in trained if len(stages := holders[nodes[i].name]) > 1}
        self._writers: dict[str, int] = {}
        for number, chunk in enumerate(self._chunks):
            for name in _written_buffers(chunk):
                if name in self._writers:
                    raise InputError(f"Several stages would update '{name}'. Plan with --stages 1.")
                self._writers[name] = self.places[number]
        for stages in self.tied.values():
            groups.connect(stages)
        self.links = StageLinks(groups, self.places, device)

    def maker(self, name: str) -> int:
        """The chunk that computes a node."""
        for number, chunk in enumerate(self._chunks):
            if name in chunk.index and chunk.is_own(chunk.index[name]):
                return number
        return 0

    def forward(
        self,
        run: MicroBatch,
        state: State,
        parts: Mapping[str, InputPart],
        wanted: set[int],
        received: Mapping[int, Tensor],
    ) -> dict[int, Tensor]:
        """Feeds a micro-batch its chunk's constants, inputs and buffers, and updates the buffers."""
        chunk, analysis = run.chunk, run.chunk.analysis
        updates, values = analysis.graph.updates, dict(received)
        for name in filter(analysis.index.__contains__, (*self._constants, *parts, *state.buffers)):
            index = analysis.index[name]
            if name in self._constants:
                values[index] = self._constants[name]
            elif name in parts:
                local = parts[name].as_layout(chunk.works[index].strategy.output, self._reading, chunk.groups)
                values[index] = local.clone() if name in updates else local
            elif _is_statistic(analysis, index):
                values[index] = state.buffers[name]
            else:
                values[index] = state.buffers[name].to(chunk.dtype(index), copy=name in updates)
        needed = wanted | {analysis.index[name] for name in (analysis.graph.loss, *updates.values())}
        results = run.forward(values, needed)
        for name, value in updates.items():
            if name in state.buffers and analysis.index[value] in results:  # a counting forward ends early
                state.buffers[name].copy_(results[analysis.index[value]].detach())
        return results | {i: state.shards[chunk.name(i)] for i in wanted if analysis.is_parameter(i)}

    def with_spare_buffers(self, state: State) -> State:
        """For a forward that must leave no trace: it writes to copies."""
        spares = {name: state.buffers[name].clone() for name in _written_buffers(self.analysis)}
        return replace(state, buffers={**state.buffers, **spares})

    @contextmanager
    def updating_buffers(self, state: State) -> Iterator[None]:
        """Afterwards all stages have each buffer's new value or, if any stage failed, its old one."""
        own = (name for name, stage in self._writers.items() if stage == self.groups.stage)
        before = {name: state.buffers[name].clone() for name in own}
        try:
            yield
        except Exception:
            for name, value in before.items():
                state.buffers[name].copy_(value)
            raise
        for name, stage in self._writers.items():
            self.groups.from_stage(state.buffers[name], stage)


def _is_statistic(analysis: AnalyzedGraph, index: int) -> bool:
    """Whether a batch norm reads this buffer, and so may write to it in place."""
    return any(analysis.nodes[reader].kind == "batch_norm" for reader, _ in analysis.readers[index])


def _written_buffers(chunk: AnalyzedGraph) -> Iterator[str]:
    for node in chunk.graph.sources("buffer"):
        index = chunk.index[node.name]
        is_training = any(chunk.nodes[reader].attrs.get("training") for reader, _ in chunk.readers[index])
        if node.name in chunk.graph.updates or (is_training and _is_statistic(chunk, index)):
            yield node.name
