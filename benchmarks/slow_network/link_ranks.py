"""Ranks on the link's two hosts that stay alive from one call to the next."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.slow_network.link import slow_link
from shardplan.runtime.devices import local_device
from shardplan.runtime.local_ranks import RankError


class LinkRanks(contextlib.AbstractContextManager):
    """A call that fails ends the ranks, and the next call starts new ones."""

    def __init__(self, link, per_host=1):
        self.link, self.per_host = link, per_host
        self._channels, self._running = [], contextlib.ExitStack()

    def call(self, function, *args, timeout=180):
        """Runs an importable function on all ranks, and returns rank 0's result."""
        if not self._channels:
            self._start()
        try:
            for channel in self._channels:
                channel.send_bytes(pickle.dumps((function, args)))
            results = {}
            while waiting := [channel for channel in self._channels if channel not in results]:
                if not (answered := wait(waiting, timeout)):
                    raise RankError(f"The ranks did not finish in {timeout} s.")
                failure, results[answered[0]] = pickle.loads(answered[0].recv_bytes())
                if failure:
                    raise RankError(failure)
        except (EOFError, ConnectionError, RankError) as error:
            self._errors.seek(0)
            cause = error if isinstance(error, RankError) else f"A rank died.\n{self._errors.read()[-3000:]}"
            self.close()
            raise RankError(str(cause)) from None
        return results[self._channels[0]]

    def _start(self):
        folder, world = Path(self._running.enter_context(tempfile.TemporaryDirectory())), 2 * self.per_host
        self._errors = self._running.enter_context((folder / "errors").open("a+"))
        for rank in range(world):
            ours, theirs = multiprocessing.Pipe()
            arguments = ["-m", __name__, theirs.fileno(), folder / "store", rank, world]
            with theirs:
                process = self.link.start(
                    rank // self.per_host, arguments, stderr=self._errors, pass_fds=[theirs.fileno()]
                )
            self._channels.append(self._running.enter_context(ours))
            self._running.callback(process.wait)
            self._running.callback(process.kill)

    def close(self):
        self._running.close()
        self._channels = []

    def __exit__(self, *_):
        self.close()


@contextlib.contextmanager
def calibrated(megabits, folder):
    """Makes a link, and gives its two ranks and its cluster file. A file that `folder` already has is reused."""
    cluster = Path(folder, f"{megabits}-megabits.yaml").resolve()
    with slow_link(megabits * 1e6) as link, LinkRanks(link) as ranks:
        if not cluster.exists():
            link.torchrun("-m", "shardplan_service", "calibrate", "-o", cluster, ranks=1)
        print(f"\nThe link of {megabits:,} Mbit/s, as calibrated:\n{cluster.read_text()}", flush=True)
        yield ranks, cluster


def _serve(channel, store, rank, world):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world)
    local_device()  # tunes malloc for the whole process, so torch's own ways gain from it too
    while True:
        try:
            request = channel.recv_bytes()
        except EOFError:
            os._exit(0)
        try:
            function, args = pickle.loads(request)
            gc.collect()
            gc.freeze()  # or each collection would walk through all that torch has imported
            answer = None, function(*args)
        except Exception as error:
            answer = f"{type(error).__name__}: {error}\nOn rank {rank}: {traceback.format_exc()}", None
        channel.send_bytes(pickle.dumps(answer))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
