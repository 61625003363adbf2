"""Starts `shardplan` commands by forking a process that has done their imports, which take a second."""

import atexit
import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from functools import cache
from pathlib import Path

LOADED = [
    "shardplan_service.cli.main",
    "shardplan_service.app",
    "shardplan_service.server",
    "shardplan_service.client",
]
LOADED += ["shardplan_workers.worker", "shardplan_workers.store.redis_records", "uvloop", "httptools"]
_asking = threading.Lock()


class Forked:
    """A process of its own, with as much of Popen as the tests use."""

    def __init__(self, arguments, environment, folder, log):
        self._status = Path(f"{log}.status")
        with _asking:
            server = _server()
            print(
                json.dumps([arguments, environment, folder, log], default=str), file=server.stdin, flush=True
            )
            self.pid = int(server.stdout.readline())

    def poll(self):
        return int(self._status.read_text()) if self._status.exists() else None

    returncode = property(poll)

    def wait(self, timeout=600):
        deadline = time.monotonic() + timeout
        while (status := self.poll()) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("shardplan", timeout)
            time.sleep(0.005)
        return status

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@cache
def _server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen([sys.executable, __file__], env=os.environ | {"GATES": ""}, text=True, **pipes)
    atexit.register(server.communicate)
    return server


def _serve():
    """Returns in each new process, and exits when the tests close its input."""
    for module in LOADED:
        importlib.import_module(module)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if os.fork():
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        order = json.loads(line)
        if not (pid := os.fork()):
            return order
        print(pid, flush=True)  # this one stays only to hand on the status
        os.close(1)
        try:
            draft = Path(f"{order[-1]}.draft")
            draft.write_text(str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
            draft.rename(f"{order[-1]}.status")
        finally:
            os._exit(0)
    sys.exit()


def _become(arguments, environment, folder, log):
    with open(os.devnull) as nothing, open(log, "a") as file:
        for stream, number in ((nothing, 0), (file, 1), (file, 2)):
            os.dup2(stream.fileno(), number)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.path[0], sys.argv[1:] = folder, arguments
    runpy.run_module("shardplan_service", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _become(*_serve())
