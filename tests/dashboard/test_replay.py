"""A replay must add up to the figures of the plan that it was rebuilt from."""

import json
from collections import Counter

import pytest

import shardplan
from shardplan.plans import replaying
from shardplan.plans.plan import Plan
from shardplan.resharding import Layout, neighbours
from tests.models import cluster, llama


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
