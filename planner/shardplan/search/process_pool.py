"""Runs tasks on all cores, and hands back their results in the order in which they were given.

Work starts in this process. Only if it goes on for a while are copies of the process forked, which inherit
every table built so far. Forking is safe only on Linux, so elsewhere all work stays here.
"""

import gc
import os
import signal
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, Generic, NoReturn, Self, TypeVar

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


class Crew(Generic[Task, Result]):
    def __init__(self, work: Callable[[Task], Result]) -> None:
        self._work, self._cores = work, cores()
        self._queue: deque[tuple[int, Task]] = deque()
        self._results: dict[int, Result] = {}
        self._members: dict[Connection, int] = {}
        self._busy: dict[Connection, tuple[int, Task]] = {}
        self._cpu_seconds: dict[Connection, float] = {}
        self._given = self._taken = 0
        self._worked_seconds = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for pipe in list(self._members):
            self._dismiss(pipe)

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
            while len(self._members) < min(self._cores, len(self._busy) + len(self._queue)):
                self._hire()
        for pipe in self._members:
            if self._queue and pipe not in self._busy:
                self._busy[pipe] = self._queue.popleft()
                with suppress(OSError):  # its death shows when its answer is read
                    pipe.send(self._busy[pipe][1])

    def _collect(self) -> None:
        if not (ready := wait(list(self._busy), STALL_SECONDS)):
            self._end_the_stalled()
        for pipe in [pipe for pipe in self._busy if pipe in ready]:
            number, task = self._busy.pop(pipe)
            try:
                self._results[number] = pipe.recv()
            except (EOFError, OSError):
                # It failed, or was killed for its memory. Done here, the task ends or raises as usual.
                self._dismiss(pipe)
                self._cores -= 1
                self._results[number] = self._work(task)

    def _end_the_stalled(self) -> None:
        """A copy may wait for ever on a lock that another thread held at the fork. It then uses no CPU."""
        import psutil

        for pipe in self._busy:
            with suppress(psutil.Error):
                process = psutil.Process(self._members[pipe])
                used = sum(sum(each.cpu_times()[:2]) for each in (process, *process.children()))
                if self._cpu_seconds.get(pipe) == used:
                    process.kill()
                self._cpu_seconds[pipe] = used

    def _hire(self) -> None:
        ours, theirs = Pipe()
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about other threads
                process = os.fork()
        except OSError:
            self._cores = len(self._members)
            return
        if process == 0:
            self._serve(theirs, [ours, *self._members])
        theirs.close()
        self._members[ours] = process

    def _serve(self, pipe: Connection, inherited: list[Connection]) -> NoReturn:
        """Ends with its pipe, and never runs the clean-up of anything that it inherited."""
        try:
            gc.freeze()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for other in inherited:
                other.close()
            while True:
                task: Any = pipe.recv()
                pipe.send(self._work(task))
        finally:
            os._exit(0)

    def _dismiss(self, pipe: Connection) -> None:
        process = self._members.pop(pipe)
        pipe.close()
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(process, signal.SIGKILL)
            os.waitpid(process, 0)
