"""The decisions about a whole model, as they hold in one chunk of its pipeline."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property

from shardplan.cluster import Mesh
from shardplan.costs.collective_time import collective_seconds
from shardplan.costs.launcher_profiles import LauncherProfile
from shardplan.graph.analysis.chunks import Chunk
from shardplan.graph.analysis.pooling import Pooling
from shardplan.pricing.mesh_tables import Tables
from shardplan.pricing.parameter_moves import Movement
from shardplan.pricing.prices import OperatorCost, Prices
from shardplan.pricing.routes import Routes
from shardplan.sharding.caching import cached
from shardplan.sharding.config import ParallelConfig, Sharding
from shardplan.sharding.launch import profile_for
from shardplan.sharding.storage import Storage
from shardplan.sharding.strategy import Strategy
from shardplan.sharding.workload import Workload

Links = tuple[Mesh | None, Mesh | None]


@dataclass(frozen=True, eq=False, kw_only=True)
class ChunkWorkload(Workload):
    chunk: Chunk
    whole: Workload

    @cached_property
    def pooling(self) -> Pooling:
        found, chunk = self.whole.pooling, self.chunk
        shares, totals, counts = (
            frozenset(i for i, origin in enumerate(chunk.whole) if origin in nodes and chunk.is_own(i))
            for nodes in (found.shares, found.totals, found.counts)
        )
        return replace(found, shares=shares, totals=totals, counts=counts)


@cached
def _chunk_workload(workload: Workload, start: int, stop: int, first: bool, last: bool) -> ChunkWorkload:
    chunk = Chunk(workload.seams, range(start, stop), first=first, last=last)
    settled = workload.options, workload.batch, workload.seq, workload.pins, workload.profile
    return ChunkWorkload(chunk, chunk.structure, *settled, chunk=chunk, whole=workload)


@cached
def _first_alike(workload: Workload, start: int, stop: int, first: bool, last: bool) -> range:
    """The blocks of the first chunk asked for that costs the same as this one."""
    blocks = range(start, stop)
    return _by_likeness(workload).setdefault(workload.seams.likeness(blocks, first=first, last=last), blocks)


@cached
def _by_likeness(workload: Workload) -> dict[Hashable, range]:
    return {}


def chunk_config(config: ParallelConfig, number: int, *, alike: bool = False) -> ParallelConfig:
    """The config of one chunk. With `alike`, that of any chunk that costs the same, whose tables may exist already."""
    workload, pipeline = config.workload, config.pipeline
    assert pipeline is not None
    blocks, first, last = pipeline.spans[number], number == 0, number == len(pipeline.cuts)
    own, saved = blocks, config.saved
    if alike:
        blocks = _first_alike(workload, blocks.start, blocks.stop, first, last)
    if alike and saved:
        nodes, spans = (
            workload.analysis.nodes,
            (workload.seams.span(each, first=first, last=last) for each in (own, blocks)),
        )
        saved = saved.renamed((nodes[old].name, nodes[new].name) for old, new in zip(*spans, strict=True))
    return replace(
        config,
        workload=_chunk_workload(workload, blocks.start, blocks.stop, first, last),
        recompute=pipeline.recomputes[number],
        symbols=tuple(config.sizes.items()),
        pipeline=None,
        saved=saved,
    )


def all_chunks(config: ParallelConfig) -> list[Chunk]:
    """A pipeline's chunks in order; none without a pipeline."""
    spans = config.pipeline.spans if config.pipeline else []
    return [
        _chunk_workload(config.workload, blocks.start, blocks.stop, number == 1, number == len(spans)).chunk
        for number, blocks in enumerate(spans, 1)
    ]


def holding_stages(config: ParallelConfig) -> dict[str, tuple[int, ...]]:
    """By node, the stages that hold or run it. One that no chunk needs goes with the first."""
    found: dict[str, set[int]] = {node.name: set() for node in config.workload.analysis.nodes}
    for number, chunk in enumerate(all_chunks(config)):
        for index, node in enumerate(chunk.nodes):
            if chunk.is_own(index):
                found[node.name].add(config.pipeline.stage_of(number) if config.pipeline else 0)
    return {name: tuple(sorted(stages or {0})) for name, stages in found.items()}


