"""Runs one function on several real ranks of this machine, and leaves no process behind."""

import faulthandler
import os
import pickle
import re
import signal
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardplan import processes
from shardplan.errors import ShardplanError

Result = TypeVar("Result")

_LIBRARY_FRAME = re.compile(r"/(torch|multiprocessing|shardplan/runtime)/|<string>|<frozen")
_GRACE_SECONDS = 0.3  # for the first failure's cause to arrive, when its victims report sooner
_JOIN_TIMEOUT = timedelta(minutes=10)  # as torchrun waits for the other hosts


class RankError(ShardplanError):
    """A rank raised, died or ran out of time. The message starts with the one that failed first."""


@dataclass(frozen=True)
class Rendezvous:
    """Joins the ranks of several hosts, each with as many. Host 0 listens at the address."""

    address: str
    port: int
    hosts: int
    index: int


@dataclass(frozen=True)
class RankJob:
    """What all ranks of one host run."""

    call: bytes
    """A function and its arguments, pickled, so that a rank can report a failure to load them."""
    ranks: int
    backend: str
    folder: Path
    rendezvous: Rendezvous | None

    def place(self, local_rank: int) -> tuple[int, int]:
        """The global rank and the world size."""
        if self.rendezvous is None:
            return local_rank, self.ranks
        return self.rendezvous.index * self.ranks + local_rank, self.rendezvous.hosts * self.ranks


def run_on_ranks(
    function: Callable[..., Result],
    ranks: int,
    *args: Any,
    timeout: float = 120.0,
    backend: str = "gloo",
    preload: Sequence[str] = (),
    rendezvous: Rendezvous | None = None,
) -> list[Result]:
    """Each local rank's `function(*args)`, in an initialised process group. `function` must be importable."""
    processes.preload([__name__, *preload])  # Torch is imported once, not once a rank.
    with (
        tempfile.TemporaryDirectory(prefix="shardplan-ranks-") as folder,
        processes.Supervisor() as supervisor,
    ):
        job = RankJob(pickle.dumps((function, args)), ranks, backend, Path(folder), rendezvous)
        children = {rank: supervisor.from_fork_server(run_rank, job, rank) for rank in range(ranks)}
        return collect_results(children, job.folder, timeout, _describe_death)


def _describe_death(rank: int, child: processes.Child) -> str:
    return f"Rank {rank} failed. It ended with status {child.status()} and no result."


def collect_results(
    children: dict[int, processes.Child],
    folder: Path,
    timeout: float,
    describe_death: Callable[[int, processes.Child], str],
) -> list[Any]:
    """The result of each rank. If any fails, the first failure leads the error: the others only lost their peer."""
    deadline = time.monotonic() + timeout
    waiting = {child: rank for rank, child in children.items()}
    results: dict[int, Any] = {}
    failures: list[tuple[float, str]] = []
    while waiting and (answered := processes.ready(waiting, deadline - time.monotonic())):
        for child in answered:
            rank = waiting.pop(child)
            try:
                failed_at, results[rank] = child.receive()
                if failed_at is not None:
                    failures.append((failed_at, f"Rank {rank} failed. {results[rank]}"))
            except processes.CrashError:
                failures.append((0.0, describe_death(rank, child)))
        if failures:
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    if failures:
        first, *later = (text for _, text in sorted(failures))
        raise RankError("\n".join([first, *(f"Then: {text.splitlines()[0][:200]}" for text in later[:3])]))
    if waiting:
        raise RankError(f"The ranks did not finish in {timeout:g} s.\n{_stacks(waiting, folder)}")
    return [results[rank] for rank in children]


def stack_file(folder: Path, pid: int) -> Path:
    """Exists once the rank has started. On SIGUSR1 the rank writes its stack there."""
    return folder / f"{pid}.stack"


def _stacks(ranks: dict[processes.Child, int], folder: Path) -> str:
    """Where each rank is, the odd one out first: the rest are usually waiting for it."""
    for child in ranks:
        with suppress(ProcessLookupError):
            if stack_file(folder, child.pid).exists():
                os.kill(child.pid, signal.SIGUSR1)
    time.sleep(_GRACE_SECONDS)
    places = defaultdict(list)
    for child, rank in ranks.items():
        dump = stack_file(folder, child.pid)
        frames = dump.read_text().splitlines()[1:] if dump.exists() else []
        frames = [frame for frame in frames if not _LIBRARY_FRAME.search(frame)][:3] or frames[:3]
        places["\n".join(frames) or "  still starting"].append(rank)
    ordered = sorted(places.items(), key=lambda item: len(item[1]))
    return "\n".join(f"Rank {', '.join(map(str, there))}:\n{place}" for place, there in ordered)


def run_rank(channel: Connection, job: RankJob, local_rank: int) -> None:
    """The life of one rank's process: it joins the process group, makes the call, and sends how that went."""
    with stack_file(job.folder, os.getpid()).open("w") as stack:
        faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
        try:
            os.environ.update(LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE=str(job.ranks))
            torch.set_num_threads(1)
            if job.backend == "nccl":
                torch.cuda.set_device(local_rank)
            function, args = pickle.loads(job.call)
            _join(job, *job.place(local_rank))
            report = pickle.dumps((None, function(*args)))
        except BaseException as error:
            report = pickle.dumps((time.time(), f"{type(error).__name__}: {error}\n{traceback.format_exc()}"))
        sys.stdout.flush()
        channel.send_bytes(report)  # plain pickle: the channel's own would pass tensors as shared memory
        # Leaving now would close sockets that slower ranks still read from.
        processes.end_with_parent(channel)


def _join(job: RankJob, rank: int, world_size: int) -> None:
    if (meeting := job.rendezvous) is None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        dist.init_process_group(job.backend, f"file://{job.folder}/store", rank=rank, world_size=world_size)
        return
    store = dist.TCPStore(meeting.address, meeting.port, world_size, rank == 0, _JOIN_TIMEOUT)  # type: ignore[attr-defined]
    dist.init_process_group(job.backend, store=store, rank=rank, world_size=world_size)
