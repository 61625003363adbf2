"""Keys, rates, the queue's length, and logs."""

import json
import subprocess
import sys

import pytest

from shardplan.errors import InputError
from shardplan_service.access import Keys
from shardplan_service.client import Client, DeadlineError
from shardplan_workers.settings import Settings
from tests.service.asking import quick
from tests.workers.stack import SHARDPLAN, Stack, free_port, said

ANN, BO = {"authorization": "Bearer first-secret"}, {"authorization": "bearer second:secret"}
KEYS = "ann:first-secret, bo:second:secret"


def test_keys_guard_v1_and_keep_callers_jobs_apart(stack):
    http = stack.start_api(api_keys=KEYS, max_queued_jobs=2)
    for headers in ({}, {"authorization": "Bearer first"}, {"authorization": "Basic first-secret"}):
        for reply in (
            http.post("/v1/plans", json=quick(), headers=headers),
            http.get("/v1/x", headers=headers),
        ):
            assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
    assert [http.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]

    assert http.post("/v1/batches", json=[quick(), quick()], headers=BO).status_code == 202
    assert http.post("/v1/batches", json=[quick()], headers=BO).status_code == 429
    replies = [http.post("/v1/plans", json=quick(), headers=ANN) for _ in range(3)]
    assert [reply.status_code for reply in replies] == [202, 202, 429]
    listed = http.get("/v1/jobs", headers=ANN).json()["items"]
    assert [job["id"] for job in listed] == [reply.json()["id"] for reply in replies[1::-1]]
    assert [http.delete(replies[0].headers["location"], headers=who).status_code for who in (BO, ANN)] == [
        403,
        200,
    ]
    assert http.post("/v1/plans", json=quick(), headers=ANN).status_code == 202

    with Client(stack.url, "wrong") as client, pytest.raises(InputError, match="SHARDPLAN_API_KEY"):
        client.named_plan("x")


def test_each_key_has_its_own_rate_and_logs_hold_ids_but_no_keys_or_forged_lines(tmp_path):
    with Stack(tmp_path, "sqlite", api_keys=KEYS, max_requests_per_second=0.5) as stack:
        http = stack.start_api()
        replies = [http.get("/v1/jobs/a%0Ab", headers=who | {"x-request-id": "a b"}) for who in (ANN, ANN)]
        assert [reply.status_code for reply in replies] == [404, 429]
        assert http.get("/v1/jobs", headers=BO | {"x-request-id": "mine"}).headers["x-request-id"] == "mine"
        with Client(stack.url, "first-secret") as client:
            assert client.named_plan("x") is None  # it waited as told
        said(stack.api, "names/plans/x.*404.*\n")
        text = stack.api.log.read_text()
    lines = [json.loads(line) for line in text.splitlines()[1:]]
    assert (lines[0]["path"], lines[0]["request_id"]) == ("/v1/jobs/a\nb", replies[0].headers["x-request-id"])
    assert (
        (lines[2]["caller"], lines[2]["status"]) == ("bo", 200) and "secret" not in text and "a b" not in text
    )


def test_an_open_address_needs_keys(tmp_path):
    stack = Stack(tmp_path, "sqlite")
    command = [*SHARDPLAN, "serve", "--host", "0.0.0.0", "--port", "0"]
    done = subprocess.run(command, env=stack.environment(), capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and "--allow-no-keys" in done.stderr


@pytest.mark.parametrize("listed", ["secret", "ann:", "a b:secret", "ann:secret,bo:secret", ",", "-:secret"])
def test_bad_keys_are_refused_without_being_shown(listed):
    with pytest.raises(InputError, match="SHARDPLAN_API_KEYS") as caught:
        Keys(listed)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "text"), [("MAX_NODES", "many"), ("MAX_JOB_BYTES", "1 parsec"), ("LEASE_SECONDS", "1")]
)
def test_a_bad_setting_is_named(name, text):
    with pytest.raises(InputError, match=name):
        Settings.read({f"SHARDPLAN_{name}": text})


def test_the_client_gives_up_at_its_deadline():
    with (
        Client(f"http://127.0.0.1:{free_port()}", deadline=0.5) as client,
        pytest.raises(DeadlineError, match=r"0\.5 s"),
    ):
        client.plan("gpt2", "h100:8")


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("client", {"fastapi", "starlette", "torch", "redis"}),
        ("cli.main", {"fastapi", "httpx", "shardplan_workers"}),
    ],
)
def test_what_stays_unloaded(module, absent):
    script = f"import sys, shardplan_service.{module}; print(*sys.modules)"
    assert not absent & set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
