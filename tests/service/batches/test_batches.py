"""Batches over HTTP, and the commands that talk to a server or run a batch themselves."""

import csv
import io
import json
import shutil
import signal
import subprocess

import pytest

from shardplan.errors import InputError
from shardplan_service.batch_files import read_batch_file
from shardplan_service.forms import BatchRequest
from tests.models import MLP, cluster
from tests.service.asking import held, quick
from tests.workers.fixtures import any_backend
from tests.workers.stack import QUICK, SHARDPLAN, Stack, until

RUNS = 'shardplan_runs_total{kind="plan"}'


def ended(service, path):
    return until(lambda: (batch := service.http.get(path).json())["state"] in ("done", "cancelled") and batch)


def run(stack, *arguments):
    command = [*SHARDPLAN, *map(str, arguments)]
    return subprocess.run(command, env=stack.environment(), capture_output=True, text=True, timeout=200)


def test_every_combination_gets_a_result_and_cells_stay_text(service):
    options = [{"label": '=1+1,"x"\n'}, {"memory_limit": "1MiB"}, {"recipe": "tp=4", "estimate": True}]
    body = {
        "models": [quick()["model"]],
        "clusters": [cluster(2), "h100:4"],
        "options": options,
        "defaults": {"batch": 8},
    }
    path = service.http.post("/v1/batches", json=body).headers["location"]
    batch = ended(service, path)
    assert [row["state"] for row in batch["rows"]] == ["done", "no_fit", "failed", "done", "no_fit", "done"]
    rows = list(csv.DictReader(io.StringIO(service.http.get(f"{path}?format=csv").text, newline="")))
    plan = service.http.get(f"/v1/plans/{rows[3]['plan_id']}").json()
    assert (float(rows[3]["step_seconds"]), plan["workload"]["batch"]) == (plan["step_seconds"], 8)
    assert (rows[0]["label"], rows[5]["recipe"]) == ('\'=1+1,"x"\n', "tp=4") and "No plan fits" in rows[1][
        "detail"
    ]
    assert batch["id"] in [head["id"] for head in service.http.get("/v1/batches").json()["items"]]
    refused = service.http.post("/v1/batches", json={"requests": [quick(), quick(bacth=1)]})
    assert refused.json()["detail"] == "requests.1.bacth: there is no such field"


def test_a_launcher_passes_a_batch_that_fills_every_slot_and_a_stopped_batch_resumes(service):
    body = [quick(), held(), quick()]
    path = service.http.post("/v1/batches", json=body).headers["location"]
    blocker = service.http.post("/v1/batches", json=[held()]).headers["location"]
    until(lambda: service.http.get(path).json()["rows"][1]["state"] == "running")
    assert [row["state"] for row in service.http.delete(path).json()["rows"]] == [
        "done",
        "cancelled",
        "cancelled",
    ]

    until(lambda: service.http.get(blocker).json()["state"] == "running")
    assert service.http.post("/v1/plans?wait=60", json=quick()).status_code == 200
    assert service.http.delete(blocker).json()["counts"] == {"cancelled": 1}

    before = service.metric(RUNS)
    service.release(*body)
    assert service.http.post("/v1/batches", json=body).headers["location"] == path
    assert ended(service, path)["counts"] == {"done": 3} and service.metric(RUNS) == before + 2


@any_backend
def test_commands_send_local_files_to_a_server_and_a_name_keeps_its_plan(service, tmp_path):
    (tmp_path / "ours.json").write_text(json.dumps(cluster(2)))
    line = ["plan", MLP, "--cluster", tmp_path / "ours.json", "--server", service.url, "--json"]
    *same, other = (run(service, *line, "--name", "run", "--batch", batch) for batch in (16, 16, 32))
    assert (other.returncode, other.stdout) == (2, "") and "its batch is 16" in other.stderr
    first, again = (json.loads(done.stdout) for done in same)
    assert first == again == service.http.get(f"/v1/plans/{first['id']}").json()
    assert run(service, *line, "--memory-limit", "1MiB").returncode == 3
    (tmp_path / "sweep.csv").write_text(f"model,cluster,batch\n{MLP},ours.json,16\n")
    (row,) = csv.DictReader(
        io.StringIO(run(service, "batch", tmp_path / "sweep.csv", "--server", service.url).stdout)
    )
    assert row["plan_id"] == first["id"]


