"""Runs tasks on all cores, and hands back their results in the order in which they were given.

Work starts in this process. Only if it goes on for a while are copies of the process forked, which inherit
every table built so far. Forking is safe only on Linux, so elsewhere all work stays here.
"""

import os
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Generic, Self, TypeVar

from shardplan.processes import Child, CrashError, Supervisor, ready

Task = TypeVar("Task")
Result = TypeVar("Result")

PATIENCE_SECONDS = 0.3
STALL_SECONDS = 5.0
MAX_PROCESSES = 32


def cores() -> int:
    """`SHARDPLAN_SEARCH_PROCESSES`, or else this process's share of the cores that it may use."""
    if sys.platform != "linux":
        return 1
    wanted, ranks = (os.environ.get(name, "") for name in ("SHARDPLAN_SEARCH_PROCESSES", "LOCAL_WORLD_SIZE"))
    usable = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # a container's quota, where "max" means none
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        usable = min(usable, -(-quota // period))
    share = usable // (max(int(ranks), 1) if ranks.isdecimal() else 1)
    return max(1, min(int(wanted) if wanted.isdecimal() else share, MAX_PROCESSES))


class ProcessPool(Generic[Task, Result]):
    def __init__(self, work: Callable[[Task], Result]) -> None:
        self._work, self._cores = work, cores()
        self._supervisor = Supervisor()
        self._queue: deque[tuple[int, Task]] = deque()
        self._results: dict[int, Result] = {}
        self._idle: list[Child] = []
        self._busy: dict[Child, tuple[int, Task]] = {}
        self._cpu_seconds: dict[Child, float] = {}
        self._given = self._taken = 0
        self._worked_seconds = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._supervisor.__exit__(*error)

    def give(self, task: Task) -> None:
        self._queue.append((self._given, task))
        self._given += 1

    def take(self) -> Result:
        """The result of the oldest task."""
        self._hand_out()
        while self._taken not in self._results:
            if self._busy:
                self._collect()
            else:
                number, task = self._queue.popleft()
                started = time.process_time()
                self._results[number] = self._work(task)
                self._worked_seconds += time.process_time() - started
            self._hand_out()
        self._taken += 1
        return self._results.pop(self._taken - 1)

    def _hand_out(self) -> None:
        if self._cores > 1 and self._worked_seconds >= PATIENCE_SECONDS:
            try:
                while len(self._idle) < min(self._cores - len(self._busy), len(self._queue)):
                    self._idle.append(self._supervisor.fork(self._serve))
            except CrashError:  # the system allows no more processes
                self._cores = len(self._idle) + len(self._busy)
        while self._idle and self._queue:
            child = self._idle.pop(0)
            self._busy[child] = self._queue.popleft()
            child.send(self._busy[child][1])

    def _collect(self) -> None:
        if not (answered := ready(self._busy, STALL_SECONDS)):
            self._kill_stalled()
        for child in answered:
            number, task = self._busy.pop(child)
            try:
                self._results[number] = child.receive()
                self._idle.append(child)
            except CrashError:
                # It failed, or was killed for its memory. Done here, the task ends or raises as usual.
                self._cores -= 1
                self._results[number] = self._work(task)

    def _kill_stalled(self) -> None:
        """A copy may wait for ever on a lock that another thread held at the fork. It then uses no CPU."""
        for child in self._busy:
            if self._cpu_seconds.get(child) == (used := child.cpu_seconds()):
                child.kill()
            self._cpu_seconds[child] = used

    def _serve(self, channel: Connection) -> None:
        while True:
            channel.send(self._work(channel.recv()))
