"""Pipeline schedules, against textbook formulas, the longest path through their actions, and torch's own."""

import itertools
import random
from collections import Counter
from unittest.mock import MagicMock

import networkx as nx
import numpy as np
import pytest
from torch.distributed.pipelining import Schedule1F1B, ScheduleInterleaved1F1B

from shardplan.search.objective.loads import path_weights
from shardplan.sharding.pipeline import Pipeline, can_run
from shardplan.sharding.recompute import Recompute
from shardplan.simulator import timeline
from shardplan.simulator.timeline import pipeline_seconds, run_actions
from shardplan.step.schedules import (
    Action,
    Phase,
    filling_micro_batches,
    held_at_first_backward,
    phase_counts,
    schedule,
)

FORWARD, BACKWARD = Phase.FORWARD, Phase.BACKWARD


def order(stages, interleave, passes, stage):
    return [
        action
        for action in schedule(stages, interleave, passes, stage)
        if action.phase in (FORWARD, BACKWARD)
    ]


def by_phase(seconds):
    forward, backward = zip(*seconds, strict=True)
    return {phase: [0] * len(seconds) for phase in Phase} | {FORWARD: forward, BACKWARD: backward}


def random_step(seed):
    rng = random.Random(seed)
    stages, interleave = rng.randint(2, 5), rng.choice([1, 1, 2, 3])
    passes = rng.randint(1, 12) if interleave == 1 else stages * rng.randint(1, 4)
    seconds = [(rng.uniform(0.5, 2), rng.uniform(1, 4)) for _ in range(stages * interleave)]
    return stages, interleave, passes, seconds


@pytest.mark.parametrize(
    ("stages", "interleave", "passes"), [(4, 1, 8), (4, 1, 2), (3, 2, 6), (4, 4, 4), (8, 2, 4096)]
)
def test_even_stages_have_the_textbook_bubble(stages, interleave, passes):
    seconds = [(1 / interleave, 2 / interleave)] * (stages * interleave)
    step = pipeline_seconds(stages, passes, by_phase(seconds))
    assert step == pytest.approx(3 * (passes + (stages - 1) / interleave))


@pytest.mark.parametrize("seed", range(40))
def test_a_step_is_the_longest_path_through_its_actions(seed):
    stages, interleave, passes, seconds = random_step(seed)
    chunks, graph = range(len(seconds)), nx.DiGraph()
    chains = [order(stages, interleave, passes, stage) for stage in range(stages)]
    for number in range(passes):
        chains.append(
            [
                *(Action(FORWARD, c, number) for c in chunks),
                *(Action(BACKWARD, c, number) for c in chunks[::-1]),
            ]
        )
    for chain in chains:
        for first, second in itertools.pairwise(["start", *chain]):
            graph.add_edge(first, second, weight=seconds[second.chunk][second.phase is BACKWARD])
    assert len(graph) == 1 + 2 * passes * len(seconds)
    step = run_actions(stages, passes, by_phase(seconds))
    assert step == pytest.approx(nx.dag_longest_path_length(graph))
    assert (path_weights(stages, interleave, passes) @ np.sum(seconds, axis=1)).max() <= step * (1 + 1e-12)


@pytest.mark.parametrize("seed", range(20))
def test_a_stage_is_fullest_at_its_first_backward(seed):
    stages, interleave, passes, _ = random_step(seed)
    for stage in range(stages):
        actions = order(stages, interleave, passes, stage)
        ahead = Counter(
            action.chunk // stages for action in itertools.takewhile(lambda t: t.phase is FORWARD, actions)
        )
        held = held_at_first_backward(stages, interleave, passes, stage)
        assert held == [ahead[chunk] for chunk in range(interleave)]
        assert sum(held) == max(
            itertools.accumulate(1 - 2 * (action.phase is BACKWARD) for action in actions)
        )


@pytest.mark.parametrize("seed", range(20))
def test_a_long_step_is_carried_on_at_the_steady_pace(seed, monkeypatch):
    stages, _, _, seconds = random_step(seed)
    exact = run_actions(stages, 60 * stages, by_phase(seconds))
    monkeypatch.setattr(timeline, "MAX_ACTIONS", 0)
    assert pipeline_seconds(stages, 60 * stages, by_phase(seconds)) == pytest.approx(exact, rel=0.005)


