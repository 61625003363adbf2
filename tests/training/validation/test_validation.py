import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import shardplan
from examples.small_transformer import Transformer
from shardplan import InputError, Plan, processes
from shardplan.api import graph_of
from shardplan.frontend.ops import rules
from shardplan.runtime.local_ranks import collect_results
from shardplan.validation import launching
from tests.models import ROOT, llama, llama_config, mlp
from tests.training import forked
from tests.training.oracle import recipe_plan
from tests.workers.stack import until

COMMAND = [sys.executable, "-m", "shardplan_service", "validate"]


def build():
    tokens = torch.zeros(4, 8, dtype=torch.int64)
    return Transformer(vocab=32, width=16, heads=4, layers=2), (tokens, tokens)


@pytest.fixture(scope="module")
def graph():
    return shardplan.capture(*build())


def test_the_command_runs_real_ranks_against_the_users_module_and_counts_every_byte(graph, tmp_path):
    recipe_plan(graph, "shard=2,tp=2,sp=1", batch=8, micro_batch=2, recompute="full").save(
        tmp_path / "plan.json"
    )
    done = subprocess.run(
        [*COMMAND, tmp_path / "plan.json", "--json", "--model", f"{__file__}:build"],
        cwd=ROOT,
        stdout=subprocess.PIPE,
    )
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["backend"], report["ranks"], report["scaled"]) == (
        0,
        True,
        "gloo",
        4,
        False,
    )
    assert 0 < report["max_error"] < 1e-4 < report["errors"]["in_bf16-mixed"]
    assert "your module" in report["ran"]
    assert len(report["collectives"]) >= 4
    assert all(
        (row["calls"], row["bytes"]) == (row["predicted_calls"], row["predicted_bytes"])
        for row in report["collectives"]
    )


def test_a_large_plan_is_scaled_with_its_strategies_and_compared_with_transformers():
    plan = recipe_plan(
        graph_of(llama_config(3) | {"attention_dropout": 0.1}), "shard=4,tp=16,sp=1", batch=64, seq=1024
    )
    report = forked.validate(plan)
    assert (report["ok"], report["ranks"], report["scaled"]) == (True, 4, True), report
    assert all(text in report["ran"] for text in ("mesh 4x16 to 2x2", "parameters to", "LlamaForCausalLM"))
    assert report["notes"] == ["Dropout and other noise were turned off on both sides."]


class Scan(torch.nn.Linear):
    def forward(self, x):
        kept = (
            x.new_empty(x.shape[0], 1).bernoulli_(0.5) + torch.randint(1, 3, ()) + torch.bernoulli(x[:, :1])
        )
        return (super().forward(x).cumsum(-1) * kept).square().mean()


@pytest.mark.parametrize(("whole", "ok"), [("d", True), ("", False)])
def test_a_users_rule_travels_with_the_plan_and_a_wrong_one_fails_at_its_operator(monkeypatch, whole, ok):
    monkeypatch.setattr(rules, "_REGISTERED", {})
    shardplan.register_rule(torch.ops.aten.cumsum, "... d -> ... d", whole=whole)
    plan = recipe_plan(shardplan.capture(Scan(8, 8), (torch.ones(4, 8),)), "tp=2", precision="fp32")
    report = forked.validate(plan)
    assert (report["ok"], report["first_difference"]) == (ok, None if ok else "cumsum_1")


@pytest.mark.parametrize(
    ("fault", "recipe", "place"),
    [("dropped reduction", "tp=2", "in 'blocks.0"), ("swapped shard", "tp=2,sp=1", "in 'blocks.0.norm1'")],
)
def test_a_broken_collective_fails_at_the_first_operator_that_it_reaches(graph, fault, recipe, place):
    report = forked.validate(recipe_plan(graph, recipe, precision="fp32"), fault)
    assert not report["ok"]
    failure = report["failures"][0]
    assert failure.startswith("The first operator that differs")
    assert place in failure or "in 'embed'" in failure


