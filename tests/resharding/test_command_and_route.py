import json
from dataclasses import replace

import pytest
import typer
from fastapi.testclient import TestClient
from typer.testing import CliRunner

from shardplan import resharding
from shardplan_service.app import create_app
from shardplan_service.cli.reshard_command import reshard


def run(line):
    app = typer.Typer()
    app.command()(reshard)
    return CliRunner().invoke(app, line.split())


def test_the_command_and_the_route_give_the_same_path(tmp_path):
    printed = json.loads(run("R,S01,R S01,R,R --shape 512x512x512 --mesh 4x4 --json").stdout)
    assert [(s["kind"], s["axes"], s["layout"]) for s in printed["steps"]] == [
        ("all_to_all", [0, 1], "S01,R,R")
    ]
    assert (printed["received_bytes"], printed["peak_bytes"]) == (30 * 2**20, 32 * 2**20)
    client = TestClient(create_app())
    request = {"shape": [512] * 3, "mesh": [4, 4], "source": "R,S01,R", "target": "S01,R,R"}
    assert client.post("/v1/reshard", json=request).json() == printed
    assert client.post("/v1/reshard", json=request | {"colour": 1}).status_code == 422
    (tmp_path / "c.yaml").write_text("device: h100\nlevels: [{size: 16, bandwidth: 1 GB/s}]")
    refused = client.post("/v1/reshard", json=request | {"cluster": str(tmp_path / "c.yaml")})
    assert "not read here" in refused.json()["detail"]
    client.put("/v1/names/clusters/ours", json={"cluster": "h100:2x8"})
    saved, named = (
        client.post("/v1/reshard", json=request | {"cluster": name}) for name in ("saved:ours", "h100:2x8")
    )
    assert saved.json() == named.json() != printed


def test_small_cases_are_drawn_and_neighbours_listed():
    assert "┌" in run("S0,R R,S1 --shape 4x4 --mesh 2x2").stdout
    listed = json.loads(run("S0 --neighbours --shape 4 --mesh 2 --json").stdout)["neighbours"]
    assert [(step["kind"], step["layout"]) for step in listed] == [
        ("make_partial", "R+sum0"),
        ("all_gather", "R"),
    ]


@pytest.mark.parametrize(
    "line",
    [
        "S0,R+sum1 R,S10 --shape 5x7 --dtype bf16",
        "R+max0+prod1 R+min1 --shape scalar --dtype int16",
        "S01,R S1,R+sum0 --shape 1x3",
    ],
)
def test_check_runs_the_path(line):
    result = run(f"{line} --mesh 2x2 --check --json")
    assert result.exit_code == 0 and json.loads(result.stdout)["check"]["ok"], result.output


def test_check_fails_on_a_wrong_path(monkeypatch):
    right = resharding.reshard((8,), (2, 2), "R", "S01")
    wrong = replace(right, target=resharding.Layout(((1, 0),)))
    monkeypatch.setattr(resharding, "reshard", lambda *_, **__: wrong)
    result = run("R S10 --shape 8 --mesh 2x2 --check")
    assert result.exit_code == 1 and "FAILED" in result.stdout


def test_a_check_too_large_for_the_machine_is_refused():
    assert "limit is 64" in str(run("S0 R --shape 8 --mesh 128 --check").exception)
    assert "smaller shape" in str(run("S0 R --shape 10000000000000 --mesh 2 --check").exception)