def torch_order(stages, interleave, passes, stage):
    chunks = [
        MagicMock(stage_index=chunk, num_stages=stages * interleave, group_size=stages, group_rank=stage)
        for chunk in range(stage, stages * interleave, stages)
    ]
    if interleave > 1:
        actions = ScheduleInterleaved1F1B(chunks, passes).pipeline_order[stage]
        kinds = {"F": FORWARD, "B": BACKWARD}
        return [(kinds[a.computation_type.value], a.stage_index, a.microbatch_index) for a in actions if a]
    (chunk,), taken = chunks, []
    chunk.forward_one_chunk = lambda number, *args, **kwargs: taken.append((FORWARD, stage, number))
    chunk.backward_one_chunk = lambda number, *args, **kwargs: taken.append((BACKWARD, stage, number))
    for name in ("fwd_recv", "fwd_send", "bwd_recv", "bwd_send"):
        getattr(chunk, f"get_{name}_ops").return_value = []
    chunk.is_last = False
    theirs = Schedule1F1B(chunk, passes)
    theirs._initialize_stage = MagicMock()
    theirs._step_microbatches()
    return taken


@pytest.mark.parametrize(
    ("stages", "interleave", "passes"), [(2, 1, 5), (4, 1, 4), (3, 1, 8), (2, 3, 4), (4, 2, 12)]
)
def test_the_tables_are_those_of_torchs_schedules(stages, interleave, passes):
    for stage in range(stages):
        assert order(stages, interleave, passes, stage) == torch_order(stages, interleave, passes, stage)


@pytest.mark.parametrize(("stages", "interleave"), list(itertools.product((2, 3, 5), (1, 2, 3))))
def test_stages_never_wait_for_each_other_whatever_the_count(stages, interleave):
    """A send ends only when its receive is posted, and a link keeps its order, as on NCCL."""
    for passes in range(1, 3 * stages + 2):
        graph, sent, received = nx.DiGraph(), {}, {}
        for stage in range(stages):
            events, unawaited = [], []
            for phase, chunk, number in order(stages, interleave, passes, stage):
                way = 1 if phase is FORWARD else -1
                posted, run = (("posted", phase, chunk, number), ("run", phase, chunk, number))
                events += [posted, run]
                if 0 <= chunk - way < stages * interleave:
                    graph.add_edge(("run", phase, chunk - way, number), run)
                    received.setdefault((stage, phase), []).append((chunk, number))
                if phase is BACKWARD:
                    graph.add_edges_from(
                        (earlier, run) for earlier in [*unawaited, ("posted", FORWARD, chunk + 1, number)]
                    )
                    unawaited = [("posted", BACKWARD, chunk - 1, number)]
                if 0 <= chunk + way < stages * interleave:
                    sent.setdefault(((stage + way) % stages, phase), []).append((chunk + way, number))
            nx.add_path(graph, events)
        assert sent == received
        assert nx.is_directed_acyclic_graph(graph)


@pytest.mark.parametrize(
    ("stages", "interleave", "passes"), [(1, 1, 1), (1, 1, 2), (1, 1, 7), (3, 1, 2), (2, 3, 6)]
)
def test_phases_are_counted_as_in_the_table(stages, interleave, passes):
    for stage in range(stages):
        table = schedule(stages, interleave, passes, stage)
        assert phase_counts(stages, interleave, passes, stage) == Counter(action[:2] for action in table)


def test_a_few_micro_batches_fill_a_stage_as_all_do():
    def fullest(stages, interleave, passes, stage, sizes):
        most, saved, summed = 0, 0, set()
        for phase, chunk, _ in order(stages, interleave, passes, stage):
            backward = phase is BACKWARD
            kept, _, *working = sizes[chunk]
            saved -= kept * backward
            most = max(most, saved + sum(sizes[each][1] for each in summed) + working[backward])
            saved += kept * (not backward)
            summed |= {chunk} if backward else set()
        return most

    rng = random.Random(0)
    for stages, interleave, passes in itertools.product((2, 3, 4), (1, 2, 3), (1, 2, 3, 4, 6, 12, 24)):
        for stage in range(stages) if can_run(stages, interleave, passes) else ():
            count = filling_micro_batches(stages, interleave, passes, stage)
            for _ in range(5):
                sizes = [[rng.random() ** 4 for _ in range(4)] for _ in range(stages * interleave)]
                assert fullest(stages, interleave, count, stage, sizes) == pytest.approx(
                    fullest(stages, interleave, passes, stage, sizes)
                )


def test_later_stages_recompute_less_since_they_hold_fewer_passes():
    pipeline = Pipeline(4, (8, 16, 24), 32)

    def counts(blocks, tapered=True):
        return [each.blocks for each in pipeline.recomputing(Recompute(blocks), tapered=tapered).recomputes]

    assert [counts(n) for n in (0, 2, 5, 8)] == [[0] * 4, [2, 0, 0, 0], [5, 4, 2, 0], [8] * 4]
    assert counts(5, tapered=False) == [5] * 4
    pipeline = Pipeline(2, (1,), 8)  # the second stage keeps more, though it has fewer passes in flight
    assert [counts(n) for n in (0, 2, 6, 7)] == [[0, 0], [0, 2], [1, 6], [1, 7]]