@pytest.mark.parametrize(
    ("fault", "ranks", "start"),
    [
        ("raises", 2, "Rank 1 failed. ValueError: the fault of rank 1"),
        ("exits", 2, "Rank 1 died"),
        ("sleeps", 4, "The ranks did not finish in 3 s.\nRank 1:"),
    ],
    ids=["raises", "exits", "sleeps"],
)
def test_a_failing_rank_ends_the_run_comes_first_and_leaves_no_process(
    graph, monkeypatch, tmp_path, fault, ranks, start
):
    def patient(children, *rest):
        """Starting the ranks does not count against the timeout."""
        until(lambda: (tmp_path / "asleep").exists() or processes.ready(children.values(), 0), 300)
        return collect_results(children, *rest)

    monkeypatch.setenv("SHARDPLAN_TEST_FAULT", fault)
    monkeypatch.setenv("SHARDPLAN_TEST_PIDS", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    plan = recipe_plan(graph, f"tp={ranks},sp=1", precision="fp32")
    monkeypatch.setattr(launching, "collect_results", patient)
    report = shardplan.validate(plan, imports=["tests.training.faults"], timeout=3)
    pids = [file.name for file in tmp_path.glob("[0-9]*")]
    assert len(pids) == ranks
    assert not any(Path("/proc", pid).exists() for pid in pids)
    assert not report["ok"]
    assert report["failures"][0].startswith(start)


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("shard=64", {"micro_batch": 1, "recompute": "full"}),
        ("replicate=64", {"micro_batch": 1}),
        ("shard=16,cp=4", {}),
        ("shard=16,tp=4,sp=1", {}),
        ("shard=16,tp=4,zero=1", {"micro_batch": 4, "recompute": "full"}),
    ],
)
def test_the_simulators_peak_is_within_three_percent_of_the_dry_runs(recipe, options):
    plan = recipe_plan(llama(), recipe, batch=128, seq=2048, **{"recompute": "none"} | options)
    assert plan.memory.peak_bytes == pytest.approx(
        shardplan.validate(plan, dry_run=True)["peak_bytes"], rel=0.03
    )


def test_the_peak_is_right_where_activations_are_gathered_again():
    options = {"batch": 4, "micro_batch": 4, "seq": 2048, "recompute": "none"}
    roomy = recipe_plan(llama(9), "tp=8,sp=1", **options)
    tight = recipe_plan(llama(9), "tp=8,sp=1", memory_limit=int(0.85 * roomy.memory.peak_bytes), **options)
    assert any(strategy.regather for strategy in tight.stages[0].strategies)
    assert tight.memory.peak_bytes == pytest.approx(
        shardplan.validate(tight, dry_run=True)["peak_bytes"], rel=0.03
    )


def test_a_dry_run_of_a_launchers_plan_is_held_to_the_prediction_for_what_ran():
    plan = shardplan.estimate(mlp(), "h100:2", recipe="replicate=2", micro_batch=512, launcher="megatron")
    report = shardplan.validate(plan, dry_run=True)
    assert report["predicted_peak_bytes"] == pytest.approx(report["peak_bytes"], rel=0.03)
    assert plan.memory.peak_bytes != pytest.approx(report["peak_bytes"], rel=0.03)
    assert report["ok"] and "The plan is for megatron" in report["notes"][-1]


def test_a_dry_run_fails_a_plan_that_does_not_fit_or_was_underestimated(graph):
    plan = recipe_plan(llama(), "shard=8", batch=8, seq=512)
    for change in ({"limit_bytes": 1 << 20}, {"peak_bytes": 1 << 20}):
        assert not shardplan.validate(
            plan.model_copy(update={"memory": plan.memory.model_copy(update=change)}), dry_run=True
        )["ok"]


def test_under_torchrun_the_real_steps_are_measured_beside_the_prediction(graph, tmp_path):
    plan = recipe_plan(graph, "shard=2", batch=64, seq=64, precision="fp32")
    plan.save(tmp_path / "plan.json")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += [
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        *COMMAND[1:],
        tmp_path / "plan.json",
        "--steps=3",
        "--json",
    ]
    report = json.loads(subprocess.run(torchrun, stdout=subprocess.PIPE, check=True).stdout)
    assert (report["ranks"], report["scaled"], report["predicted_step_seconds"]) == (
        2,
        False,
        plan.step_seconds,
    )
    assert report["step_seconds"] > 0
    assert report["peak_bytes"] == pytest.approx(plan.memory.peak_bytes, rel=0.1)


def test_a_plan_whose_layouts_were_edited_is_refused(graph):
    document = recipe_plan(graph, "tp=2").to_dict()
    next(s for s in document["stages"][0]["strategies"] if "+sum" in s["output"] and len(s["inputs"]) == 3)[
        "output"
    ] = "R,R,R"
    with pytest.raises(InputError, match="do not follow from its operator's rule"):
        shardplan.validate(Plan.from_dict(document))
