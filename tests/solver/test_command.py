import copy
import gzip
import json
import time

import pytest

from shardplan import solver
from shardplan.solver import iopddl
from shardplan_service.cli.main import main

NO = 10**18
PROBLEM = {
    "name": "three",
    "nodes": {
        "intervals": [[0, 4], [2, 6], [4, 9]],
        "costs": [[1, 30], [2, 20, NO], [3, 11]],
        "usages": [[8, 2], [8, 2, 0], [8, 2]],
    },
    "edges": {
        "nodes": [[0, 1], [2, 1], [0, 1]],
        "costs": [[0, 5, 0, 0, 0, 0], [0, 7, 0, 0, 0, 0], [0, 1, 0, 0, 0, 0]],
    },
    "usage_limit": 10,
}
# Nodes 0 and 2 are never live together, so only node 1 must be lean: 1 + 20 + 3 + 5 + 7 + 1.
BEST = {"solution": [0, 1, 0], "cost": 37, "lower_bound": 37, "status": "solved"}
TEXT = json.dumps({"problem": PROBLEM}, indent=1)


@pytest.fixture
def run(tmp_path, capsys):
    def run(contents, *flags):
        contents = json.dumps({"problem": contents}) if isinstance(contents, dict) else contents
        (file := tmp_path / "problem.json").write_bytes(
            contents.encode() if isinstance(contents, str) else contents
        )
        with pytest.raises(SystemExit) as stop:
            main(["solve", str(file), *(flags or ["--json"])])
        out, err = capsys.readouterr()
        return stop.value.code, json.loads(out) if out.startswith("{") else out or err

    return run


def without(absent):
    return {key: value for key, value in PROBLEM.items() if key != absent}


def changed(path, value):
    problem = inner = copy.deepcopy(PROBLEM)
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    return problem


@pytest.mark.parametrize(
    "contents",
    [
        TEXT,
        gzip.compress(TEXT.encode()),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        "// by hand\n" + TEXT.replace('limit": 10', 'limit": 10,'),
        TEXT.replace(str(NO), "1e18").replace(" 30", " 30.0").replace('limit": 10', 'limit": 1e1'),
        TEXT.replace(str(NO), str(10**30)),
        TEXT.replace(str(NO), str(2**63)),
        TEXT.replace(str(NO), "Infinity"),
    ],
    ids=range(9),
)
def test_every_spelling_of_a_problem_gives_its_best_solution(run, contents):
    status, answer = run(contents)
    assert status == 0
    assert answer.items() >= BEST.items()


def test_without_a_limit_usage_does_not_matter(run):
    assert run(without("usage_limit"))[1]["cost"] == 6


def test_edges_may_be_left_out_and_a_whole_problem_may_have_other_keys(run):
    assert run(without("edges"))[1]["cost"] == 24
    assert run(PROBLEM | {"comment": "ours"})[1].items() >= BEST.items()


def test_costs_are_exact_past_64_bits(run):
    nodes = {"costs": [[NO - 1, NO - 2]] * 20}
    _, answer = run({"nodes": nodes, "edges": {"nodes": [], "costs": []}})
    assert answer["cost"] == answer["lower_bound"] == 20 * (NO - 2)


def test_usages_are_exact_past_a_floats_digits(run):
    nodes = {"costs": [[0, 5], [0, 7]], "usages": [[2**59 + 1, 2**59], [2**59, 1]], "intervals": [[0, 1]] * 2}
    assert run({"nodes": nodes, "usage_limit": 2**60})[1]["cost"] == 5


