"""Pipeline schedules, against textbook formulas, the longest path through their actions, and torch's own."""

import itertools
import random
from collections import Counter
from unittest.mock import MagicMock

import networkx as nx
import numpy as np
import pytest
from torch.distributed.pipelining import (
    Schedule1F1B,
    ScheduleDualPipeV,
    ScheduleInterleaved1F1B,
    ScheduleInterleavedZeroBubble,
)

from shardplan.search.objective.loads import path_weights
from shardplan.sharding.pipeline import Pipeline, Schedule
from shardplan.sharding.recompute import Recompute
from shardplan.simulator import timeline
from shardplan.simulator.timeline import Durations, run_actions, run_pipeline
from shardplan.step.schedules import (
    Action,
    Phase,
    Timetable,
    early_receives,
    filling_micro_batches,
    phase_counts,
    schedule,
)

FORWARD, BACKWARD, WEIGHT = KINDS = Phase.FORWARD, Phase.BACKWARD, Phase.WEIGHT
PLAIN = {Phase.FIRST_FORWARD: FORWARD, Phase.LAST_BACKWARD: BACKWARD}
ONE_F_ONE_B, ZERO_BUBBLE, DUAL_PIPE_V = Schedule


def plain(action):
    return action._replace(phase=PLAIN.get(action.phase, action.phase))


def order(table, passes, stage):
    return [action for action in map(plain, schedule(table, passes, stage)) if action.phase in KINDS]


def tables(stages=(2, 3, 5), overlaps=False):
    shapes = [*itertools.product((1, 2, 3), (ONE_F_ONE_B, ZERO_BUBBLE)), (2, DUAL_PIPE_V)]
    return [Timetable(count, *shape, overlaps) for count in stages for shape in shapes]


ON_CPUS = [table._replace(synchronizes=False) for table in tables(overlaps=True)]


def durations(seconds, transfer=0.0):
    """`seconds` has each chunk's forward, backward and weight gradients."""
    nothing = {phase: [0.0] * len(seconds) for phase in Phase}
    busy = dict(zip(KINDS, zip(*seconds, strict=True), strict=True))
    busy |= {phase: busy[kind] for phase, kind in PLAIN.items()}
    inner = [transfer] * (len(seconds) - 1)
    return Durations(nothing | busy, nothing | {FORWARD: [0, *inner], BACKWARD: [*inner, 0]}, nothing, 0)


def random_step(seed):
    rng = random.Random(seed)
    table = rng.choice(tables(range(2, 6), overlaps=bool(seed % 2)))
    counts = [n for n in range(1, 21) if table.schedule.can_run(table.stages, table.interleave, n)]
    splits = table.schedule.splits_backward
    seconds = [
        (rng.uniform(0.5, 2), rng.uniform(1, 4), rng.uniform(0.5, 2) * splits)
        for _ in range(table.chunk_count)
    ]
    return table, rng.choice(counts), seconds


@pytest.mark.parametrize(
    ("stages", "interleave", "passes"), [(4, 1, 8), (4, 1, 2), (3, 2, 6), (4, 4, 4), (8, 2, 4096)]
)
def test_even_stages_have_the_textbook_bubble(stages, interleave, passes):
    seconds = [(1 / interleave, 2 / interleave, 0)] * (stages * interleave)
    step = run_pipeline(Timetable(stages, interleave), passes, durations(seconds)).seconds
    assert step == pytest.approx(3 * (passes + (stages - 1) / interleave))


@pytest.mark.parametrize(("stages", "passes"), [(2, 4), (4, 8), (4, 13), (8, 4096)])
def test_split_schedules_have_their_papers_bubbles(stages, passes):
    """ZB-H1 keeps a third of 1F1B's bubble. DualPipeV keeps (stages - 1)(F&B + B - 3W) of a chunk, or less."""
    zero = run_pipeline(Timetable(stages, 1, ZERO_BUBBLE), passes, durations([(1, 1, 1)] * stages))
    assert zero.seconds == pytest.approx(3 * passes + stages - 1)
    dual = run_pipeline(Timetable(stages, 2, DUAL_PIPE_V), passes, durations([(1, 1, 1)] * 2 * stages))
    assert stages - 1 <= dual.seconds - 6 * passes <= 2 * (stages - 1)


