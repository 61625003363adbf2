"""Cuts that weigh memory: early stages hold most micro-batches, so where they run short they hand blocks on."""

from dataclasses import replace

import numpy as np

from shardplan.search.candidates.cuts import between, lightest_chunks
from shardplan.search.candidates.families import Family
from shardplan.search.objective.lifetimes import AT_WORK
from shardplan.search.objective.loads import DEVICE, FULL, NONE, SELECTIVE, by_stage, in_flight, loads_alone
from shardplan.sharding.caching import cached_by
from shardplan.sharding.pipeline import Pipeline
from shardplan.simulator.simulation import Simulation
from shardplan.solver.problem import Floats

TIGHT = 0.5
"""The share of the limit from which the least memory, which takes everything to be split evenly, may not fit."""
LEANER_BY = 0.05
TOO_FULL = 1e3
"""How many times its work a chunk counts that cannot fit."""


class _Footprint:
    """For each chunk, running sums over the blocks, as in Loads, of what its stage would take for one micro-batch size.

    A chunk's bytes are those of a stage whose chunks were all like it, scaled as `Simulation.charged_bytes` is.
    """

    def __init__(self, family: Family, row: int) -> None:
        workload, pipeline, config = family.workload, family.pipeline, family.config(row, 0)
        assert pipeline is not None
        self.pipeline, self.limit = pipeline, config.tensor_limit_bytes
        kinds = {"none": NONE, "selective": SELECTIVE}
        leanest = kinds.get(workload.options.recompute, FULL)
        fullest = NONE if workload.options.recompute == "auto" else leanest
        samples = config.micro_batch if "batch" in workload.graph.symbols else workload.analysis.example_batch
        share = config.micro_batch / samples * family.data_ranks / family.mesh.devices
        flying = by_stage(in_flight(pipeline, config.passes), pipeline)
        seconds, nbytes = [], []
        for stage in pipeline.places:
            loads = loads_alone(workload, family.mesh.stage_devices[stage], config.micro_batch)
            held = flying[stage] * loads.held_bytes[[fullest, leanest], :, :AT_WORK, 0].sum(axis=2)
            held[:, -1] += pipeline.interleave * loads.head_bytes
            state = pipeline.interleave * loads.state_bytes.sum(axis=1) / family.mesh.devices
            nbytes.append((state + share * held) * config.memory_weights[stage])
            seconds.append(loads.seconds[:, DEVICE] + loads.replay_seconds[[fullest, leanest], :, DEVICE])
        self.seconds, self.nbytes = np.array(seconds), np.array(nbytes)
        """By chunk, by the least and the most recompute that is allowed, and by entry."""
        self.seconds[:, :, 0] = self.nbytes[:, :, 0] = 0

    def stage_bytes(self, pipeline: Pipeline) -> Floats:
        """By the least and the most recompute, and by stage."""
        chunks, edges = np.arange(pipeline.chunk_count), [0, *pipeline.cuts, -1]
        each = self.nbytes[chunks, :, edges[1:]] - self.nbytes[chunks, :, edges[:-1]]
        return by_stage(each.T, pipeline) / pipeline.interleave


@cached_by(lambda family: (family.workload, family.cluster, family.pipeline, family.data_ranks))
def leanest_pipeline(family: Family) -> Pipeline | None:
    """The cuts with the least peak, if the family's own may not fit even at its leanest, and these take much less."""
    footprint = _Footprint(family, len(family.micro_batches) - 1)
    own = footprint.stage_bytes(footprint.pipeline)[1].max()
    if own < TIGHT * footprint.limit:
        return None
    lean = replace(footprint.pipeline, cuts=lightest_chunks([between(each[1]) for each in footprint.nbytes]))
    return lean if footprint.stage_bytes(lean)[1].max() < (1 - LEANER_BY) * own else None


def fitting_pipeline(family: Family, row: int, run: Simulation, budget: int) -> Pipeline:
    """The cuts whose slowest chunk is quickest, if each recomputes what it must to fit.

    `run` has the family's cuts and this row's micro-batch, and tells how far each stage is above its least memory.
    """
    footprint, ran = _Footprint(family, row), run.config.pipeline
    assert ran is not None
    counts = np.array([[each.blocks for each in ran.recomputes], [len(span) for span in ran.spans]])
    again, blocks = by_stage(counts, ran)
    kept, least = footprint.stage_bytes(ran)
    peaks = np.array([peak.nbytes for peak in run.peaks]) * run.config.memory_weights
    factors = peaks / np.maximum(kept - (kept - least) * again / np.maximum(blocks, 1), 1)
    times = []
    for stage, seconds, nbytes in zip(ran.places, footprint.seconds, footprint.nbytes, strict=True):
        (quick, slow), (kept, least) = (
            seconds[:, None] - seconds[..., None],
            nbytes[:, None] - nbytes[..., None],
        )
        room = budget / factors[stage]
        recomputed = np.clip((kept - room) / np.maximum(kept - least, 1), 0, 1)
        time = (quick + recomputed * (slow - quick)) * np.where(least > room, TOO_FULL * least / room, 1)
        times.append(np.where(np.isfinite(between(seconds[0])), time, np.inf))
    return replace(footprint.pipeline, cuts=lightest_chunks(times))
