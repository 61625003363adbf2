"""How often each decision node and edge counts in each row of the solver's problem."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardplan.pricing.chunking import ChunkWorkload, chunk_config, links_of, transfer_seconds
from shardplan.pricing.prices import Prices
from shardplan.search.bounds.chunk_loads import by_chunk, loads_of, path_weights
from shardplan.search.objective import lifetimes as held
from shardplan.search.objective.census import census_of
from shardplan.sharding.pipeline import Pipeline
from shardplan.sharding.recompute import Recompute
from shardplan.solver.problem import Floats
from shardplan.step.schedules import held_at_first_backward

EVEN_SHARE = 0.1
"""The weight of the stages' mean time beside the longest chain's, so that no stage's choices are free."""
_ACTIVATIONS = list(held.ACTIVATION_HOLDINGS)


@dataclass(frozen=True, slots=True)
class Piece:
    """The counts of a whole model or of one chunk, by the whole model's decision nodes and edges."""

    copies: Floats
    replays: Floats
    edge_copies: Floats
    edge_repeats: Floats
    in_first_group: Floats
    exposed_once: Floats
    """The edges whose once-a-step gather and reduction have no compute to hide behind."""
    decision_held: Floats
    edge_held: Floats
    arriving: Floats
    """Forward and backward, by decision node: what comes from another stage."""


@dataclass(frozen=True, slots=True)
class Times:
    """Pieces, each with how often it runs in each of the four phases of a step."""

    pieces: list[Piece]
    forward: Floats
    backward: Floats
    first: Floats
    last: Floats
    sending: Floats
    """As `forward` and `backward`, times the seconds for each byte that the piece is sent."""


@dataclass(frozen=True, slots=True)
class Holds:
    """By decision node or edge, perhaps by holding, and by memory row."""

    copies: Floats
    decisions: Floats
    edges: Floats
    accumulators: Floats


def times_of(prices: Prices) -> Times:
    """For a pipeline, a mixture of chains of turns, none of which is longer than the step."""
    config, pipeline = prices.config, prices.config.pipeline
    if pipeline is None:
        others = config.passes - 1
        forward, backward, first, last = np.array(
            [[[1, others, 0, 0]], [[0, 0, others, 1]], [[1, 0, 0, 0]], [[0, 0, 0, 1]]], np.float64
        )
        return Times([_whole(prices, config.recompute)], forward, backward, first, last, np.zeros((2, 1, 4)))
    stages, chunks = pipeline.stages, pipeline.chunk_count
    seconds, _ = loads_of(config.workload, prices.device, config.micro_batch).of_chunks([pipeline])
    chains = path_weights(stages, pipeline.interleave, config.passes)
    longest = chains[(chains @ seconds[0, :, 0]).argmax()]
    passes = (1 - EVEN_SHARE) * longest + EVEN_SHARE * config.passes / stages
    once = (1 - EVEN_SHARE) * (np.arange(chunks) % stages == 0) + EVEN_SHARE / stages
    found: dict[int, tuple[Piece, Floats]] = {}
    for number in range(chunks):
        piece = _chunk(prices, pipeline, number)
        rates = [transfer_seconds(link, 1, latency=False) for link in links_of(config, number)]
        found.setdefault(id(piece), (piece, np.zeros(4)))[1][:] += (
            once[number],
            *passes[number] * np.array([1, *rates]),
        )
    pieces, weights = zip(*found.values(), strict=True)
    single, each, values, gradients = np.array(weights).T[..., None]
    first, forward, backward, last = np.eye(4)
    sending = np.array([values * forward, gradients * backward])
    return Times(list(pieces), each * forward, each * backward, single * first, single * last, sending)


def holds_of(prices: Prices, recompute: Recompute, pipeline: Pipeline | None) -> Holds:
    """A row for each moment at which the peak can be; in a pipeline, for its first, fullest and last stage."""
    config = prices.config
    if pipeline is None:
        piece = _whole(prices, recompute)
        sums = piece.edge_held[:, held.ACCUMULATOR] if config.passes == 1 else piece.edge_copies[:, None]
        return Holds(piece.copies[:, None], piece.decision_held, piece.edge_held, sums)
    stages, interleave = pipeline.stages, pipeline.interleave
    flying = [held_at_first_backward(stages, interleave, config.passes, stage) for stage in range(stages)]
    loads = loads_of(config.workload, prices.device, config.micro_batch)
    saved = loads.of_chunks([pipeline])[1].reshape(interleave, stages).T
    state = by_chunk(loads.state_bytes.sum(axis=1), pipeline).reshape(interleave, stages).sum(axis=0)
    needs = (saved * flying).sum(axis=1) + state / config.mesh.size(config.data_axes)
    chosen = dict.fromkeys([0, 1 + int(needs[1:-1].argmax()) if stages > 2 else 0, stages - 1])
    rows = [_stage(prices, pipeline, stage, flying[stage]) for stage in chosen]
    return Holds(*(np.stack(each, axis=-1) for each in zip(*rows, strict=True)))


