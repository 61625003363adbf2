"""DTensor's insides, gloo's threads, and the process group that moves nothing."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import _StridedShard

from shardplan.compat.patches import original
from shardplan.compat.tensors import NO_TORCH_FUNCTION, make_wrapper_subclass

StridedShard = _StridedShard
ITEM = torch.ops.aten._local_scalar_dense.default
"""The operator behind `item()`."""
_DISPATCHER = original(DTensor, "_op_dispatcher")
RANDOM_OPERATORS = original(_DISPATCHER, "_random_ops")


def local_shard(tensor: Any) -> Tensor:
    """Returns a DTensor's own shard, outside autograd, and a plain tensor as it is."""
    shard: Tensor = tensor._local_tensor if isinstance(tensor, DTensorWrapper | DTensor) else tensor
    return shard


def sharded_like(other: DTensor, local: Tensor) -> DTensor:
    """Returns a DTensor of the other's shape, type and placements. `from_local` takes twenty times as long."""
    return DTensor(local, other._spec, requires_grad=False)


class DTensorWrapper(Tensor):
    """A tensor that holds a DTensor, and has the attributes by which torch takes it for one."""

    _sharded: Any
    __torch_function__ = NO_TORCH_FUNCTION
    _local_tensor = property(lambda self: self._own_shard())

    def __init_subclass__(cls, *, is_parameter: bool = False) -> None:
        cls._is_param = is_parameter
        if is_parameter:
            cls._spec = property(lambda self: self._sharded._spec)  # type: ignore[attr-defined]

    @classmethod
    def around(cls, inner: Tensor, device: torch.device | None = None) -> Self:
        device = device or inner.device
        made: Self = make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype, device=device)
        made._sharded = inner
        return made

    def _own_shard(self) -> Any:
        return self._sharded._local_tensor


class _HandlerKey(threading.local):
    """Stands for an operator in DTensor's table of handlers, but not on a thread that is in `run_unhandled`.

    Taking the operator out of the table for that time would take it out for every thread.
    """

    is_bypassed = False

    def __init__(self, operator: Any) -> None:
        self._operator = operator

    def __hash__(self) -> int:
        return hash(self._operator)

    def __eq__(self, other: object) -> bool:
        return other is self._operator and not self.is_bypassed


_HANDLED: dict[Any, tuple[_HandlerKey, Any]] = {}
"""For each operator, its key and the handler that it had before, if any."""


def handle_operator(operator: Any, handler: Callable[[Any, Any, Any], Any]) -> None:
    """From now on, DTensor calls `handler(operator, args, kwargs)` in place of its own rule."""
    handlers = original(_DISPATCHER, "_custom_op_handlers")
    key, _ = _HANDLED.setdefault(operator, (_HandlerKey(operator), handlers.pop(operator, None)))
    handlers[key] = handler


def run_unhandled(operator: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operator that was given to `handle_operator` as DTensor would have before."""
    key, earlier = _HANDLED[operator]
    before, key.is_bypassed = key.is_bypassed, True
    try:
        return earlier(operator, args, kwargs) if earlier else operator(*args, **kwargs)
    finally:
        key.is_bypassed = before


@contextmanager
def fake_process_group(rank: int, ranks: int) -> Iterator[None]:
    """Makes this process one rank of a default group whose collectives return at once."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # slow to import

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


def keep_gloo_from_preempting() -> None:
    """On a rank that has one core, makes the socket threads of the groups so far wait their turn.

    Such a thread spins on a connection's lock. If it wakes while the rank's own thread holds that, and takes the core
    from it, a whole time slice is lost: milliseconds, for a message that takes a tenth of one.
    """
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) > 1:
        return
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # the thread has ended, or a sandbox forbids this
            if (thread / "comm").read_text().strip() == "gloo_tcp_loop":
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
