"""Pipeline schedules, against textbook formulas and the longest path through their turns."""

import itertools
import random
from collections import Counter

import networkx as nx
import numpy as np
import pytest

from shardplan.search.bounds.chunk_loads import path_weights
from shardplan.sharding.pipeline import Pipeline
from shardplan.sharding.recompute import Recompute
from shardplan.step import schedules
from shardplan.step.schedules import Turn, ends, held_at_first_backward, order, run_turns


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
    step = max(ends(passes, seconds, [0] * stages))
    assert step == pytest.approx(3 * (passes + (stages - 1) / interleave))


@pytest.mark.parametrize("seed", range(40))
def test_a_step_is_the_longest_path_through_its_turns(seed):
    stages, interleave, passes, seconds = random_step(seed)
    chunks, graph = range(len(seconds)), nx.DiGraph()
    chains = [order(stages, interleave, passes, stage) for stage in range(stages)]
    for number in range(passes):
        chains.append(
            [*(Turn(False, c, number) for c in chunks), *(Turn(True, c, number) for c in chunks[::-1])]
        )
    for chain in chains:
        for first, second in itertools.pairwise(["start", *chain]):
            graph.add_edge(first, second, weight=seconds[second.chunk][second.backward])
    assert len(graph) == 1 + 2 * passes * len(seconds)
    step = max(run_turns(passes, seconds, [0] * stages))
    assert step == pytest.approx(nx.dag_longest_path_length(graph))
    assert (path_weights(stages, interleave, passes) @ np.sum(seconds, axis=1)).max() <= step * (1 + 1e-12)


@pytest.mark.parametrize("seed", range(20))
def test_a_stage_is_fullest_at_its_first_backward(seed):
    stages, interleave, passes, _ = random_step(seed)
    for stage in range(stages):
        turns = order(stages, interleave, passes, stage)
        ahead = Counter(turn.chunk // stages for turn in itertools.takewhile(lambda t: not t.backward, turns))
        held = held_at_first_backward(stages, interleave, passes, stage)
        assert held == [ahead[chunk] for chunk in range(interleave)]
        assert sum(held) == max(itertools.accumulate(1 - 2 * turn.backward for turn in turns))


@pytest.mark.parametrize("seed", range(20))
def test_a_long_step_is_carried_on_at_the_steady_pace(seed, monkeypatch):
    stages, _, _, seconds = random_step(seed)
    exact = max(run_turns(60 * stages, seconds, [0] * stages))
    monkeypatch.setattr(schedules, "MAX_TURNS", 0)
    assert max(ends(60 * stages, seconds, [0] * stages)) == pytest.approx(exact, rel=0.005)


def test_later_stages_recompute_less_since_they_hold_fewer_passes():
    pipeline = Pipeline(4, (8, 16, 24), 32)

    def counts(blocks, tapered=True):
        return [each.blocks for each in pipeline.recomputing(Recompute(blocks), tapered=tapered).recomputes]

    assert [counts(n) for n in (0, 2, 5, 8)] == [[0] * 4, [2, 0, 0, 0], [5, 4, 2, 0], [8] * 4]
    assert counts(5, tapered=False) == [5] * 4
    pipeline = Pipeline(2, (1,), 8)  # the second stage keeps more, though it has fewer passes in flight
    assert [counts(n) for n in (0, 2, 6, 7)] == [[0, 0], [0, 2], [1, 6], [1, 7]]
