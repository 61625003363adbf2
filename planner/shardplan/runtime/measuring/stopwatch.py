"""Times a call on all ranks at once, as in training, where they share cores, power and network cards."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

_ROUNDS, _MOST_CALLS = 3, 500


@dataclass(frozen=True)
class Stopwatch:
    """Every rank gets the same times, so all may decide by them what to run next."""

    device: torch.device
    round_seconds: float

    def seconds(self, call: Callable[[], object]) -> float:
        """Returns one call's time in the median round, after calls that warm up the allocator."""
        self._round(call, 2)
        once = self._round(call, 1)
        calls = min(math.ceil(self.round_seconds / once), _MOST_CALLS)
        rounds = [once] if calls == 1 else []
        rounds += [self._round(call, calls) for _ in range(_ROUNDS - len(rounds))]
        return statistics.median(rounds)

    def is_long(self, seconds: float) -> bool:
        """Whether a larger size would only take more time."""
        return seconds > self.round_seconds

    def _round(self, call: Callable[[], object], calls: int) -> float:
        self._slowest(0)
        started = time.perf_counter()
        for _ in range(calls):
            call()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return self._slowest(time.perf_counter() - started) / calls

    def _slowest(self, seconds: float) -> float:
        """Returns the largest time of all ranks, and so is also a barrier."""
        everyone = torch.tensor([seconds], device=self.device)
        dist.all_reduce(everyone, dist.ReduceOp.MAX)
        return everyone.item()
