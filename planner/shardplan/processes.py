"""The one supervisor of child processes: it starts them, reads their messages, limits them and ends them.

Each child has a two-way channel to its parent, and ends when that closes. So no child outlives its parent, even
one that was killed. Ctrl-C reaches only the parent, which decides what becomes of its children.
"""

import gc
import math
import multiprocessing
import os
import select
import signal
import subprocess
import threading
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import IO, Any, Self

from shardplan.errors import ShardplanError

_TICK_SECONDS = 0.2
_EXIT_SECONDS = 10
_POLL_SECONDS = 0.002

_fork_server = multiprocessing.get_context("forkserver")
_reaping = threading.Lock()  # starting a process reaps the others, and two threads must not read one status
_open_channels: set[Connection] = set()
"""The parent's ends. A forked copy closes them, or it would keep its siblings alive."""


class CrashError(ShardplanError):
    """A child could not be started, or ended without an answer."""


class TimeLimitError(ShardplanError):
    """A child ran past its time limit."""


class MemoryLimitError(ShardplanError):
    """A child and its descendants hold more memory than their limit."""


@dataclass(frozen=True, eq=False)
class Child:
    pid: int
    channel: Connection
    status: Callable[[], int | None]
    """Gives the exit status, negative for a signal, or None while the child runs."""

    def send(self, message: Any) -> None:
        with suppress(OSError):  # the child has died, which `receive` reports
            self.channel.send(message)

    def receive(self) -> Any:
        try:
            return self.channel.recv()
        except (EOFError, OSError):
            status = self.wait(_EXIT_SECONDS) or 0
        if -status in set(signal.Signals):
            raise CrashError(f"its process was killed by {signal.Signals(-status).name}")
        raise CrashError(f"its process exited with {status}")

    def messages(self, seconds: float, max_bytes: float = math.inf) -> Iterator[Any]:
        """Yields each message, and None at each quiet tick, until the child crashes or passes a limit."""
        measured = time.monotonic()
        deadline = measured + seconds
        while (now := time.monotonic()) < deadline:
            if max_bytes < math.inf and now - measured >= _TICK_SECONDS:
                measured = now
                if self._holds_more(max_bytes):
                    raise MemoryLimitError(f"its process took more than {max_bytes:,} bytes")
            yield self.receive() if ready([self], min(deadline - now, _TICK_SECONDS)) else None
        raise TimeLimitError(f"its process ran for more than {seconds:g} s")

    def wait(self, seconds: float) -> int | None:
        for _ in range(round(seconds / _POLL_SECONDS)):
            if self.status() is not None:
                break
            time.sleep(_POLL_SECONDS)
        return self.status()

    def kill(self) -> None:
        """Kills the child and, if it leads a process group, all its descendants."""
        if self.status() is not None:  # its id may be another process's by now
            return
        with suppress(ProcessLookupError):
            if os.getpgid(self.pid) == self.pid:
                self._for_family(lambda member: member.kill())
            else:
                os.kill(self.pid, signal.SIGKILL)

    def cpu_seconds(self) -> float:
        return float(sum(self._for_family(lambda member: sum(member.cpu_times()[:2]))))

    def _holds_more(self, limit: float) -> bool:
        """Measures resident memory, since a limit on address space would break CUDA and thread pools.

        Forked copies share most of their pages. Counting those only once is slower, so it comes second.
        """

        def unshared_bytes(member: Any) -> Any:
            return member.memory_info().rss if member.pid == self.pid else member.memory_full_info().uss

        resident = sum(self._for_family(lambda member: member.memory_info().rss))
        return bool(resident > limit and sum(self._for_family(unshared_bytes)) > limit)

    def _for_family(self, function: Callable[[Any], Any]) -> list[Any]:
        """Calls `function` on the `psutil.Process` of the child, and then of each living descendant."""
        import psutil  # most searches never need it

        family, results = [], []
        with suppress(psutil.Error):
            family = [root := psutil.Process(self.pid), *root.children(recursive=True)]
        for member in family:
            with suppress(psutil.Error):
                results.append(function(member))
        return results


def ready(children: Collection[Child], seconds: float) -> list[Child]:
    """Waits until some of the children have sent a message or died, and returns those."""
    channels = wait([child.channel for child in children], max(seconds, 0))
    return [child for child in children if child.channel in channels]


