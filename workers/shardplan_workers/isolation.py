"""Runs one function in a process of its own, forked from a warm one, within limits of time and memory."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

from shardplan.errors import ShardplanError
from shardplan.inputs.units import format_bytes
from shardplan_workers.settings import Settings, variable

Send = Callable[[Any], None]

_TICK_SECONDS = 0.2
_context = multiprocessing.get_context("forkserver")
_starting = threading.Lock()  # starting a process reaps the others, and two threads must not read one status


class CrashError(ShardplanError):
    """The process died without an answer."""


class LimitError(ShardplanError):
    """The process took too much time or memory."""


def preload(modules: Sequence[str]) -> None:
    """The process that all jobs are forked from imports these, once."""
    _context.set_forkserver_preload(list(modules))


@contextlib.contextmanager
def isolated(settings: Settings, function: Callable[..., None], *arguments: Any) -> Iterator[Iterator[Any]]:
    """Gives what `function(send, *arguments)` sends, and None at each quiet tick. Leaving kills the process."""
    ours, theirs = _context.Pipe(duplex=False)
    with ours, tempfile.TemporaryDirectory(prefix="shardplan-", ignore_cleanup_errors=True) as scratch:
        process = _context.Process(target=_run, args=(theirs, scratch, function, arguments))
        try:
            with theirs, _starting:
                process.start()
        except (OSError, EOFError) as error:
            raise CrashError(f"its process could not be started ({error})") from error
        try:
            yield _messages(settings, process, ours)
        finally:
            for descendant in reversed(_family(process.pid) if _status(process) is None else []):
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
            wait([process.sentinel], 5)
            _status(process)


def _messages(settings: Settings, process: Any, pipe: Connection) -> Iterator[Any]:
    started = measured = time.monotonic()
    while True:
        try:
            yield pipe.recv() if pipe.poll(_TICK_SECONDS) else None
        except (EOFError, OSError):
            wait([process.sentinel], 5)
            status = _status(process) or 0
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
            raise CrashError(f"its process {how}") from None
        if (now := time.monotonic()) - started > settings.max_job_seconds:
            raise LimitError(
                f"The job ran past this server's limit of {settings.max_job_seconds:g} s "
                f"({variable('max_job_seconds')}). Ask for less, such as a shorter time_limit or a fixed mesh."
            )
        if now - measured >= _TICK_SECONDS:
            measured = now
            if _holds_more(process.pid, settings.max_job_bytes):
                raise LimitError(
                    f"The job took more than this server's limit of {format_bytes(settings.max_job_bytes)} of "
                    f"memory ({variable('max_job_bytes')}). Ask for less, or run it on your own machine."
                )


def _status(process: Any) -> int | None:
    with _starting:
        status: int | None = process.exitcode
    return status


def _family(pid: int | None) -> list[psutil.Process]:
    try:
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    except psutil.Error:
        return []


def _holds_more(pid: int, limit: int) -> bool:
    """Measured, since a limit on address space would break CUDA and thread pools.

    A search forks copies that share most of their pages. Counting those once is slower, so it comes second.
    """
    family, total = _family(pid), 0
    for member in family:
        with contextlib.suppress(psutil.Error):
            total += member.memory_info().rss
    for member in family[1:] if total > limit else ():
        with contextlib.suppress(psutil.Error):
            held = member.memory_full_info()
            total -= held.rss - held.uss
    return total > limit


def _run(pipe: Connection, scratch: str, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    os.setsid()  # a terminal's Ctrl-C is for the worker, which decides what becomes of the job
    with contextlib.suppress(OSError):  # short of memory, Linux then kills the job and not the worker
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.environ["TMPDIR"] = tempfile.tempdir = scratch  # a killed job cannot remove its own files
    threading.Thread(target=_die_with_worker, daemon=True).start()
    function(pipe.send, *arguments)


def _die_with_worker() -> None:
    if worker := multiprocessing.parent_process():
        wait([worker.sentinel])
        os.killpg(0, signal.SIGKILL)