def test_a_local_batch_resumes_after_ctrl_c(tmp_path):
    rows = quick(), held(), quick()
    (file := tmp_path / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    with Stack(tmp_path, "sqlite", **QUICK) as stack:
        store = stack.store()
        store.check_format()
        first = stack.spawn([*SHARDPLAN, "batch", file, "--jobs", "1"])
        until(lambda: store.records.counts().get("runs:plan") == 2)
        first.send_signal(signal.SIGINT)
        assert (
            first.wait(30) == 130
            and first.log.read_text() == "Stopped. The same command resumes the batch.\n"
        )
        stack.release(*rows)
        assert json.loads(run(stack, "batch", file, "--json").stdout)["counts"] == {"done": 3}
        assert store.records.counts()["runs:plan"] == 4


SAME = {
    "plain.csv": b'model,cluster,batch,recipe\ngpt2,h100:8,1024,"shard=4,tp=2"\nmlp.json,h100:8,8,\n',
    "excel.csv": "Sweep\r\n\r\n Model ;Cluster;Batch Size;Recipe;\r\nGPT2;h100:8;1 024;shard=4,tp=2;\r\n;;;;\r\n"
    "mlp.json;h100:8;8,0;;\r\n".encode("utf-16"),
    "rows.jsonl": b'{"model": "gpt2", "cluster": "h100:8", "batch": "1024", "recipe": {"tp": 2, "shard": 4}}\n\n'
    b'{"model": "mlp.json", "cluster": "h100:8", "batch": 8, "recipe": null}',
    "rows.yaml": b"defaults: {cluster: h100:8}\nrequests:\n- {model: gpt2, batch: 1_024, recipe: {shard: 4, tp: 2}}\n"
    b"- model: mlp.json\n  batch: 08\n",
}


@pytest.mark.parametrize("name", SAME)
def test_batch_files_are_read_as_people_save_them(tmp_path, name):
    shutil.copy(MLP, tmp_path)
    (tmp_path / name).write_bytes(SAME[name])
    first, second = BatchRequest.model_validate(read_batch_file(tmp_path / name)).rows()
    assert first == {"model": "gpt2", "cluster": "h100:8", "batch": 1024, "recipe": {"shard": 4, "tp": 2}}
    assert (second.pop("model")["graph"]["name"], second) == ("mlp", {"cluster": "h100:8", "batch": 8})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "model,cluster,recipe\ngpt2,h100:8,shard=4,tp=2\n", "Line 2 .* quotes"),
        ("a.csv", "model,cluster,bacth\ngpt2,h100:8,4\n", "Did you mean 'batch'"),
        ("a.csv", "model,cluster,batch,seq\ngpt2,h100:8,4", "Line 2 .* cut off"),
        ("a.csv", "model,cluster,batch\n\ngpt2,h100:8,1.024\n", "Line 3 .* whole number"),
        ("a.csv", "model,cluster\n", "no rows"),
        ("a.jsonl", '{"model": "gpt2"}\n{"model": "gpt', "line 2 .* cut off"),
        ("a.yaml", "models: [gpt2, gtp2]\nclusters: h100:8", "Entry 2 of models .* no model 'gtp2'"),
    ],
)
def test_a_doubtful_batch_file_is_refused_with_the_place(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_batch_file(tmp_path / name)


def test_a_repeated_post_finds_its_job_and_options_cannot_override_a_list(service):
    body = held()
    first, again, other = (
        service.http.post("/v1/plans", json=body, headers={"Idempotency-Key": key}).json()["id"]
        for key in "aab"
    )
    assert first == again != other
    for job in (first, other):
        service.http.delete(f"/v1/jobs/{job}")
    sweep = {"models": [body["model"]], "clusters": ["h100:2"], "options": [{"cluster": "h100:4"}]}
    assert "beside the list of clusters" in service.http.post("/v1/batches", json=sweep).json()["detail"]
