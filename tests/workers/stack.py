"""A real deployment on loopback: redis-server, `shardplan serve` and `shardplan worker`, each a process."""

import contextlib
import itertools
import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil

from shardplan_workers.settings import Settings, variable
from shardplan_workers.store.job_store import Store
from shardplan_workers.store.sqlite_records import SqliteRecords
from tests.workers.forking import Forked

SHARDPLAN = [sys.executable, "-m", "shardplan_service"]
QUICK = {"lease_seconds": 3, "heartbeat_seconds": 0.3, "preload_torch": False, "drain_seconds": 0}


def until(look, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, f"not true within {seconds} s"
        time.sleep(0.02)
    return found


def free_port():
    """Below the ports that the system hands out, so that nothing takes it while its server restarts."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := random.SystemRandom().randrange(20_000, 32_000)))
            return port


def has_redis():
    return shutil.which("redis-server") is not None


class Stack(contextlib.ExitStack):
    forks = True
    """Whether `shardplan` commands are forked with their imports done."""

    def __init__(self, folder: Path, backend: str, **settings):
        super().__init__()
        self.folder, self.backend, self.settings = folder, backend, settings
        self.port, self.redis_port, self.numbers = free_port(), free_port(), itertools.count()
        if backend == "redis":
            self.settings["redis_url"] = f"redis://127.0.0.1:{self.redis_port}/0"

    def __enter__(self):
        super().__enter__()
        if self.backend == "redis":
            self.start_redis()
        return self

    def environment(self, **settings):
        ours = {variable(name): str(value) for name, value in (self.settings | settings).items()}
        others = {name: value for name, value in os.environ.items() if not name.startswith("SHARDPLAN_")}
        folders = dict.fromkeys(["SHARDPLAN_HOME", "GATES"], str(self.folder))
        return others | folders | {"NO_PROXY": "*", "no_proxy": "*"} | ours

    def release(self, *bodies):
        """Lets the jobs of these `held()` requests end, now and whenever they run again."""
        for body in bodies:
            (self.folder / body["model"]["graph"]["name"]).touch()

    def spawn(self, command, environment=None, **settings):
        log = self.folder / f"{next(self.numbers)}.log"
        variables = self.environment(**settings) | (environment or {})
        with log.open("w") as file:
            if self.forks and not environment and list(command[:3]) == SHARDPLAN:
                process = Forked([*map(str, command[3:])], variables, self.folder, log)
            else:
                process = subprocess.Popen(
                    command,
                    env=variables,
                    cwd=self.folder,
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                )
        process.log = log
        self.callback(_end, process)
        return process

    def start_redis(self, *arguments):
        durable = ["--save", "", "--appendonly", "yes", "--dir", self.folder]
        address = ["--bind", "127.0.0.1", "--port", str(self.redis_port)]
        self.redis = self.spawn(["redis-server", *durable, *address, *arguments])
        said(self.redis, "Ready to accept")

    def start_api(self, *arguments, **settings):
        """A second start takes the port of the first."""
        self.api = self.spawn(
            [*SHARDPLAN, "serve", "--port", str(self.port), *(arguments or ("--jobs", "0"))], **settings
        )
        self.port = int(said(self.api, r"Serving on http://\S+:(\d+)")[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = self.enter_context(httpx.Client(base_url=self.url, timeout=300, trust_env=False))
        return self.http

    def start_worker(self, *arguments, prefix=(), environment=None, **settings):
        worker = self.spawn(
            [*prefix, *SHARDPLAN, "worker", "--jobs", "1", *arguments], environment, **settings
        )
        worker.id = json.loads(said(worker, r".*worker ready.*\n")[0])["id"]
        return worker

    def start(self):
        """As users do: `serve` alone with SQLite, and with a worker beside it with Redis."""
        if self.backend == "sqlite":
            self.start_api("--jobs", "1")
        else:
            self.start_api()
            self.start_worker()
        return self

    def store(self, **settings):
        chosen = Settings.read(self.environment(**settings))
        return (
            Store.open(chosen)
            if chosen.redis_url
            else Store(SqliteRecords(self.folder / "store.sqlite3"), chosen)
        )

    def metric(self, series):
        found = re.search(rf"^{re.escape(series)} (\S+)$", self.http.get("/metrics").text, re.MULTILINE)
        return float(found[1]) if found else 0

    def job(self, job_id, wait=0):
        return self.http.get(f"/v1/jobs/{job_id}?wait={wait}").raise_for_status().json()


def said(process, pattern):
    def look():
        ended, text = process.poll() is not None, process.log.read_text()
        found = re.search(pattern, text)
        assert found or not ended, text
        return found

    return until(look, 120)


def job_processes(worker):
    """Those forked by the worker's fork server."""
    with contextlib.suppress(psutil.Error):
        return [
            job
            for child in psutil.Process(worker.pid).children()
            for job in child.children()
            if is_alive(job)
        ]
    return []


def is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _end(process):
    if process.poll() is None:
        family = []
        with contextlib.suppress(psutil.Error):
            family = psutil.Process(process.pid).children(recursive=True)
        for member in [*family, process]:
            with contextlib.suppress(psutil.Error):
                member.kill()
    process.wait()
