"""A replay must add up to the figures of the plan that it was rebuilt from."""

import json
import random
from collections import Counter
from functools import cache
from itertools import pairwise

import pytest

import shardplan
from shardplan.api import graph_of
from shardplan.cluster import load_cluster
from shardplan.plans.plan import Plan
from shardplan.reports import replay as replaying
from shardplan.resharding import Layout, neighbours
from shardplan.simulator import trace
from tests.dashboard.staged import offloading
from tests.models import cluster, llama, llama_config


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "shard=2,tp=2,sp=1", "micro_batch": 1, "recompute": "selective"},
        {"recipe": "replicate=2,shard=2,zero=1", "micro_batch": 2, "recompute": "full"},
        {"recipe": "shard=4", "micro_batch": 2, "recompute": "none", "compile": True},
        {"recipe": "shard=2,tp=2", "micro_batch": 4, "recompute": "none", "launcher": "megatron"},
        {"recipe": "shard=2,cp=2", "micro_batch": 1, "inference": True},
    ],
)
def test_a_replay_adds_up_to_its_plan(options, monkeypatch):
    monkeypatch.setattr(replaying, "MAX_SAMPLES", 20)
    made = shardplan.estimate(llama(), cluster(2, 2), batch=8, seq=256, **options)
    plan = Plan.from_dict(json.loads(json.dumps(made.to_dict())))
    replay = replaying.replay(plan)
    assert replay.step_seconds == pytest.approx(plan.step_seconds, rel=1e-9)
    assert sum(phase.seconds * phase.repeats for phase in replay.phases) == pytest.approx(plan.step_seconds)
    lanes = Counter()
    for phase in replay.phases:
        for activity, _, _, nanoseconds, _ in phase.spans:
            lanes[f"{replay.activities[activity].lane}_seconds"] += phase.repeats * nanoseconds / 1e9
    assert {key: lanes[key] for key, _ in plan.time} == pytest.approx(dict(plan.time), abs=1e-6)
    assert len(replay.memory.samples) <= 20
    assert max(sum(sample.bytes) for sample in replay.memory.samples) == plan.memory.peak_bytes

    for collective, paths in zip(plan.collectives, replay.paths, strict=True):
        # Attention over a split sequence and a split loss run collectives of their own, which are no reshards.
        assert paths or any(word in collective.what for word in ("self_attn", "loss")), collective
        for path in paths:
            assert (collective.kind, tuple(collective.axes)) in [(s["kind"], s["axes"]) for s in path.steps]
            layout = Layout.parse(path.source, len(path.shape), len(plan.mesh.shape))
            following = neighbours(path.shape, plan.mesh.shape, layout)
            assert path.steps[0]["layout"] in [str(step.layout) for step in following]


@cache
def tied():
    return graph_of(llama_config(8, 256) | {"tie_word_embeddings": True})


def random_pipeline(seed):
    rng = random.Random(seed)
    stages, interleave = rng.choice([(2, 1), (2, 2), (2, 4), (4, 1), (4, 2)])
    passes = stages * rng.choice([1, 2, 5]) if interleave > 1 else rng.choice([1, 2, 3, 7, 19])
    schedule = ["1f1b", "zero-bubble", "dualpipe-v"][seed % 3]
    if schedule == "dualpipe-v":
        interleave, passes = 2, 2 * stages + rng.choice([0, 1, 5])
    inner, data = rng.choice([("tp=2,sp=1", 1), ("shard=2,zero=1", 2), ("shard=2,zero=2", 2), ("shard=2", 2)])
    return shardplan.estimate(
        tied(),
        cluster(stages, 2),
        recipe=f"pp={stages},{inner}",
        interleave=interleave,
        schedule=schedule,
        overlap="none" if seed % 4 == 3 else "auto",
        batch=passes * data,
        micro_batch=1,
        seq=rng.choice([32, 1024]),
        recompute=rng.choice(["none", "selective", "full", "1"]),
    )


def end_of(replay, run):
    return run[2] / 1e9 + replay.phases[run[0]].seconds


def plain(name):
    return name.removeprefix("first ").removeprefix("last ")


def check_the_background(plan, replay, turns):
    """A transfer lies between the turn that sends it and the one that needs it, and no link carries two at once."""
    count, chunks = len(plan.stages), len(plan.pipeline.cuts) + 1
    places = (
        [*range(count), *reversed(range(count))] if plan.schedule == "dualpipe-v" else [*range(count)] * 4
    )
    assert all(phase.stage == places[phase.chunk] for phase in replay.phases)
    crossings = sum(before != after for before, after in pairwise(places[:chunks]))
    expected = 0 if plan.options.get("overlap") == "none" else 2 * crossings * plan.passes
    assert sum(len(stage.transfers) for stage in replay.pipeline.stages) == expected
    for stage in replay.pipeline.stages:
        free = Counter()
        for index, number, start, end in stage.transfers:
            phase = replay.phases[index]
            name = plain(phase.name)
            sent = turns[name, phase.chunk + (1 if name == "backward" else -1), number]
            assert phase.sender == replay.phases[sent[0]].stage and phase.received_bytes > 0
            assert max(1e9 * end_of(replay, sent), free[phase.sender]) - 2 <= start < end
            assert end <= turns[name, phase.chunk, number][2]
            free[phase.sender] = end
        assert all(before.end <= after.start for before, after in pairwise(stage.collectives))
        for each in stage.collectives:
            assert turns[f"start of {each.name}", each.chunk, 0][2] <= each.start < each.end
            assert each.name == "reduction" or each.end <= turns["forward", each.chunk, 0][2]