def preload(modules: Sequence[str]) -> None:
    """Names the modules that the fork server imports once, so that its children start with them."""
    _fork_server.set_forkserver_preload(list(modules))


class Supervisor:
    """Starts children, and ends them all when its `with` block is left.

    With `grace_seconds`, they first have that long to end by themselves after their channels close.
    """

    def __init__(self, grace_seconds: float = 0) -> None:
        self.children: list[Child] = []
        self._grace_seconds = grace_seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for child in self.children:
            if self._grace_seconds:
                _close(child.channel)
                child.wait(self._grace_seconds)
            child.kill()
            _close(child.channel)
        for child in self.children:
            child.wait(_EXIT_SECONDS)

    def fork(self, function: Callable[[Connection], None]) -> Child:
        """Runs `function(channel)` in a copy of this process."""
        with _new_channel() as (ours, theirs):
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about other threads
                pid = os.fork()
            if pid == 0:
                _run_copy(function, theirs)
            return self._add(Child(pid, ours, _status_of_copy(pid)))

    def from_fork_server(self, function: Callable[..., None], *arguments: Any) -> Child:
        """Runs `function(channel, *arguments)` in a copy of a clean process, which has the preloaded modules."""
        with _new_channel() as (ours, theirs), _reaping:
            process = _fork_server.Process(target=_run_function, args=(theirs, function, arguments))
            process.start()
            return self._add(Child(process.pid or 0, ours, partial(_exit_code, process)))

    def run(
        self, command: Sequence[str], env: Mapping[str, str] | None = None, log: IO[Any] | None = None
    ) -> Child:
        """Runs a program whose standard input is the channel. It must end when that input does."""
        with _new_channel() as (ours, theirs):
            process = subprocess.Popen(
                command,
                env=env,
                stdin=theirs.fileno(),
                stdout=log or subprocess.DEVNULL,
                stderr=log,
                start_new_session=True,
            )
            return self._add(Child(process.pid, ours, process.poll))

    def _add(self, child: Child) -> Child:
        self.children.append(child)
        return child


def connect_to_parent() -> tuple[Connection, Any]:
    """For a program that `Supervisor.run` started: returns its channel and the parent's only message.

    From then on the program ends with its parent, and its standard input is empty.
    """
    channel = Connection(os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    message = channel.recv()
    _watch_parent(channel)
    return channel, message


def end_with_parent(channel: Connection) -> None:
    """Blocks until the channel closes, and then ends this process and any process group that it leads."""
    closing = select.poll()
    closing.register(channel, select.POLLHUP)  # so a message does not wake it
    closing.poll()
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _watch_parent(channel: Connection) -> None:
    threading.Thread(target=end_with_parent, args=(channel,), daemon=True).start()


@contextmanager
def _new_channel() -> Iterator[tuple[Connection, Connection]]:
    """Gives the parent's end and the child's, for the block that starts the child."""
    try:
        ours, theirs = Pipe()
        with theirs, ExitStack() as on_failure:
            on_failure.callback(_close, ours)
            _open_channels.add(ours)
            yield ours, theirs
            on_failure.pop_all()
    except (OSError, EOFError) as error:
        raise CrashError(f"its process could not be started ({error})") from error


def _close(channel: Connection) -> None:
    _open_channels.discard(channel)
    channel.close()


def _run_copy(function: Callable[[Connection], None], channel: Connection) -> None:
    """Never returns, so that the copy runs no clean-up of anything that it inherited."""
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        gc.freeze()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for inherited in list(_open_channels):
            _close(inherited)
        _watch_parent(channel)
        function(channel)
    finally:
        os._exit(0)


def _status_of_copy(pid: int) -> Callable[[], int | None]:
    code: int | None = None

    def status() -> int | None:
        nonlocal code
        try:
            if code is None and (ended := os.waitpid(pid, os.WNOHANG))[0]:
                code = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:  # the host program ignores SIGCHLD, so the status is lost
            code = 0
        return code

    return status


def _run_function(channel: Connection, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _watch_parent(channel)
    function(channel, *arguments)


def _exit_code(process: multiprocessing.process.BaseProcess) -> int | None:
    with _reaping:
        return process.exitcode
