"""Runs a validation's case on real ranks.

Each rank is a new interpreter. The fork server would import the caller's script again, and would not see changes to
its environment.
"""

import importlib
import json
import os
import pickle
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from shardplan.processes import Child, Supervisor, connect_to_parent
from shardplan.runtime.local_ranks import RankJob, Rendezvous, collect_results, run_rank, stack_file
from shardplan.validation.comparing import compare


def run_case(
    case: Mapping[str, Any],
    ranks: int,
    backend: str,
    imports: Sequence[str],
    timeout: float,
    rendezvous: Rendezvous | None,
) -> dict[str, Any]:
    """The ranks' report. `ranks` is the number on this host."""
    command = [sys.executable, "-u", "-c", f"from {__name__} import rank_main; rank_main()"]
    with (
        tempfile.TemporaryDirectory(prefix="shardplan-validate-") as name,
        open(Path(name, "log"), "w") as log,
        Supervisor() as supervisor,
    ):
        folder, children = Path(name), {}
        torch.save(dict(case), folder / "case.pt")
        job = RankJob(pickle.dumps((_compare, (folder / "case.pt",))), ranks, backend, folder, rendezvous)
        for local_rank in range(ranks):
            rank, world_size = job.place(local_rank)
            place = {"RANK": rank, "WORLD_SIZE": world_size, "LOCAL_RANK": local_rank, "OMP_NUM_THREADS": 1}
            environment = os.environ | {key: str(value) for key, value in place.items()}
            children[rank] = supervisor.run(command, environment, log)
            children[rank].send((job, local_rank, list(imports)))
        reports = collect_results(children, folder, timeout, partial(_describe_death, folder))
        report: dict[str, Any] = json.loads(reports[0])
        return report


def _describe_death(folder: Path, rank: int, child: Child) -> str:
    if stack_file(folder, child.pid).exists():
        return f"Rank {rank} died without an error: it exited, or was killed."
    output = (folder / "log").read_text(errors="replace")[-2000:]
    return f"The ranks did not start or were ended from outside:\n{output}"


def rank_main() -> None:
    channel, (job, local_rank, imports) = connect_to_parent()
    for name in imports:
        importlib.import_module(name)
    run_rank(channel, job, local_rank)


def _compare(case_file: Path) -> str:
    report = json.dumps(compare(torch.load(case_file, weights_only=True)))
    # A host ends its ranks once all have reported, so first wait until the other hosts no longer need them.
    with suppress(RuntimeError):
        dist.barrier()
    return report
