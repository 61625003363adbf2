"""How often each decision node and edge counts in each row of the solver's problem."""

from dataclasses import dataclass

import numpy as np

from shardplan.pricing.chunking import ChunkWorkload, chunk_config, links_of, transfer_seconds
from shardplan.pricing.prices import Prices
from shardplan.search.objective import lifetimes as held
from shardplan.search.objective.census import Counts, Runs, census_of
from shardplan.search.objective.loads import DEVICE, by_chunk, by_stage, in_flight, loads_alone, path_weights
from shardplan.sharding.caching import cached_by
from shardplan.sharding.config import ParallelConfig
from shardplan.sharding.pipeline import Pipeline
from shardplan.sharding.recompute import Recompute
from shardplan.solver.problem import Floats
from shardplan.step.schedules import Timetable

EVEN_SHARE = 0.1
"""The weight of the stages' mean time beside the critical path's, so that no stage's choices are free."""
_ACTIVATIONS = list(held.ACTIVATION_HOLDINGS)


@dataclass(frozen=True, slots=True)
class TimeCounts:
    """The parts of a step: the whole model, or each kind of chunk."""

    runs: Runs
    """The last dimension of each count is the part."""
    forward: Floats
    backward: Floats
    first: Floats
    last: Floats
    """By part and phase of the step: how often its forward, its backward, and its once-a-step work run there."""
    sending: Floats
    """As `forward` and `backward`, times the seconds for each byte that the part is sent."""
    hidden: Floats
    """As `first` and `last`, for the traffic of once a step that runs beside other actions."""
    updates: Floats
    """By part: how often its optimizer step counts."""


@dataclass(frozen=True, slots=True)
class MemoryCounts:
    """By decision node or edge, perhaps by holding, and by memory row."""

    copies: Floats
    decisions: Floats
    edges: Floats
    accumulators: Floats


def time_counts(prices: Prices) -> TimeCounts:
    """Counting forwards are one more part. They last at least as long as a stage's mean share of them."""
    config, step = prices.config, _step_counts(prices)
    if not config.counting_passes:
        return step

    def with_part(counts: Floats, axis: int, added: Floats | float = 0) -> Floats:
        return np.insert(counts, counts.shape[axis], added, axis)

    copies, edge_copies = _counted(prices)
    runs = Runs(*(with_part(counts, -1) for counts in step.runs))
    runs.copies[:, -1], runs.edge_copies[:, -1] = copies, edge_copies
    forward = with_part(step.forward, 0, np.eye(4)[1] * config.counting_passes / config.mesh.stages)
    backward, first, last = (with_part(each, 0) for each in (step.backward, step.first, step.last))
    sending, hidden = with_part(step.sending, 1), with_part(step.hidden, 1)
    return TimeCounts(runs, forward, backward, first, last, sending, hidden, with_part(step.updates, 0))


@cached_by(lambda prices: (prices.workload,))
def _counted(prices: Prices) -> tuple[Floats, Floats]:
    """The copies of each decision node and edge, up to the last count."""
    workload, census = prices.workload, census_of(prices)
    last = max(workload.pooling.counts)
    decisions = workload.structure.decision_of[prices.analysis.operators[0] : last + 1]
    edges = [sum(reader <= last for reader in readers) for readers in census.readers.values()]
    return np.bincount(decisions, minlength=len(census.copies)).astype(float), np.array(edges, float)


