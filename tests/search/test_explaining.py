import json
from functools import cache

import pytest

import shardplan
from shardplan.reports.diff import compare
from shardplan.reports.explain import explain
from shardplan_service.cli.main import main
from tests.models import cluster, llama, mlp


@cache
def llama_plan(**options):
    return shardplan.plan(llama(), cluster(2), batch=1, seq=2048, mesh="2", **options)


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    return ended.value.code, *capsys.readouterr()


def test_what_another_layout_would_cost_is_what_a_plan_pinned_to_it_costs():
    asked = {"cluster": cluster(2), "mesh": "2", "batch": 1, "seq": 2048, "recompute": "none"}
    plan = llama_plan()
    found = explain(plan, "down_proj.weight")
    weight = found.decisions[0]
    assert (found.step_seconds, weight.copies) == (plan.step_seconds, 3)
    assert weight.choice.startswith(
        f"stored as {plan.parameters['model.layers.0.mlp.down_proj.weight'].layout}"
    )
    whole = next(other for other in weight.others if other.choice == "stored as R,R")
    pinned = shardplan.plan(llama(), pins={"*.down_proj.weight": "R,R"}, **asked)
    assert whole.step_seconds == pytest.approx(pinned.step_seconds, rel=0.01)
    assert sum(whole.extra_seconds.values()) == pytest.approx(whole.step_seconds - plan.step_seconds)


def test_the_reason_is_memory_where_the_faster_choice_does_not_fit():
    asked = {"batch": 16384, "micro_batch": 256, "recipe": "shard=4"}
    hardware = cluster(4, bandwidths=("50 GB/s",))
    lean, quick = (
        shardplan.estimate(mlp(), hardware, **asked | {"recipe": f"shard=4,zero={z}"}) for z in (3, 1)
    )
    assert quick.step_seconds < lean.step_seconds and quick.memory.peak_bytes > lean.memory.peak_bytes
    tight = shardplan.plan(mlp(), hardware, memory_limit=lean.memory.peak_bytes, **asked)
    decisions = explain(tight, "*").decisions
    assert any("faster and lacks" in decision.reason for decision in decisions)
    assert all(o.step_seconds >= tight.step_seconds * 0.99 for d in decisions for o in d.others if o.fits)


def test_a_pin_a_recipe_and_a_launchers_kernels_are_part_of_the_answer():
    pinned = shardplan.plan(mlp(), cluster(2), pins={"fc1.weight": "R,S0"})
    assert explain(pinned, "fc1.weight").decisions[0].reason.startswith("The pin 'fc1.weight' fixes it")
    fixed = shardplan.estimate(
        llama(), "h100:2", batch=1, seq=512, recipe="tp=2", launcher="megatron", compile=True
    )
    found = explain(fixed, "model.layers.1.mlp.up_proj")
    assert found.step_seconds == fixed.step_seconds
    assert all(decision.reason.startswith("The recipe fixes it") for decision in found.decisions)


def test_two_plans_differ_in_just_the_weights_that_do():
    asked = {"cluster": cluster(2), "batch": 2, "seq": 64, "recipe": "shard=2"}
    first, second = (
        shardplan.estimate(llama(), pins=pins, **asked) for pins in ({}, {"*.up_proj.weight": "R,S0"})
    )
    found = compare(first, second)
    assert [(change.names, change.count) for change in found.weights] == [
        ("model.layers.*.mlp.up_proj.weight", 3)
    ]
    assert (found.same_decisions, found.same_work, compare(first, first).same_decisions) == (
        False,
        True,
        True,
    )
    step = next(row for row in found.rows if row.name == "step")
    assert (step.first, step.second) == (first.step_seconds, second.step_seconds)


def test_the_commands_print_text_or_json_and_name_a_module_that_is_not_there(capsys, tmp_path):
    llama_plan().save(first := tmp_path / "a.json")
    shardplan.plan(mlp(), cluster(1)).save(second := tmp_path / "[b].json")
    status, out, _ = command(capsys, "explain", first, "o_proj")
    assert (status, "The next best" in out, "(× 3)" in out) == (0, True, True)
    assert (
        json.loads(command(capsys, "explain", second, "fc2", "--json")[1])["decisions"][0]["others"]
        is not None
    )
    status, _, errors = command(capsys, "explain", first, "model.layers.0.mpl")
    assert (status, "mlp" in errors) == (2, True)
    status, out, _ = command(capsys, "diff", first, second)
    assert (status, "different work" in out) == (0, True)
    assert json.loads(command(capsys, "diff", first, first, "--json")[1])["weights"] == []


def test_a_faster_layout_that_leaves_devices_idle_is_called_so():
    plan = shardplan.plan(mlp(batch=64), cluster(2, bandwidths=("10 MB/s",)))
    assert any("leaves devices idle" in decision.reason for decision in explain(plan, "*").decisions)


def test_plans_that_train_different_weights_do_different_work():
    first, second = (
        shardplan.estimate(mlp(), cluster(1), recipe="shard=1", freeze=f) for f in ([], ["fc1.*"])
    )
    found = compare(first, second)
    assert not found.same_work
    assert [(row.first, row.second) for row in found.rows if row.name == "freeze"] == [("-", "fc1.*")]
