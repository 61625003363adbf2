"""Starts ranks with torchrun, and ends them all when one raises, dies or hangs."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from shardplan.runtime.local_ranks import RankError, Rendezvous, whereabouts


def run_case(
    case: Mapping[str, Any],
    ranks: int,
    backend: str,
    imports: Sequence[str],
    timeout: float,
    rendezvous: Rendezvous | None,
) -> dict[str, Any]:
    """The ranks' report. `ranks` is the number on this host."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("TORCHELASTIC_")}
    environment["OMP_NUM_THREADS"] = "1"
    if rendezvous is None:
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    else:
        meeting = [f"--nnodes={rendezvous.hosts}", f"--node-rank={rendezvous.index}"]
        meeting += [f"--master-addr={rendezvous.address}", f"--master-port={rendezvous.port}"]
    with tempfile.TemporaryDirectory(prefix="shardplan-validate-") as name:
        folder = Path(name)
        torch.save(dict(case), folder / "case.pt")
        (folder / "job.json").write_text(json.dumps({"backend": backend, "imports": list(imports)}))
        command = [sys.executable, "-m", "torch.distributed.run", *meeting, f"--nproc-per-node={ranks}"]
        command += [f"--log-dir={folder}", "-m", "shardplan.validation.ranks", name]
        with open(folder / "alive", "w") as alive, open(folder / "log", "w") as log:
            fcntl.flock(alive, fcntl.LOCK_EX)
            torchrun = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            try:
                torchrun.wait(timeout)
            except subprocess.TimeoutExpired:
                stuck = whereabouts(_pids(folder), folder)
                raise RankError(f"The ranks did not finish in {timeout:g} s.\n{stuck}") from None
            finally:
                _end(torchrun, folder)
        reports = list(folder.glob("[0-9]*.json"))
        if len(reports) < ranks:
            raise RankError(_failure(folder))
        report: dict[str, Any] = json.loads(reports[0].read_text())
        return report


def _pids(folder: Path) -> dict[int, int]:
    return {int(file.stem): int(text) for file in sorted(folder.glob("*.pid")) if (text := file.read_text())}


def _end(torchrun: "subprocess.Popen[bytes]", folder: Path) -> None:
    """While torchrun lives, its ranks' ids are still theirs."""
    if torchrun.poll() is not None:
        return
    for pid in _pids(folder).values():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    torchrun.terminate()
    try:
        torchrun.wait(10)
    except subprocess.TimeoutExpired:
        torchrun.kill()
        torchrun.wait()


def _failure(folder: Path) -> str:
    """The rank that failed first comes first: the others only lost their peer."""
    failures = []
    for rank, pid in _pids(folder).items():
        if (file := folder / f"{rank}.error").exists():
            when, _, text = file.read_text().partition("\n")
            failures.append((float(when or "inf"), f"Rank {rank} failed. {text}"))
        elif not (folder / f"{pid}.stack").read_text():  # torchrun's SIGTERM would have left a stack
            failures.append((0.0, f"Rank {rank} died without an error: it exited, or was killed."))
    if not failures:
        return (
            "The ranks did not start or were ended from outside:\n"
            + (folder / "log").read_text(errors="replace")[-2000:]
        )
    first, *later = (text for _, text in sorted(failures))
    return "\n".join([first, *(f"Then: {text.splitlines()[0][:200]}" for text in later[:3])])