def _step_counts(prices: Prices) -> TimeCounts:
    """For a pipeline, a weighted mean of paths through its schedule, none of which is longer than the step."""
    config, pipeline = prices.config, prices.config.pipeline
    first, forward, backward, last = np.eye(4)[:, None]
    if pipeline is None:
        runs, others = _stacked([census_of(prices).counts(config.recompute)]), config.passes - 1
        forwards, backwards = first + others * forward, others * backward + last
        return TimeCounts(
            runs, forwards, backwards, first, last, np.zeros((2, 1, 4)), np.zeros((2, 1, 4)), np.ones(1)
        )
    loads = loads_alone(config.workload, prices.device, config.micro_batch)
    stage = int(loads.along_paths([pipeline], config.passes)[0, DEVICE].argmax())
    whole, ramp = (weights[stage] for weights in path_weights(pipeline, config.passes))
    table, places = Timetable.of(config), np.array(pipeline.places)
    splits = pipeline.schedule.splits_backward
    ending = stage if splits else 0
    each = (1 - EVEN_SHARE) * whole + EVEN_SHARE * config.passes / pipeline.stages
    starts, ends = ((1 - EVEN_SHARE) * (places == s) + EVEN_SHARE / pipeline.stages for s in (0, ending))
    found: dict[int, tuple[Counts, Floats]] = {}
    for number in range(pipeline.chunk_count):
        counts, phases = _chunk(prices, pipeline, number), np.zeros((9, 4))
        phases[0], phases[1] = (
            (each[number] + (1 - EVEN_SHARE) * ramp[number]) * forward,
            each[number] * backward,
        )
        rates = [transfer_seconds(link, 1, latency=False) for link in links_of(config, number)]
        phases[4:6] = phases[:2] * np.array(rates)[:, None]
        if table.overlaps and number >= pipeline.stages:
            phases[6], phases[7] = starts[number] * forward, ends[number] * backward
        else:
            phases[2], phases[3] = starts[number] * first, ends[number] * last
        if table.overlaps and number == 0:  # its first forward, and perhaps its last backward, hide traffic
            phases[0] += (starts[0] * (first - forward))[0]
            phases[1] += (ends[0] * (last - backward))[0] * (pipeline.interleave == 1 and not splits)
        phases[8] = ends[number]
        found[id(counts)] = counts, phases + (found[id(counts)][1] if id(counts) in found else 0)
    by_part = np.stack([phases for _, phases in found.values()], axis=1)
    runs = _stacked([counts for counts, _ in found.values()])
    if table.overlaps:
        runs = runs._replace(exposed_once=runs.in_first_group)
    sending = by_part[4:6] * (prices.device.overlap_slowdown if table.overlaps else 1)
    return TimeCounts(
        runs, by_part[0], by_part[1], by_part[2], by_part[3], sending, by_part[6:8], by_part[8, :, 0]
    )


def _stacked(parts: list[Counts]) -> Runs:
    return Runs(*(np.stack(counts, axis=-1) for counts in zip(*(part.runs for part in parts), strict=True)))


def memory_counts(prices: Prices, recompute: Recompute, pipeline: Pipeline | None) -> MemoryCounts:
    """A row for each moment at which the peak can be; in a pipeline, for its first stage, its last, and the
    fullest of the others on each size of device.
    """
    config = prices.config
    if pipeline is None:
        runs, decisions, edges = census_of(prices).counts(recompute)
        sums = edges[:, held.ACCUMULATOR] if config.passes == 1 else runs.edge_copies[:, None]
        return MemoryCounts(runs.copies[:, None], decisions, edges, sums)
    stages, flying = pipeline.stages, in_flight(pipeline, config.passes)
    loads = loads_alone(config.workload, prices.device, config.micro_batch)
    state = by_chunk(loads.state_bytes.sum(axis=1), pipeline) / config.mesh.size(config.data_axes)
    needs = by_stage(loads.of_chunks([pipeline])[1][0] * flying + state, pipeline)
    weights, fullest = config.memory_weights, dict[float, int]()
    for stage in sorted(range(1, stages - 1), key=lambda stage: -needs[stage]):
        fullest.setdefault(weights[stage], stage)
    chosen = [0, *fullest.values(), stages - 1]
    rows = [_stage(prices, pipeline, stage, flying[pipeline.chunks_of(stage)]) for stage in chosen]
    scale = [weights[stage] for stage in chosen]
    return MemoryCounts(*(np.stack(each, axis=-1) * scale for each in zip(*rows, strict=True)))