@pytest.mark.parametrize("seed", range(12))
def test_a_pipelines_replay_adds_up_to_each_stage_of_its_plan(seed):
    plan = random_pipeline(seed)
    replay = replaying.replay(plan)
    assert (replay.step_seconds, replay.peak_bytes) == (
        pytest.approx(plan.step_seconds),
        plan.memory.peak_bytes,
    )
    assert max(end_of(replay, stage.runs[-1]) for stage in replay.pipeline.stages) == pytest.approx(
        plan.step_seconds, abs=1e-8
    )
    turns = {}
    for number, (stage, report) in enumerate(zip(replay.pipeline.stages, plan.pipeline.stages, strict=True)):
        assert max(sum(sample.bytes) for sample in stage.memory.samples) == report.peak_bytes
        lanes, clock = Counter(), 0
        for run in stage.runs:
            phase = replay.phases[run[0]]
            assert run[2] / 1e9 >= clock - 1e-8
            lanes["bubble_seconds"] += run[2] / 1e9 - clock
            assert phase.stage == number
            clock, turns[plain(phase.name), phase.chunk, run[1]] = end_of(replay, run), run
            for activity, _, _, nanoseconds, _ in phase.spans:
                lanes[f"{replay.activities[activity].lane}_seconds"] += nanoseconds / 1e9
        lanes["bubble_seconds"] += plan.step_seconds - clock
        waiting = sum(wait.end - wait.start for wait in stage.waits) / 1e9
        lanes.update(exposed_seconds=waiting, bubble_seconds=-waiting)
        assert {key: lanes[key] for key, _ in report.time} == pytest.approx(dict(report.time), abs=2e-6)
    chunks = range(len(plan.pipeline.cuts) + 1)
    for number in range(plan.passes):
        way = [turns["forward", c, number] for c in chunks] + [
            turns["backward", c, number] for c in chunks[::-1]
        ]
        assert all(end_of(replay, before) <= after[2] / 1e9 + 1e-8 for before, after in pairwise(way))
        for chunk in chunks[:-1] if plan.schedule != "1f1b" else ():  # the last may have only the tied head
            backward, weights = (turns[name, chunk, number] for name in ("backward", "weight gradients"))
            assert end_of(replay, backward) <= weights[2] / 1e9 + 1e-8
    check_the_background(plan, replay, turns)
    blocks = {
        phase.chunk: {replay.operators[span[1]].layer for span in phase.spans} - {None}
        for phase in replay.phases
        if plain(phase.name) == "forward"
    }
    for layers, (start, stop) in zip(blocks.values(), pairwise([0, *plan.pipeline.cuts, 8]), strict=True):
        assert layers - {f"model.layers.{start - 1}"} == {f"model.layers.{n}" for n in range(start, stop)}


def test_a_stage_that_is_all_frozen_has_no_backward_and_still_adds_up():
    frozen = ["model.embed_tokens.*", "model.layers.[0-5].*"]
    plan = shardplan.estimate(
        tied(), cluster(4), recipe="pp=4", batch=6, micro_batch=1, seq=64, freeze=frozen
    )
    replay = replaying.replay(plan)
    stages = replay.pipeline.stages
    assert {replay.phases[run[0]].name for run in stages[0].runs} <= {"first forward", "forward"}
    assert max(end_of(replay, stage.runs[-1]) for stage in stages) == pytest.approx(plan.step_seconds)
    peaks = [max(sum(sample.bytes) for sample in stage.memory.samples) for stage in stages]
    assert peaks == [stage.peak_bytes for stage in plan.pipeline.stages]


def test_a_replay_of_very_many_passes_stays_small_and_says_what_it_leaves_out():
    plan = shardplan.estimate(
        tied(), cluster(4), recipe="pp=4", interleave=2, batch=40_000, micro_batch=1, seq=32
    )
    replay = replaying.replay(plan)
    stages = replay.pipeline.stages
    assert replay.pipeline.passes < plan.passes
    assert sum(len(stage.runs) for stage in stages) < trace.MAX_RUNS + 100
    drawn = max(end_of(replay, stage.runs[-1]) for stage in stages)
    pace = replay.pipeline.skipped_seconds / (plan.passes - replay.pipeline.passes)
    assert pace == pytest.approx(drawn / replay.pipeline.passes, rel=0.01)


def test_a_replay_has_the_copies_of_all_that_is_offloaded():
    model, asked = offloading()
    plan = shardplan.estimate(model, **asked)
    replay, seconds = replaying.replay(plan), Counter()
    assert (replay.step_seconds, replay.peak_bytes) == (
        pytest.approx(plan.step_seconds),
        plan.memory.peak_bytes,
    )
    for phase in replay.phases:
        for activity, _, _, nanoseconds, _ in phase.spans:
            seconds[replay.activities[activity].what] += nanoseconds / 1e9
    copying = plan.memory.host_bytes / load_cluster(plan.cluster).device.host_bytes_per_second
    assert copying > 0 and [seconds["to the host"], seconds["from the host"]] == pytest.approx(
        [copying] * 2, rel=1e-4
    )
    counted = sum(group.count for group in replay.saved_tensors if group.fate == "offloaded")
    assert counted == len(plan.saved_tensors.offloaded)
