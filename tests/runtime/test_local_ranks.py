"""One rank dies and the rest wait: the run ends, names that rank first, and leaves no process."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from shardplan.resharding import reshard
from shardplan.runtime import RankError, redistribute
from tests.ranks import on_ranks


def fail_before_the_gather(how, folder):
    (folder / str(os.getpid())).touch()
    dist.barrier()
    if dist.get_rank() == 2:
        if how == "raises":
            raise ValueError("its own error")
        if how == "exits":
            os._exit(7)
        time.sleep(600)
    redistribute(torch.zeros(2, 8), reshard((8, 8), 4, "S0,R", "R,R"))


@pytest.mark.parametrize(
    ("how", "timeout", "message"),
    [
        ("raises", 120, "^Rank 2 failed. ValueError: its own error"),
        ("exits", 120, "^Rank 2 failed. It ended with status 7"),
        ("sleeps", 5, r"^The ranks did not finish in 5 s.\nRank 2:\n.*fail_before_the_gather"),
    ],
)
def test_one_rank_fails(tmp_path, how, timeout, message):
    on_ranks(dist.get_rank, 1)  # Loading torch must not count against the timeout.
    with pytest.raises(RankError, match=message):
        on_ranks(fail_before_the_gather, 4, how, tmp_path, timeout=timeout)
    pids = [int(file.name) for file in tmp_path.iterdir()]
    assert len(pids) == 4
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