def _stage(prices: Prices, pipeline: Pipeline, stage: int, flying: Floats) -> tuple[Floats, ...]:
    """What a stage holds in the backward of its last chunk, with so many micro-batches in flight in each chunk."""
    chunks = [_chunk(prices, pipeline, number) for number in pipeline.chunks_of(stage)]
    decisions, edges = chunks[-1].decision_held[..., 0].copy(), chunks[-1].edge_held[..., 0].copy()
    for chunk, waiting in zip(chunks, [*flying[:-1], flying[-1] - 1], strict=True):
        decisions += waiting * chunk.decision_held[..., 1]
        edges[:, _ACTIVATIONS] += waiting * chunk.edge_held[:, _ACTIVATIONS, 1]
    for chunk in chunks[:-1]:
        edges[:, held.KEPT_COPY] += chunk.edge_held[:, held.KEPT_COPY, 1]
    # A tied weight that several of the stage's chunks read is there only once.
    census = census_of(prices)
    copies = np.minimum(sum(chunk.runs.copies for chunk in chunks), census.copies)
    readers = np.minimum(sum(chunk.runs.edge_copies for chunk in chunks), census.edge_copies)
    edges[:, held.KEPT_COPY] = np.minimum(edges[:, held.KEPT_COPY], readers)
    # Under a split schedule the gradients' sums appear only with the first weights' gradients.
    has_sums = prices.config.passes > flying.max() + pipeline.stages * pipeline.schedule.splits_backward
    return copies, decisions, edges, readers if has_sums else np.zeros(len(edges))


def _chunk(prices: Prices, pipeline: Pipeline, number: int) -> Counts:
    return _chunk_counts(prices, chunk_config(prices.config, number, alike=True), pipeline.recomputes[number])


@cached_by(lambda whole, config, recompute: (config.workload, recompute))
def _chunk_counts(whole: Prices, config: ParallelConfig, recompute: Recompute) -> Counts:
    """A chunk's counts, by the whole model's decision nodes and edges."""
    assert isinstance(config.workload, ChunkWorkload)
    chunk, census, own = config.workload.chunk, census_of(whole), census_of(Prices(config, whole.tables))
    firsts, decision_of = chunk.structure.decisions, whole.workload.structure.decision_of
    decisions = np.array([decision_of[chunk.whole[index]] for index in firsts])
    is_own = np.array([chunk.is_own(index) for index in firsts])
    inner = {
        number: census.numbers[decisions[maker], decisions[reader], slot]
        for number, (maker, reader, slot) in enumerate(own.edges)
        if is_own[reader]
    }

    def by_decision(counts: Floats) -> Floats:
        sums = np.zeros((len(census.copies), *counts.shape[1:]))
        np.add.at(sums, decisions[is_own], counts[is_own])
        return sums

    def by_edge(counts: Floats) -> Floats:
        sums = np.zeros((len(census.edges), *counts.shape[1:]))
        np.add.at(sums, np.fromiter(inner.values(), np.intp), counts[list(inner)])
        return sums

    runs, decision_held, edge_held = own.counts(recompute)
    decision_held, arriving = by_decision(decision_held), np.zeros((2, len(census.copies)))
    for index in chunk.received:
        decision_held[decision_of[chunk.whole[index]], held.OUTPUT] += 1
        arriving[0, decision_of[chunk.whole[index]]] += 1
    for index in chunk.sent:
        arriving[1, decision_of[chunk.whole[index]]] += chunk.facts[index].needs_gradient
    edges = map(by_edge, (runs.edge_copies, runs.edge_repeats, runs.in_first_group, runs.edge_copies))
    runs = Runs(by_decision(runs.copies), by_decision(runs.replays), arriving, *edges)
    return Counts(runs, decision_held, by_edge(edge_held))