@pytest.mark.parametrize("problem", [changed(["usage_limit"], 3), changed(["edges", "costs", 0], [NO] * 6)])
def test_a_problem_with_no_solution_exits_with_3(run, problem):
    status, message = run(problem)
    assert status == 3
    assert "three has no solution" in message


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("", "is empty"),
        (TEXT[:-9], "is cut off"),
        (b"PK\x03\x04", "binary data"),
        ("[" * 5000, "nests too deeply"),
        (gzip.compress(TEXT.encode())[:-20], "cut short"),
        ("[1]", "must be an object with 'problem'"),
        (changed(["nodes", "costs"], []), "it has no nodes"),
        (changed(["nodes", "costs", 1], []), "node 1 has no strategies"),
        (changed(["nodes", "costs", 1], 4), "nodes.costs[1] must be a list"),
        (changed(["nodes", "costs", 1, 0], -2), "nodes.costs[1][0] is -2"),
        (changed(["nodes", "costs", 1, 0], 2.5), "nodes.costs[1][0] is 2.5"),
        (changed(["nodes", "costs", 1, 0], "2"), 'nodes.costs[1][0] is "2"'),
        (changed(["nodes", "costs", 1, 0], True), "nodes.costs[1][0] is true"),
        (changed(["nodes", "costs", 1, 0], [2, 3]), "nodes.costs[1][0] is [2, 3]"),
        (changed(["nodes", "costs", 1, 0], float("nan")), "nodes.costs[1][0] is NaN"),
        (changed(["nodes", "usages", 2], [1]), "nodes.usages[2] has 1 numbers, but needs 2"),
        (changed(["nodes", "intervals"], [[0, 1]]), "nodes.intervals has 1 lists, but needs 3"),
        (changed(["nodes", "intervals", 1], [5, 2]), "nodes.intervals[1] ends before it starts"),
        (changed(["edges", "nodes", 1], [3, 1]), "edge 1 names node 3"),
        (changed(["edges", "costs", 2], [0] * 4), "edges.costs[2] has 4 numbers, but needs 6"),
        (changed(["usage_limit"], "10"), 'usage_limit is "10"'),
        (TEXT.replace("usage_limit", "usageLimit"), "unknown key 'usageLimit' and no 'usage_limit'"),
        (TEXT.replace("usage_limit", "usage_limt"), "unknown key 'usage_limt' and no 'usage_limit'"),
        (TEXT.replace('"edges"', '"edge"'), "unknown key 'edge' and no 'edges'"),
        ("// by hand\n" + TEXT.replace('"edges"', '"Edges"'), "unknown key 'Edges' and no 'edges'"),
        (json.dumps({"problem": without("edges"), "edges": PROBLEM["edges"]}), "the file has 'edges', which"),
        (
            without("usage_limit") | {"edges": PROBLEM["edges"] | {"usage_limit": 10}},
            "edges has 'usage_limit'",
        ),
    ],
    ids=range(27),
)
def test_a_faulty_file_is_refused_with_its_cause(run, contents, cause):
    status, message = run(contents)
    assert status == 2
    assert cause in message


def test_a_file_past_the_size_limit_is_refused(run, monkeypatch):
    monkeypatch.setattr(iopddl, "MAX_BYTES", 400)
    assert "which is the limit" in run(gzip.compress(TEXT.encode()))[1]


@pytest.mark.parametrize("flags", [["--time-limit", "0"], ["--time-limit", "nan"], ["--gap", "5"]])
def test_bad_settings_are_refused(run, flags):
    assert run(TEXT, *flags)[0] == 2


def test_text_goes_to_the_screen_and_json_to_the_file(run, tmp_path):
    _, text = run(TEXT, "-o", str(tmp_path / "answer.json"))
    assert text.splitlines()[1:] == ["Cost         37", "Lower bound  37 (gap 0.000%)", "[0, 1, 0]"]
    assert json.loads((tmp_path / "answer.json").read_text()).items() >= BEST.items()


@pytest.mark.parametrize("status", ["interrupted", "time limit"])
def test_ctrl_c_and_a_step_that_overruns_both_give_the_best_so_far(run, monkeypatch, tmp_path, status):
    def stuck(problem, *, progress, **_):
        progress(solver.Solution((1, 1, 1), problem.cost((1, 1, 1)), 4.0))
        if status == "time limit":
            time.sleep(600)
        raise KeyboardInterrupt

    monkeypatch.setattr(solver, "solve", stuck)
    (output := tmp_path / "out.json").write_text("earlier")
    code, answer = run(TEXT, "--json", "--time-limit", "1.5", "-o", str(output))
    assert (answer["status"], answer["cost"], answer["lower_bound"]) == (status, 61, 10)
    if status == "interrupted":
        assert (code, output.read_text()) == (130, "earlier")
        assert json.loads((tmp_path / "out.interrupted-1.json").read_text()) == answer
    else:
        assert (code, json.loads(output.read_text())) == (0, answer)
