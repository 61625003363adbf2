"""Runs the application under uvicorn and, with the embedded store, keeps a worker running beside it."""

import contextlib
import logging
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from types import FrameType

import uvicorn
from fastapi import FastAPI

from shardplan.processes import Supervisor
from shardplan_workers.logs import log

_GRACE_SECONDS = 10


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.config.app.state.stopping = True  # type: ignore[union-attr]
        super().handle_exit(sig, frame)


def run(app: FastAPI, listener: socket.socket, jobs: int) -> None:
    """Until SIGINT or SIGTERM. Requests in progress are answered first; those that wait get their job."""
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than a load balancer's, so that it closes first
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    server = _Server(config)
    # uvicorn raises the signal again when it has stopped, which would skip our own exit.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    with _local_worker(jobs) if jobs else contextlib.nullcontext():
        server.run([listener])
    log("server stopped")


@contextlib.contextmanager
def _local_worker(jobs: int) -> Iterator[None]:
    """Keeps a worker running. When its channel closes it hands its jobs back and ends."""
    command = [sys.executable, "-P", "-m", "shardplan_service", "worker", "--jobs", str(jobs)]
    done = threading.Event()

    def keep() -> None:
        while not done.is_set():
            with Supervisor(_GRACE_SECONDS) as supervisor:
                worker = supervisor.run([*command, "--until-input-ends"])
                while not done.wait(0.2) and worker.status() is None:
                    pass
            if not done.wait(1):
                log("local worker died; starting another", logging.WARNING, status=worker.status())

    keeper = threading.Thread(target=keep, daemon=True)
    keeper.start()
    try:
        yield
    finally:
        done.set()
        keeper.join(_GRACE_SECONDS)
