"""Runs one function on several real ranks of this machine, and leaves no process behind."""

import faulthandler
import multiprocessing
import os
import pickle
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardplan.errors import ShardplanError

Result = TypeVar("Result")

_LIBRARY_FRAME = re.compile(r"/(torch|multiprocessing|shardplan/runtime)/|<string>|<frozen")
_GRACE_SECONDS = 0.3  # for the first failure's cause to arrive, when its victims report sooner


class RankError(ShardplanError):
    """A rank raised, died or ran out of time. The message starts with the one that failed first."""


@dataclass(frozen=True)
class Rendezvous:
    """Joins the ranks of several hosts, each with as many. Host 0 listens at the address."""

    address: str
    port: int
    hosts: int
    index: int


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
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, *preload])  # Torch is imported once, not once a rank.
    job = pickle.dumps((function, args))
    processes: list[BaseProcess] = []
    pipes: list[Connection] = []
    with tempfile.TemporaryDirectory(prefix="shardplan-ranks-") as folder:
        try:
            for rank in range(ranks):
                reader, writer = context.Pipe(duplex=False)
                pipes.append(reader)
                with writer:
                    process = context.Process(
                        target=_rank,
                        args=(job, rank, ranks, backend, folder, writer, rendezvous),
                        daemon=True,
                    )
                    process.start()
                processes.append(process)
            return _collect(processes, pipes, Path(folder), timeout)
        finally:
            for started in processes:
                started.kill()
            for started in processes:
                started.join()
            for pipe in pipes:
                pipe.close()


def _collect(
    processes: Sequence[BaseProcess], pipes: list[Connection], folder: Path, timeout: float
) -> list[Any]:
    deadline = time.monotonic() + timeout
    waiting = dict(enumerate(pipes))
    results: dict[int, Any] = {}
    failures: list[tuple[float, str]] = []
    while waiting and (ready := wait(list(waiting.values()), max(0.0, deadline - time.monotonic()))):
        for rank in [rank for rank, pipe in waiting.items() if pipe in ready]:
            try:
                failed_at, value = pickle.loads(waiting.pop(rank).recv_bytes())
            except (EOFError, OSError):
                processes[rank].join(5)
                failed_at, value = 0.0, f"It ended with status {processes[rank].exitcode} and no result."
            if failed_at is None:
                results[rank] = value
            else:
                failures.append((failed_at, f"Rank {rank} failed. {value}"))
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    if failures:
        first, *later = (message for _, message in sorted(failures))
        raise RankError("\n".join([first, *(f"Then: {message.splitlines()[0]}" for message in later[:3])]))
    if waiting:
        stuck = {rank: processes[rank].pid or 0 for rank in waiting}
        raise RankError(f"The ranks did not finish in {timeout:g} s.\n{whereabouts(stuck, folder)}")
    return [results[rank] for rank in range(len(pipes))]


def whereabouts(pids: dict[int, int], folder: Path) -> str:
    """Where each rank is, the odd one out first: the rest are usually waiting for it."""
    for pid in pids.values():
        with suppress(ProcessLookupError):
            if (folder / f"{pid}.stack").exists():
                os.kill(pid, signal.SIGUSR1)
    time.sleep(_GRACE_SECONDS)
    places = defaultdict(list)
    for rank, pid in pids.items():
        dump = folder / f"{pid}.stack"
        frames = dump.read_text().splitlines()[1:] if dump.exists() else []
        frames = [frame for frame in frames if not _LIBRARY_FRAME.search(frame)][:3] or frames[:3]
        places["\n".join(frames) or "  still starting"].append(rank)
    ordered = sorted(places.items(), key=lambda item: len(item[1]))
    return "\n".join(f"Rank {', '.join(map(str, ranks))}:\n{place}" for place, ranks in ordered)


def _rank(
    job: bytes,
    rank: int,
    ranks: int,
    backend: str,
    folder: str,
    pipe: Connection,
    rendezvous: Rendezvous | None,
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The caller gets it too, and ends the ranks.
    threading.Thread(target=_end_with_caller, daemon=True).start()
    with open(f"{folder}/{os.getpid()}.stack", "w") as stack:
        faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
        try:
            os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks))
            torch.set_num_threads(1)
            if backend == "nccl":
                torch.cuda.set_device(rank)
            function, args = pickle.loads(job)
            _join(rank, ranks, backend, folder, rendezvous)
            report = pickle.dumps((None, function(*args)))
        except BaseException as error:
            report = pickle.dumps((time.time(), f"{type(error).__name__}: {error}\n{traceback.format_exc()}"))
        sys.stdout.flush()
        pipe.send_bytes(report)
        # Leaving now would close sockets that slower ranks still read from.
        _end_with_caller()


def _join(rank: int, ranks: int, backend: str, folder: str, rendezvous: Rendezvous | None) -> None:
    if rendezvous is None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks)
        return
    rank, ranks = rendezvous.index * ranks + rank, rendezvous.hosts * ranks
    store = dist.TCPStore(rendezvous.address, rendezvous.port, ranks, is_master=rank == 0)  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)


def _end_with_caller() -> None:
    if caller := multiprocessing.parent_process():
        caller.join()
        os._exit(1)
