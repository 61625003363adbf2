import json
import subprocess
import sys

import pytest

from shardplan import Graph, Plan
from shardplan_service.cli.main import main
from tests.models import MLP, ROOT, llama, mlp_document


@pytest.fixture
def run(capsys):
    def call(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return ended.value.code, *capsys.readouterr()

    return call


def test_the_printed_plan_fits_one_screen_and_says_what_it_assumed(run, tmp_path, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    llama().save(tmp_path / "llama.json")
    status, out, _ = run(
        "plan", tmp_path / "llama.json", "--cluster", "h100:2x2", "--batch", 8, "-o", tmp_path / "plan.json"
    )
    plan = Plan.load(tmp_path / "plan.json")
    assert status == 0
    assert len(out.splitlines()) <= 40
    expected = [
        plan.summary,
        f"MFU {plan.mfu:.1%}",
        "assumed; set --seq",
        "predictions",
        "HSDP",
        "q_proj",
        "Costliest",
    ]
    assert [text for text in expected if text not in out] == []


def test_json_is_one_document_with_the_fixed_names(run):
    status, out, _ = run(
        "estimate", MLP, "--cluster", "cpu:4", "--recipe", "shard=4", "--memory-limit", "1MiB", "--json"
    )
    plan = json.loads(out)
    assert (status, plan["fits"], plan["format"], plan["requires"]) == (0, False, 1, [])
    assert plan["parameters"]["fc1.weight"] == {
        "shape": [4096, 1024],
        "layout": "S0,R",
        "compute_layout": "R,R",
        "zero": 3,
    }
    assert {
        "id",
        "digest",
        "mesh",
        "stages",
        "micro_batch",
        "passes",
        "recompute",
        "mfu",
        "solver",
        "baselines",
    } < plan.keys()


def test_capture_saves_a_graph_and_reports_each_pass(run, tmp_path):
    model = f"{ROOT}/examples/small_transformer.py:build"
    status, out, _ = run("capture", model, "--batch", 6, "--seq", 40, "-o", tmp_path / "graph.json")
    graph = Graph.load(tmp_path / "graph.json")
    assert (status, graph.symbols, graph.passes["cut fused projections"]) == (0, {"batch": 6, "seq": 40}, 18)
    assert all(name in out for name in graph.passes)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([MLP, "--cluster", "h10:8"], 2, "h100"),
        (["lama3-8b", "--cluster", "h100:8"], 2, "Did you mean 'llama3-8b'"),
        (["llama3-8b", "--cluster", "h100:8", "--mesh", "3x3"], 2, "has 9 devices"),
        (["missing.json", "--cluster", "h100:8"], 2, "missing.json"),
        ([MLP, "--cluster", "h100:8", "--pin", "nothing=R"], 2, "matches no parameter"),
        ([MLP, "--cluster", "h100:8", "--pin", "fc1.weight"], 2, "GLOB=LAYOUT"),
        ([MLP, "--cluster", "h100:8", "-o", MLP], 2, "would overwrite"),
        ([MLP, "--cluster", "h100:8", "-o", "no/such/folder.json"], 2, "does not exist"),
        ([MLP, "--cluster", "h100:8", "--batch", "many"], 2, "The batch is 'many'"),
        ([MLP, "--cluster", "cpu:2", "--memory-limit", "1MiB"], 3, "No plan fits mlp on cpu:2"),
    ],
)
def test_an_error_is_one_message_and_an_exit_status(run, arguments, status, message):
    got, out, err = run("plan", *arguments, "--json")
    assert (got, out) == (status, "")
    assert message in err


def test_names_stay_text(run, tmp_path):
    (tmp_path / "graph.json").write_text(json.dumps(mlp_document() | {"name": "[/bold] :fire: \x1b[2J"}))
    assert "[/bold] :fire: ?[2J" in run("plan", tmp_path / "graph.json", "--cluster", "cpu:2")[1]


def test_planning_a_saved_graph_and_the_api_process_never_import_torch():
    script = (
        "import sys, shardplan_service.cli.main, shardplan_service.app, shardplan\n"
        "shardplan_service.app.create_app()\n"
        f"shardplan.plan({str(MLP)!r}, 'h100:2x2')\n"
        "sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_plan_is_saved_even_if_nobody_reads_what_is_printed(tmp_path):
    command = [
        sys.executable,
        "-m",
        "shardplan_service",
        "plan",
        MLP,
        "--cluster",
        "cpu:2",
        "-o",
        tmp_path / "p.json",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        child.stdout.close()
    assert Plan.load(tmp_path / "p.json").fits