class ChunkRoutes(Routes):
    """Operators cost, and parameters move, as in the whole model."""

    def __init__(self, whole: Routes, config: ParallelConfig, links: Links) -> None:
        assert isinstance(config.workload, ChunkWorkload)
        self.links = links
        self.whole, self.chunk = whole, config.workload.chunk
        choices = [self._choice(index) for index in self.chunk.structure.decisions]
        super().__init__(Prices(config, whole.prices.tables), Sharding(config, choices))

    def _choice(self, index: int) -> Strategy | Storage:
        choice = self.whole.sharding.choices[self.whole.structure.decision_of[self.chunk.whole[index]]]
        if self.chunk.is_own(index):
            return choice
        assert isinstance(choice, Strategy)
        value, gradient, operands = choice.output, choice.output_gradient, index in self.chunk.sent
        return Strategy(choice.uses, (value,) * operands, (gradient,) * operands, value, gradient)

    def cost(self, index: int) -> OperatorCost:
        return self.whole.cost(self.chunk.whole[index]) if self.chunk.is_own(index) else super().cost(index)

    @cached_property
    def profile(self) -> LauncherProfile:
        return profile_for(self.whole.config)

    @property
    def splits_backward(self) -> bool:
        return self.whole.splits_backward

    def movement(self, index: int) -> Movement:
        return self.whole.movement(self.chunk.whole[index])


def chunk_routes(routes: Routes, number: int) -> ChunkRoutes:
    own = _on_stage_of(routes, number)
    return ChunkRoutes(own, chunk_config(own.config, number), links_of(routes.config, number))


def _on_stage_of(routes: Routes, number: int) -> Routes:
    """The whole model's routes, priced with the device and the links of this chunk's stage."""
    config = routes.config
    if config.pipeline is None or not config.mesh.is_mixed:
        return routes
    config = replace(config, mesh=config.mesh.on_stage(config.pipeline.stage_of(number)))
    prices = Prices(config, _tables_on(routes.prices.tables, config.mesh))
    return Routes(prices, replace(routes.sharding, config=config))


@cached
def _tables_on(owner: Tables, mesh: Mesh) -> Tables:
    return Tables(mesh)


def priced_chunks(routes: Routes) -> list[ChunkRoutes]:
    """For each chunk, routes that cost what its own do. Those that are alike are one object."""
    assert routes.config.pipeline is not None
    known: dict[Hashable, ChunkRoutes] = {}
    found, by_mesh = [], dict[Mesh, Routes]()
    for number in range(routes.config.pipeline.chunk_count):
        own = _on_stage_of(routes, number)
        own = by_mesh.setdefault(own.config.mesh, own)
        config = chunk_config(own.config, number, alike=True)
        links = links_of(routes.config, number)
        if (key := (config.workload, config.recompute, config.saved, config.mesh, links)) not in known:
            known[key] = ChunkRoutes(own, config, links)
        found.append(known[key])
    return found


def shared_parameters(config: ParallelConfig) -> dict[int, list[int]]:
    """The parameters that several chunks read, each with those chunks. It builds no chunk, so a search can ask."""
    workload, pipeline = config.workload, config.pipeline
    assert pipeline is not None
    found = {}
    for index, segments in workload.seams.far_read.items():
        chunks = sorted({sum(cut < segment for cut in pipeline.cuts) for segment in segments})
        if len(chunks) > 1:
            found[index] = chunks
    return found


def links_of(config: ParallelConfig, number: int) -> Links:
    """The links over which a chunk is sent its activations, and its gradients. There is none within a stage."""
    assert config.pipeline is not None
    places, mesh = config.pipeline.places, config.mesh
    before, stage, after = (places[chunk % len(places)] for chunk in (number - 1, number, number + 1))
    return mesh.link(before, stage) if before != stage else None, mesh.link(
        stage, after
    ) if after != stage else None


def transfer_seconds(link: Mesh | None, nbytes: float, *, latency: bool = True) -> float:
    """The time in which every device of a stage sends so many bytes to its peer in another stage."""
    return collective_seconds(link, "permute", (0,), float(nbytes), latency=latency) if link else 0.0