@pytest.mark.parametrize("seed", range(60))
def test_a_step_is_the_longest_path_through_its_actions(seed):
    table, passes, seconds = random_step(seed)
    chunks, graph = range(len(seconds)), nx.DiGraph()
    chains = [order(table, passes, stage) for stage in range(table.stages)]
    for number in range(passes):
        there, back = ([Action(phase, chunk, number) for chunk in chunks] for phase in (FORWARD, BACKWARD))
        chains.append(there + back[::-1])
        chains += [[each, each._replace(phase=WEIGHT)] for each in back if table.schedule.splits_backward]
    for chain in chains:
        for first, second in itertools.pairwise(["start", *chain]):
            graph.add_edge(first, second, weight=seconds[second.chunk][KINDS.index(second.phase)])
    assert len(graph) == 1 + (2 + table.schedule.splits_backward) * passes * len(seconds)
    step = run_actions(table, passes, durations(seconds)).seconds
    assert step == pytest.approx(nx.dag_longest_path_length(graph))
    pipeline = Pipeline(table.stages, tuple(chunks[1:]), len(chunks), schedule=table.schedule)
    whole, forwards = path_weights(pipeline, passes)
    assert (whole @ np.sum(seconds, axis=1) + forwards @ np.array(seconds)[:, 0]).max() <= step * (1 + 1e-12)


def test_a_transfer_that_begins_early_hides_behind_the_action_before():
    """Only the first micro-batch's way there, and the last one's back, are left."""
    steps = [
        run_actions(
            Timetable(2, 2, ZERO_BUBBLE, overlaps, False), 40, durations([(1, 1, 1)] * 4, transfer)
        ).seconds
        for overlaps, transfer in [(False, 0), (False, 0.2), (True, 0.2)]
    ]
    assert steps[1] - steps[0] > 40 * 0.2
    assert 0 < steps[2] - steps[0] < (steps[1] - steps[0]) / 3


@pytest.mark.parametrize("seed", range(40))
def test_the_micro_batches_in_flight_are_those_of_the_table(seed):
    table, passes, _ = random_step(seed)
    for stage in range(table.stages):
        actions = [action for action in order(table, passes, stage) if action.phase is not WEIGHT]
        ahead = Counter(action.chunk for action in itertools.takewhile(lambda t: t.phase is FORWARD, actions))
        held = table.schedule.held_at_first_backward(table.stages, table.interleave, passes, stage)
        assert held == [ahead[chunk] for chunk in table.chunks_of(stage)]
        most = max(itertools.accumulate(1 - 2 * (action.phase is BACKWARD) for action in actions))
        assert sum(held) <= most <= table.schedule.most_in_flight(table.stages, table.interleave, stage)
        assert sum(held) == most or table.schedule is DUAL_PIPE_V


@pytest.mark.parametrize("seed", range(20))
def test_a_long_step_is_carried_on_at_the_steady_pace(seed, monkeypatch):
    table, _, seconds = random_step(seed)
    exact = run_actions(table, 60 * table.stages, durations(seconds)).seconds
    monkeypatch.setattr(timeline, "MAX_ACTIONS", 0)
    assert run_pipeline(table, 60 * table.stages, durations(seconds)).seconds == pytest.approx(
        exact, rel=0.005
    )


def torch_order(table, passes, stage):
    chunks = [
        MagicMock(stage_index=chunk, num_stages=table.chunk_count, group_size=table.stages, group_rank=stage)
        for chunk in table.chunks_of(stage)
    ]
    if table.interleave > 1 or table.schedule.splits_backward:
        kinds = dict(
            zip(
                Schedule,
                [ScheduleInterleaved1F1B, ScheduleInterleavedZeroBubble, ScheduleDualPipeV],
                strict=True,
            )
        )
        phases = {"F": [FORWARD], "I": [BACKWARD], "W": [WEIGHT]}
        phases["B"] = [BACKWARD, WEIGHT] if table.schedule.splits_backward else [BACKWARD]
        actions = filter(None, kinds[table.schedule](chunks, passes).pipeline_order[stage])
        return [
            (phase, each.stage_index, each.microbatch_index)
            for action in actions
            for each in action.sub_actions or [action]
            for phase in phases[each.computation_type.value]
        ]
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


@pytest.mark.parametrize("table", tables((2, 3, 4)), ids=str)
def test_the_tables_are_those_of_torchs_schedules(table):
    for passes, stage in itertools.product((2 * table.stages, 3 * table.stages), range(table.stages)):
        assert order(table, passes, stage) == torch_order(table, passes, stage)


