"""`ep` over the ranks of `tp`, `cp` and `ulysses`, and chunks with only the embedding or the head, on real ranks."""

import pytest

import shardplan
from shardplan.validation.full_size import dry_run
from tests import zoo
from tests.ranks import on_ranks
from tests.training.oracle import assert_step_matches, recipe_plan

FP32 = {"precision": "fp32", "recompute": "none", "imbalance": 4}
IN_PIECES = FP32 | {"micro_batch": 1}
CASES = {
    2: [
        ("mixtral", "tp=2,ep=2", FP32),
        ("deepseek_v3", "tp=2,sp=1,ep=2", IN_PIECES | {"recompute": "full"}),
        ("mixtral", "cp=2,ep=2", FP32),
        ("gpt2", "pp=2", IN_PIECES | {"schedule": "dualpipe-v", "recompute": "full"}),
    ],
    4: [
        ("mixtral", "shard=2,tp=2,ep=4", FP32),
        ("mixtral", "pp=4", IN_PIECES),
    ],
}


def run(cases):
    for name, plan in cases:
        sharded, _ = assert_step_matches(zoo.model(name), plan, zoo.inputs(name))
        if plan.recipe.get("pp") == 4 and sharded._runner.groups.stage == 0:
            assert [key for key, _ in sharded.named_parameters()] == ["model.embed_tokens.weight"]


@pytest.mark.parametrize("ranks", CASES)
def test_they_train_as_plain_pytorch_does(ranks):
    cases = [
        (name, recipe_plan(zoo.graph(name), recipe, **options)) for name, recipe, options in CASES[ranks]
    ]
    for _, plan in cases:
        if plan.pipeline:
            assert plan.pipeline.cuts == [0, 1, 2] and "empty-chunks" in plan.requires
        else:
            axes = "".join(str(axis) for axis, name in enumerate(plan.mesh.names) if name.endswith("_ep"))
            stacks = [each for key, each in plan.parameters.items() if ".experts." in key]
            assert {each.compute_layout for each in stacks} == {f"S{axes},R,R"}
    on_ranks(run, ranks, [(name, shardplan.Plan.from_dict(plan.to_dict())) for name, plan in cases])


@pytest.mark.parametrize(
    ("name", "recipe"),
    [("mixtral", "shard=2,tp=2,sp=1,ep=4"), ("deepseek_v3", "cp=2,tp=2,ep=4"), ("mixtral", "pp=4")],
)
def test_the_peak_is_the_dry_runs(name, recipe):
    plan = recipe_plan(zoo.graph(name), recipe, batch=4, seq=256, micro_batch=1, recompute="none")
    report = dry_run(plan)
    assert report["peak_bytes"] == pytest.approx(plan.memory.peak_bytes, rel=0.03)
    for stage in report.get("stages", ()):  # the token ids are 4% of the one with only this narrow embedding
        assert stage["peak_bytes"] == pytest.approx(stage["predicted_peak_bytes"], rel=0.05)
