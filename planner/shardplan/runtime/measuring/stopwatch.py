"""Times a call on all ranks at once, as in training, where they share cores, power and network cards."""

import math
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

_MOST_CALLS = 500


class Stopwatch:
    """Every rank gets the same times, so all may decide by them what to run next."""

    def __init__(self, device: torch.device, round_seconds: float) -> None:
        self.device, self.round_seconds = device, round_seconds
        self._factors = torch.ones(64, 768), torch.ones(768, 768)
        self._off_the_clock = 0.0

    def cool(self, *_: object) -> None:
        """On a CPU, runs a product off the clock.

        In a step, products push the host's code out of the caches, and the ranks drift apart. So what comes between
        them takes several times as long as it does in a loop.
        """
        if self.device.type == "cpu":
            started = time.perf_counter()
            torch.mm(*self._factors)
            self._off_the_clock += time.perf_counter() - started

    def seconds(self, call: Callable[[], object]) -> float:
        """Returns one call's mean time in a round, after calls that warm up the allocator."""
        self._round(call, 2)
        once = self._round(call, 1)
        calls = min(math.ceil(self.round_seconds / once), _MOST_CALLS)
        return once if calls == 1 else self._round(call, calls)

    def is_long(self, seconds: float) -> bool:
        """Whether a larger size would only take more time."""
        return seconds > self.round_seconds

    def _round(self, call: Callable[[], object], calls: int) -> float:
        self._slowest(0)
        started, self._off_the_clock = time.perf_counter(), 0.0
        for _ in range(calls):
            call()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return self._slowest(time.perf_counter() - started - self._off_the_clock) / calls

    def _slowest(self, seconds: float) -> float:
        """Returns the largest time of all ranks, and so is also a barrier."""
        everyone = torch.tensor([seconds], device=self.device)
        dist.all_reduce(everyone, dist.ReduceOp.MAX)
        return everyone.item()
