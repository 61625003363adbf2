"""What a rank's stage keeps from step to step: its links, the weights that it shares, and who writes each buffer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from shardplan.errors import InputError
from shardplan.graph.analysis.chunks import Chunk
from shardplan.plans.reading import Reading
from shardplan.pricing.chunking import all_chunks, holding_stages
from shardplan.runtime.comm.groups import Groups
from shardplan.runtime.comm.stage_links import StageLinks
from shardplan.runtime.executor.feeding import Feeder, State, is_statistic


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
        self.feeder = Feeder(reading, device)
        self._chunks: list[Chunk] = []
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
                self._writers[name] = number % groups.stages
        for stages in self.tied.values():
            groups.connect(stages)
        self.links = StageLinks(groups, len(self._chunks), device)

    def maker(self, name: str) -> int:
        """The chunk that computes a node."""
        makers = (
            n
            for n, chunk in enumerate(self._chunks)
            if name in chunk.index and chunk.is_own(chunk.index[name])
        )
        return next(makers, 0)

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


def _written_buffers(chunk: Chunk) -> list[str]:
    return [
        node.name
        for node in chunk.graph.sources("buffer")
        if node.name in chunk.graph.updates
        or (
            is_statistic(chunk, chunk.index[node.name])
            and any(chunk.nodes[i].attrs.get("training") for i, _ in chunk.readers[chunk.index[node.name]])
        )
    ]
