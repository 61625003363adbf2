"""What the commands print about stages and experts, against the plan's JSON and the request."""

import csv
import json
import re

import pytest

import shardplan
from shardplan.inputs.units import format_bytes
from shardplan.plans.placement import expert_split
from shardplan_service.cli.plan_screen import stage_rows
from tests.dashboard.staged import CLUSTER, OPTIONS, mixture
from tests.models import cluster
from tests.service.test_cli import run  # noqa: F401


def estimate(on=CLUSTER, **changes):
    return shardplan.estimate(mixture(), on, **OPTIONS | changes)


@pytest.fixture
def files(tmp_path):
    mixture().save(tmp_path / "model.json")
    (tmp_path / "cluster.json").write_text(json.dumps(CLUSTER))
    return tmp_path


def test_a_printed_plan_and_a_diff_name_the_stages_and_the_experts(run, files):  # noqa: F811
    flags = [word for name, value in OPTIONS.items() for word in (f"--{name.replace('_', '-')}", value)]
    asked = [files / "model.json", "--cluster", files / "cluster.json", "-o", files / "a.json"]
    status, out, _ = run("estimate", *asked, *flags)
    plan, text = shardplan.Plan.load(files / "a.json"), " ".join(out.split())
    expected = [
        "interleaved 1F1B, 2 chunks a stage",
        f"waits for others for {plan.time.bubble_seconds / plan.step_seconds:.1%} of the step",
        "6 in each of 8 layers, 2 for a token; split over axis 1, 3 on a device",
        "all-to-all over axis 1; each expert's width is split over axis 2",
        "1.5 times an even share of tokens Fits",
        *(format_bytes(stage.peak_bytes) for stage in plan.pipeline.stages),
    ]
    assert status == 0 and [each for each in expected if each not in text] == []

    estimate(recipe="shard=8,ep=1", interleave=None, imbalance=None).save(files / "b.json")
    rows = json.loads(run("diff", files / "a.json", files / "b.json", "--json")[1])["rows"]
    sides = {row["name"]: (row["first"], row["second"]) for row in rows}
    assert sides["pipeline stages"] == ("2", "-") and sides["experts on a device"] == ("3 of 6", "6 of 6")
    assert sides["step: waiting for other stages"] == (plan.time.bubble_seconds, 0)

    status, out, _ = run("explain", files / "a.json", "model.layers.7.self_attn.o_proj", "--json")
    assert status == 0 and json.loads(out)["step_seconds"] == pytest.approx(plan.step_seconds)


def test_alike_stages_share_a_row_and_each_stage_is_in_one():
    plan = estimate(cluster(8), recipe="pp=8", interleave=1, recompute="full")
    rows, seen = stage_rows(plan), []
    assert 1 < len(rows) < 8 and expert_split(plan).axes == ()
    for numbers, blocks, _, _, flying, *_ in rows:
        runs = [list(map(int, part.split("–"))) for part in numbers.split(", ")]
        seen += (stages := [n for each in runs for n in range(each[0], each[-1] + 1)])
        assert {len(range(*plan.stages[n].chunks[0].blocks)) for n in stages} == {int(blocks.split()[0])}
        assert set(map(int, re.findall(r"\d+", flying))) == {8 - stages[0], 8 - stages[-1]}
    assert sorted(seen) == list(range(8))


def test_a_csv_batch_takes_the_options_and_gives_the_stages(run, files):  # noqa: F811
    row = {"model": "model.json", "cluster": "cluster.json", "estimate": "yes", **OPTIONS}
    rows = [row | {"stages": ""}, row | {"recipe": "shard=4,ep=2,zero=3", "stages": "2", "interleave": "1"}]
    with (files / "rows.csv").open("w") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    status, out, _ = run("batch", files / "rows.csv")
    results = list(csv.DictReader(out.splitlines()))
    assert status == 0 and float(results[0]["step_seconds"]) == estimate().step_seconds
    assert [(row["plan_stages"], row["plan_interleave"], row["imbalance"]) for row in results] == [
        ("2", "2", "1.5"),
        ("2", "1", "1.5"),
    ]
