"""What the release saved opens whole, and every command still takes it."""

import gzip
import json
from pathlib import Path

import pytest

import shardplan
from shardplan_service.cli.main import main
from tests.models import ROOT

PLANS = ["own", "experts", "pipeline", "lora", "megatron"]


@pytest.fixture
def sample(tmp_path):
    def unpacked(name):
        packed = Path(__file__).with_name(f"{name}.json.gz").read_bytes()
        (file := tmp_path / f"{name}.json").write_bytes(gzip.decompress(packed))
        return file

    return unpacked


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([*map(str, arguments)])
        out, errors = capsys.readouterr()
        assert stop.value.code == 0, errors
        return out

    return run


@pytest.mark.parametrize("name", ["own", "experts"])
def test_a_graph_opens_whole_and_is_planned(sample, name):
    graph = shardplan.Graph.load(file := sample(f"graph-{name}"))
    assert graph.to_dict() == json.loads(file.read_text())
    earlier = json.loads(sample(f"plan-{name}").read_text())
    assert shardplan.plan(graph, "cpu:2").parameters.keys() == earlier["parameters"].keys()


@pytest.mark.parametrize("name", PLANS)
def test_a_plan_opens_whole_and_is_shown_and_explained(sample, run, name, tmp_path):
    plan = shardplan.Plan.load(file := sample(f"plan-{name}"))
    assert plan.to_dict() == json.loads(file.read_text())
    run("report", file, "-o", page := tmp_path / "plan.html")
    assert plan.id in page.read_text()
    weight = next(name for name, each in plan.parameters.items() if ".0." in name and len(each.shape) == 2)
    assert json.loads(run("explain", file, weight, "--json"))["decisions"]


@pytest.mark.parametrize("name", PLANS[:-1])
def test_a_plan_still_trains_as_plain_pytorch_does(sample, run, name):
    own = ["--model", f"{ROOT}/examples/small_transformer.py:build"] * (name == "own")
    report = json.loads(run("validate", sample(f"plan-{name}"), "--json", "--steps", "1", *own))
    assert (report["ok"], report["ranks"]) == (True, 2)
    assert report["max_error"] < 1e-4


def test_a_plan_is_still_exported(sample, run):
    flags = run("export", sample("plan-megatron"), "--to", "megatron").split()
    assert flags[flags.index("--tensor-model-parallel-size") + 1] == "2"
    assert "--use-distributed-optimizer" in flags
