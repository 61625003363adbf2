"""Stores that the release wrote open whole, wherever it kept them."""

import base64
import gzip
import json
import sqlite3
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import redis

from shardplan import Plan
from shardplan.errors import InputError
from shardplan_service.client import Client
from shardplan_workers.settings import Settings
from shardplan_workers.store import named_records as names
from shardplan_workers.store.job_store import Store
from shardplan_workers.store.records import StoreUnavailableError
from tests.models import MLP, mlp_document

SAMPLES = Path(__file__).parent / "released"
KEYS = "ann:ann-key,bo:bo-key"
WRITTEN_AT = "SELECT json_extract(CAST(value AS TEXT), '$.created_at') FROM records WHERE key LIKE 'batch:%'"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the XDG variables choose the folders")


def sample(name):
    return gzip.decompress((SAMPLES / f"{name}.gz").read_bytes())


def put_sqlite(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("store.sqlite3", "store.sqlite3-wal"):
        (folder / name).write_bytes(sample(name))
        (folder / name).chmod(0o644)
    return folder / "store.sqlite3"


def as_written_now(file):
    with closing(sqlite3.connect(file)) as database, database:
        database.execute(f"UPDATE records SET expires = expires + strftime('%s') - ({WRITTEN_AT})")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """The user's cache and data folders, with no SHARDPLAN_HOME."""
    monkeypatch.delenv("SHARDPLAN_HOME")
    for kind in ("cache", "data"):
        monkeypatch.setenv(f"XDG_{kind.upper()}_HOME", str(tmp_path / kind))
    return tmp_path / "cache" / "shardplan", tmp_path / "data" / "shardplan"


@pytest.fixture
def released(stack, folders):
    """The embedded store starts in the cache folder, and the server has no SHARDPLAN_HOME."""
    if stack.backend == "sqlite":
        as_written_now(put_sqlite(folders[0]))
    else:
        with redis.Redis(port=stack.redis_port) as connection:
            for key, (milliseconds, dumped) in json.loads(sample("redis-dump.json")).items():
                connection.restore(key, milliseconds, base64.b64decode(dumped))
    stack.settings |= {"home": "", "api_keys": KEYS}
    return json.loads(sample(f"{stack.backend}-replies.json"))


def get(stack, who, path):
    return stack.http.get(path, headers={"authorization": f"Bearer {who}-key"})


def listed(stack, who):
    return [item["plan_id"] for item in get(stack, who, "/v1/plans").json()["items"]]


@linux_only
def test_each_key_gets_what_the_release_gave_it_and_its_queued_job_runs(stack, released):
    stack.start_api()
    for who, replies in released["replies"].items():
        assert {path: get(stack, who, path).json() for path in replies} == replies
    plans = released["plans"]
    assert (listed(stack, "ann"), listed(stack, "bo")) == ([plans["preset"], plans["named"]], [plans["row"]])
    for path in (f"/v1/batches/{released['batch']}", f"/v1/jobs/{released['queued']}"):
        assert get(stack, "ann", path).status_code == 404
    assert Plan.from_dict(get(stack, "bo", f"/v1/plans/{plans['named']}").json()).workload.batch == 16

    stack.start_worker()
    job = get(stack, "bo", f"/v1/jobs/{released['queued']}?wait=60").json()
    assert (job["state"], listed(stack, "bo")) == ("done", [job["plan_id"], plans["row"]])
    if stack.backend == "redis":
        with redis.Redis(port=stack.redis_port) as connection:
            assert connection.keys("rq:*") == []
    stack.http.headers["authorization"] = "Bearer bo-key"
    variant = stack.http.post(f"/v1/plans/{plans['row']}/variants?wait=60", json={"batch": 8})
    assert variant.json()["workload"]["batch"] == 8


@linux_only
def test_a_name_of_the_release_answers_its_request_though_presets_changed_and_no_other(stack, released):
    stack.start_api()
    wider = json.loads(json.dumps(mlp_document()).replace("4096", "2048"))
    asked = {"name": "preset", "batch": 8, "seq": 128, "recipe": "shard=2"}
    with Client(stack.url, "ann-key", deadline=20) as client:
        assert client.plan(MLP, "h100:2", name="run", batch=16).id == released["plans"]["named"]
        assert client.estimate("gpt2", "h100:2", **asked).id == released["plans"]["preset"]
        for model, cluster, batch, what in (
            (wider, "h100:2", 16, "model"),
            (MLP, "h200:2", 16, "cluster"),
            (MLP, "h100:2x1", 16, "cluster"),
            (MLP, "h100:2", 32, "batch"),
        ):
            with pytest.raises(InputError, match=f"request: its {what} [^;]*$"):
                client.plan(model, cluster, name="run", batch=batch)
        with pytest.raises(InputError, match="its model is gpt2"):
            client.estimate("bert-base", "h100:2", **asked)


@linux_only
def test_without_keys_a_plan_whose_jobs_have_expired_is_still_listed(folders):
    as_written_now(file := put_sqlite(folders[0]))
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("DELETE FROM records WHERE key LIKE 'job:%'")
    store, plans = Store.open(Settings()), json.loads(sample("sqlite-replies.json"))["plans"]
    found = {who: [each.plan_id for each in store.plans(who).items] for who in ("anonymous", "ann", "bo")}
    assert found == {"anonymous": [plans["row"]], "ann": [plans["preset"], plans["named"]], "bo": []}


@linux_only
def test_the_store_moves_out_of_the_cache_with_its_log_and_is_private(folders):
    cache, data = folders
    put_sqlite(cache)
    with ThreadPoolExecutor(4) as pool:
        stores = [Store.open(Settings()) for _ in range(4)]
        found = list(pool.map(lambda store: names.find(store, "clusters", "lab"), stores))
        assert [named.owner for named in found] == ["bo"] * 4 and not list(cache.iterdir())
        assert {mode(data / f"store.sqlite3{end}") for end in ("", "-wal", "-shm")} == {0o600}
    assert mode(data) == 0o700 and stores[0].records.cautions() == []

    put_sqlite(cache)  # the release ran again
    store = Store.open(Settings())
    store.check_format()
    assert str(cache) in store.records.cautions()[0] and mode(cache / "store.sqlite3") == 0o600


@linux_only
def test_a_store_that_another_process_has_open_is_not_moved(folders):
    file = put_sqlite(folders[0])
    holding = (
        "import sqlite3, sys; d = sqlite3.connect(sys.argv[1]); d.execute('PRAGMA table_list'); input('x')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holding, file], **pipes) as holder:
        holder.stdout.read(1)
        with pytest.raises(StoreUnavailableError, match="Stop any shardplan"):
            Store.open(Settings()).check_format()
        holder.communicate(b"\n")
    assert names.find(Store.open(Settings()), "clusters", "lab") and not file.exists()


@pytest.mark.parametrize(
    ("kind", "journal"), [("ext4", "wal"), ("nfs4", "delete"), ("lustre", "delete"), ("fuse.sshfs", "delete")]
)
def test_shardplan_home_keeps_its_store_with_a_log_only_on_a_local_disk(tmp_path, monkeypatch, kind, journal):
    file = put_sqlite(tmp_path / "mounted" / "home")
    (tmp_path / "link").symlink_to(file.parent)
    monkeypatch.setenv("SHARDPLAN_HOME", str(tmp_path / "link"))
    mounts = {"/": "xfs", str(tmp_path / "mounted"): kind}
    table = [SimpleNamespace(mountpoint=place, fstype=kind) for place, kind in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)
    store = Store.open(Settings())
    assert names.remove(store, "clusters", "lab", "bo")
    with closing(sqlite3.connect(file)) as database:
        assert (database.execute("PRAGMA journal_mode").fetchone(), mode(file)) == ((journal,), 0o600)
