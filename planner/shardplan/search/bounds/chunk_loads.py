"""What each part of a model asks of one device in one pass, as running sums from which any chunk's follows."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from shardplan.cluster import Cluster, Device, Mesh
from shardplan.pricing.mesh_tables import Tables
from shardplan.pricing.prices import Prices
from shardplan.search.bounds.lower_bounds import least_share
from shardplan.search.objective import lifetimes as held
from shardplan.search.objective.census import census_of
from shardplan.sharding.config import ParallelConfig
from shardplan.sharding.pipeline import Pipeline
from shardplan.sharding.recompute import Recompute
from shardplan.sharding.roles import AxisRole
from shardplan.sharding.workload import Workload
from shardplan.solver.problem import Floats

NONE, FULL, SELECTIVE = range(3)


@dataclass(frozen=True)
class Loads:
    """Entry `n` of a sum covers the chunk that ends before block `n`; the last entry, the head too."""

    seconds: Floats
    """By entry: the device's, and the host's."""
    state_bytes: Floats
    """By entry: weights and optimizer state, and gradients."""
    replay_seconds: Floats
    saved_bytes: Floats
    """By kind of recompute and entry, if all blocks have that kind."""
    head_bytes: float
    """The operands and gradients of the largest operator after the blocks."""

    def of_chunks(self, pipelines: list[Pipeline]) -> tuple[Floats, Floats]:
        """The seconds and saved bytes of each chunk, for pipelines that differ only in their recompute."""
        cuts = pipelines[0].cuts
        starts, stops = np.array([0, *cuts]), np.array([*cuts, pipelines[0].blocks])
        middles = starts + np.array([[each.blocks for each in pipeline.recomputes] for pipeline in pipelines])
        kinds = np.array([[SELECTIVE if pipeline.recompute.selective else FULL] for pipeline in pipelines])
        replay, saved = self.replay_seconds, self.saved_bytes
        return (
            by_chunk(self.seconds, pipelines[0]) + replay[kinds, middles] - replay[kinds, starts],
            saved[kinds, middles] - saved[kinds, starts] + saved[NONE, stops] - saved[NONE, middles],
        )


def by_chunk(sums: Floats, pipeline: Pipeline) -> Floats:
    return np.diff(sums[[*pipeline.cuts, -1]], axis=0, prepend=0)


def loads_of(workload: Workload, device: Device, samples: int) -> Loads:
    """A graph of fixed batch has only its own number of samples."""
    kept: dict[tuple[int, ...], Loads] = workload.memo(("loads", device))
    if (key := tuple(workload.sizes(samples).values())) not in kept:
        mesh = Mesh((1, 1), Cluster(device, ()))
        kept[key] = _loads(
            Prices(
                ParallelConfig(
                    workload, mesh, (AxisRole.DATA, AxisRole.MODEL), None, samples, 2, Recompute()
                ),
                Tables(mesh),
            )
        )
    return kept[key]


def _loads(prices: Prices) -> Loads:
    shares = np.array([least_share(prices, index) for index in prices.workload.structure.decisions])
    nodes, state, replays, saved, head = prices.workload.once("counts by segment", lambda: _counted(prices))
    return Loads(
        nodes @ (shares[:, [0, 2]] + shares[:, [1, 3]]),
        state,
        replays @ shares[:, [0, 2]],
        saved @ shares[:, 4:6].ravel(),
        float(head @ shares[:, 6]),
    )


def _counted(prices: Prices) -> tuple[Floats, ...]:
    """The running counts of each decision node, which do not depend on the sizes."""
    workload, analysis, census = prices.workload, prices.analysis, census_of(prices)
    seams, structure = workload.seams, workload.structure
    blocks, decisions = len(structure.blocks), len(structure.decisions)
    nodes, state = np.zeros((blocks + 2, decisions)), np.zeros((blocks + 2, 2))
    own = [index for index in analysis.operators if not seams.is_made_anywhere(index)]
    np.add.at(nodes, (np.searchsorted(seams.places, own, "right"), np.array(structure.decision_of)[own]), 1)
    for index in analysis.parameters:
        if analysis.readers[index]:
            gradient = workload.gradient_bytes_of(index)
            state[seams.segment(analysis.readers[index][0][0])] += (
                workload.state_bytes_of(index) - gradient,
                gradient,
            )
    replays, saved = np.zeros((3, blocks + 1, decisions)), np.zeros((3, blocks + 1, 2 * decisions))
    for kind, recompute in enumerate((Recompute(), Recompute(blocks), Recompute(blocks, selective=True))):
        for number, counts in enumerate(census.by_blocks(recompute), 1):
            replays[kind, number] = counts.replays
            saved[kind, number] = census.held_by_decision(counts.decision_held, counts.edge_held)[
                :, : held.AT_WORK, 0
            ].ravel()
    head = census.counts(Recompute()).decision_held[:, held.AT_WORK, 0]
    return nodes.cumsum(axis=0), state.cumsum(axis=0), replays, saved, head


@lru_cache(maxsize=1024)
def path_weights(stages: int, interleave: int, passes: int) -> Floats:
    """For each stage, a chain of turns that must follow each other, as the passes that it has through each chunk.

    The first pass must reach the stage, and the last go back from it. Under 1F1B a stage also waits while the first
    pass goes on to the end and back, and so for the last, with only a few turns of its own to fill those times.
    """
    own, chunk = np.arange(stages)[:, None], np.arange(stages * interleave)
    weights = np.where(chunk % stages == own, passes, chunk < own).astype(np.float64)
    if interleave == 1:
        later = stages - 1 - own
        waits = np.where(chunk == own, passes - later, 1 + (chunk > own))
        weights = np.where(passes > later + 1, waits, weights)
    return weights