def _stage(prices: Prices, pipeline: Pipeline, stage: int, flying: list[int]) -> tuple[Floats, ...]:
    """In the backward of its last chunk."""
    pieces = [_chunk(prices, pipeline, number) for number in pipeline.chunks_of(stage)]
    decisions, edges = pieces[-1].decision_held[..., 0].copy(), pieces[-1].edge_held[..., 0].copy()
    sums = np.zeros(len(edges))
    for place, (piece, count) in enumerate(zip(pieces, flying, strict=True)):
        is_working = place == len(pieces) - 1
        decisions += (count - is_working) * piece.decision_held[..., 1]
        edges[:, _ACTIVATIONS] += (count - is_working) * piece.edge_held[:, _ACTIVATIONS, 1]
        edges[:, held.KEPT_COPY] += (not is_working) * piece.edge_held[:, held.KEPT_COPY, 1]
        sums += piece.edge_copies * (prices.config.passes > max(flying))
    # A tied weight that several of the stage's chunks read is there only once.
    census, copies = census_of(prices), np.sum([piece.copies for piece in pieces], axis=0)
    edges[:, held.KEPT_COPY] = np.minimum(edges[:, held.KEPT_COPY], census.edge_copies)
    return np.minimum(copies, census.copies), decisions, edges, np.minimum(sums, census.edge_copies)


def _whole(prices: Prices, recompute: Recompute) -> Piece:
    census = census_of(prices)
    counts, first = census.counts(recompute), census.in_first_group
    moving = census.edge_copies, counts.edge_repeats, first, first
    return Piece(
        census.copies,
        counts.replays,
        *moving,
        counts.decision_held,
        counts.edge_held,
        np.zeros((2, len(census.copies))),
    )


def _chunk(prices: Prices, pipeline: Pipeline, number: int) -> Piece:
    config = chunk_config(prices.config, number, alike=True)
    kept: dict[Hashable, Piece] = config.workload.memo("pieces")
    if (recompute := pipeline.recomputes[number]) not in kept:
        kept[recompute] = _mapped(prices, Prices(config, prices.tables), recompute)
    return kept[recompute]


def _mapped(whole: Prices, prices: Prices, recompute: Recompute) -> Piece:
    assert isinstance(prices.workload, ChunkWorkload)
    chunk, census, own = prices.workload.chunk, census_of(whole), _whole(prices, recompute)
    firsts, decision_of = chunk.structure.decisions, whole.workload.structure.decision_of
    decisions = np.array([decision_of[chunk.whole[index]] for index in firsts])
    is_own = np.array([chunk.is_own(index) for index in firsts])
    keys = census_of(prices).edges
    inner = [number for number, (_, reader, _) in enumerate(keys) if is_own[reader]]
    edges = [census.numbers[decisions[keys[n][0]], decisions[keys[n][1]], keys[n][2]] for n in inner]

    def by_decision(counts: Floats) -> Floats:
        return _summed(len(census.copies), decisions[is_own], counts[is_own])

    def by_edge(counts: Floats) -> Floats:
        return _summed(len(census.edges), np.array(edges, np.intp), counts[inner])

    decision_held, arriving = by_decision(own.decision_held), np.zeros((2, len(census.copies)))
    for index in chunk.received:
        decision_held[decision_of[chunk.whole[index]], held.OUTPUT] += 1
        arriving[0, decision_of[chunk.whole[index]]] += 1
    for index in chunk.sent:
        arriving[1, decision_of[chunk.whole[index]]] += chunk.facts[index].needs_gradient
    return Piece(
        copies=by_decision(own.copies),
        replays=by_decision(own.replays),
        edge_copies=by_edge(own.edge_copies),
        edge_repeats=by_edge(own.edge_repeats),
        in_first_group=by_edge(own.in_first_group),
        exposed_once=by_edge(own.edge_copies),
        decision_held=decision_held,
        edge_held=by_edge(own.edge_held),
        arriving=arriving,
    )


def _summed(length: int, places: NDArray[np.intp], counts: Floats) -> Floats:
    sums = np.zeros((length, *counts.shape[1:]))
    np.add.at(sums, places, counts)
    return sums
