"""Runs `shardplan plan` as a user would, from cold caches, and measures it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil


@dataclass(frozen=True)
class Run:
    plan: dict[str, Any]
    seconds: float
    cpu_seconds: float
    """Of the command and every process that it forks."""
    peak_bytes: int
    """The most that they held together, counting a shared page once."""


def plan(*arguments: object, analysis: tuple[str, ...] = ("-m", "shardplan_service")) -> Run:
    command = [sys.executable, *analysis, "plan", *map(str, arguments), "--json"]
    with (
        tempfile.TemporaryDirectory() as home,
        tempfile.TemporaryFile() as out,
        tempfile.TemporaryFile() as errors,
    ):
        started, peak, looked = time.perf_counter(), 0, time.perf_counter()
        child = subprocess.Popen(
            command, stdout=out, stderr=errors, env=os.environ | {"SHARDPLAN_HOME": home}
        )
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            if time.perf_counter() > looked + 0.5:
                peak, looked = max(peak, _held(child.pid)), time.perf_counter()
            time.sleep(0.01)
        seconds, usage = time.perf_counter() - started, ended[2]
        out.seek(0)
        errors.seek(0)
        if ended[1]:
            sys.exit(f"{' '.join(command)} failed:\n{errors.read().decode()}")
        return Run(
            json.load(out), seconds, usage.ru_utime + usage.ru_stime, max(peak, usage.ru_maxrss * 1024)
        )


def _held(pid: int) -> int:
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        return sum(process.memory_full_info().pss for process in (parent, *parent.children(recursive=True)))
    return 0