@pytest.mark.parametrize("table", [*tables(), *tables(overlaps=True), *ON_CPUS], ids=str)
def test_stages_never_wait_for_each_other_whatever_the_count(table):
    """A send ends only when its receive is posted, and a link keeps its order, as on NCCL.

    On a GPU, an action beside which a receive is posted early may synchronize its device, and so wait for that receive.
    """
    for passes in range(1, 3 * table.stages + 2):
        graph, sent, received = nx.DiGraph(), {}, {}
        early = {plain(key): plain(later) for key, later in early_receives(table, passes).items()}
        for stage in range(table.stages):
            events, unawaited = [], {}
            for action in order(table, passes, stage):
                phase, chunk, number = action
                posted = [
                    each for each in (action, early.get(action)) if each and ("posted", each) not in events
                ]
                events += [*(("posted", each) for each in posted), run := ("run", action)]
                for each in posted:
                    source = each.chunk + (1 if each.phase is BACKWARD else -1)
                    if each.phase is not WEIGHT and 0 <= source < table.chunk_count:
                        waiting = run if table.synchronizes else ("run", each)
                        graph.add_edge(("run", each._replace(chunk=source)), waiting)
                        received.setdefault((table.stage_of(source), stage, each.phase), []).append(each)
                target = action._replace(chunk=chunk + (1 if phase is FORWARD else -1))
                if phase is BACKWARD:
                    awaited = [*unawaited.get(chunk, []), ("posted", Action(FORWARD, chunk + 1, number))]
                    graph.add_edges_from((earlier, run) for earlier in awaited)
                    is_sent = chunk and table.stage_of(target.chunk) != stage
                    unawaited[chunk] = [("posted", target)] * is_sent
                if phase is not WEIGHT and 0 <= target.chunk < table.chunk_count:
                    sent.setdefault((stage, table.stage_of(target.chunk), phase), []).append(target)
            nx.add_path(graph, events)
        assert sent == received
        assert nx.is_directed_acyclic_graph(graph)


@pytest.mark.parametrize("table", [Timetable(), *tables([3]), *tables([2], overlaps=True)], ids=str)
def test_phases_are_counted_as_in_the_table(table):
    for passes, stage in itertools.product((1, 2, 7), range(table.stages)):
        actions = schedule(table, passes, stage)
        assert phase_counts(table, passes, stage) == Counter(action[:2] for action in actions)


def test_a_few_micro_batches_fill_a_stage_as_all_do():
    def fullest(table, passes, stage, sizes):
        most, saved, summed = 0, 0, set()
        for phase, chunk, _ in order(table, passes, stage):
            kept, _, late, *working = sizes[chunk]
            late *= table.schedule.splits_backward
            most = max(most, saved + sum(sizes[each][1] for each in summed) + working[KINDS.index(phase)])
            saved += {FORWARD: kept, BACKWARD: late - kept, WEIGHT: -late}[phase]
            summed |= {chunk} if phase is BACKWARD else set()
        return most

    rng = random.Random(0)
    for table, passes in itertools.product(tables((2, 3, 4)), (1, 2, 3, 4, 6, 12, 24)):
        for stage in range(table.stages) if table.schedule.can_run(*table[:2], passes) else ():
            count = filling_micro_batches(table, passes, stage)
            for _ in range(5):
                sizes = [[rng.random() ** 4 for _ in range(6)] for _ in range(table.chunk_count)]
                assert fullest(table, count, stage, sizes) == pytest.approx(
                    fullest(table, passes, stage, sizes)
                )


def test_later_stages_recompute_less_since_they_hold_fewer_passes():
    pipeline = Pipeline(4, (8, 16, 24), 32)

    def counts(blocks, tapered=True):
        return [each.blocks for each in pipeline.recomputing(Recompute(blocks), tapered=tapered).recomputes]

    assert [counts(n) for n in (0, 2, 5, 8)] == [[0] * 4, [2, 0, 0, 0], [5, 4, 2, 0], [8] * 4]
    assert counts(5, tapered=False) == [5] * 4
    pipeline = Pipeline(2, (1,), 8)  # the second stage keeps more, though it has fewer passes in flight
    assert [counts(n) for n in (0, 2, 6, 7)] == [[0, 0], [0, 2], [1, 6], [1, 7]]
