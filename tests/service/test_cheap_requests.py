"""A small request is refused before it takes much work, and no large one is read on the event loop."""

import asyncio
import json
import re

import pytest
from fastapi.testclient import TestClient

from shardplan.sharding import recipe
from shardplan_service import forms
from shardplan_service.app import create_app
from shardplan_workers.settings import Settings
from tests.models import llama, mlp_document
from tests.service.costly import COSTLY, GLOBS, HEADERS, LABELS, ONE, config, sweep, zipped


@pytest.fixture
def post(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDPLAN_HOME", str(tmp_path))
    client = TestClient(create_app(Settings()))
    return lambda route, body: client.post(f"/v1/{route}", content=zipped(body), headers=HEADERS)


def counted(monkeypatch, owner, name):
    """For each call, whether it ran on an event loop."""
    calls, original = [], getattr(owner, name)

    def call(*arguments, **options):
        calls.append(asyncio._get_running_loop() is not None)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, call)
    return calls


@pytest.mark.parametrize("name", COSTLY)
def test_it_is_refused(post, name):
    route, body, message = COSTLY[name]
    reply = post(route, body())
    assert reply.status_code in (413, 422) and re.search(message, reply.json()["detail"])


def test_too_many_rows_are_refused_before_any_is_read(post, monkeypatch):
    rows = counted(monkeypatch, recipe, "fields")  # which parsing a recipe calls
    assert post("batches", [{"recipe": "tp=2"}] * 2001).status_code == 422 and rows == []
    assert post("batches", [ONE | {"recipe": "tp=2"}]).status_code == 202 and rows


def test_large_requests_that_people_send_are_taken(post):
    graph = {"graph": llama().to_dict()}
    for route, body in (
        ("plans", config(num_labels=20_000, **LABELS)),
        ("plans", ONE | {"freeze": GLOBS}),
        ("batches", sweep(50, freeze=GLOBS[:400])),
        ("batches", [config() | {"batch": 8}] * 2000),
        ("batches", [ONE | {"model": graph}] * 100),
    ):
        assert post(route, body).status_code == 202


def test_a_bad_model_that_rows_share_is_read_once(post, monkeypatch):
    reads = counted(monkeypatch, forms, "checked_graph")
    reply = post("batches", sweep(50, model={"graph": mlp_document() | {"nodes": []}}))
    assert (reply.json()["counts"], len(reads)) == ({"failed": 50}, 1)


def test_a_large_body_is_parsed_and_checked_in_a_thread(post, monkeypatch):
    calls = counted(monkeypatch, json, "loads"), counted(monkeypatch, recipe, "fields")
    asked = ONE | {"recipe": "tp=2", "freeze": GLOBS[:400]}
    assert [post("plans", asked).status_code, post("batches", [asked]).status_code] == [202, 202]
    assert [set(each) for each in calls] == [{False}, {False}]
