"""Saved tensors that wait for backward in the host's memory.

On CUDA they are copied to pinned memory on a stream of their own. On a CPU it is a plain copy, which saves nothing.
"""

import weakref
from collections import defaultdict
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

from shardplan.runtime.executor.layers.saved_tensor_hooks import Remake

allocating_on_host = ContextVar("allocating_on_host", default=False)
"""Where device and host are one CPU, this tells whoever counts memory which is meant."""


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _start_copy(target: Tensor, source: Tensor, device: torch.device) -> None:
    if device.type != "cuda":
        target.copy_(source)
        return
    _side_stream(device).wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(_side_stream(device)):
        target.copy_(source, non_blocking=True)


def _wait_for_copies(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).wait_stream(_side_stream(device))


class _Storage:
    """The whole storage of a saved tensor, on the device or on the host."""

    def __init__(self, flat: Tensor) -> None:
        self._tensor, self._device = flat, flat.device
        self._is_away = self._is_arriving = False

    def leave(self) -> Tensor:
        """Returns the source of the copy, which must be held until that has ended."""
        source, token = self._tensor, allocating_on_host.set(True)
        try:
            self._tensor = torch.empty(
                source.shape, dtype=source.dtype, device="cpu", pin_memory=source.is_cuda
            )
        finally:
            allocating_on_host.reset(token)
        _start_copy(self._tensor, source, self._device)
        self._is_away = True
        return source

    def fetch(self) -> Tensor:
        """Returns the target of the copy, likewise."""
        if self._is_away:
            source = self._tensor  # torch itself keeps pinned memory until the copies from it have ended
            self._tensor = torch.empty(source.shape, dtype=source.dtype, device=self._device)
            _start_copy(self._tensor, source, self._device)
            self._is_away, self._is_arriving = False, True
        return self._tensor

    def arrived(self) -> None:
        self._is_arriving = False

    def get(self) -> Tensor:
        """Autograd may come for it before the program has fetched it."""
        self.fetch()
        if self._is_arriving:
            _wait_for_copies(self._device)
            self.arrived()
        return self._tensor


class HostCopies:
    """Those of one micro-batch in one chunk. A tensor that autograd has not saved is gone before it would leave."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._by_group = defaultdict[int, list[weakref.ref[_Storage]]](list)
        self._under_way: list[tuple[_Storage, Tensor]] = []

    def add(self, tensor: Tensor, group: int) -> Remake:
        """It will leave after this FSDP group's forward."""
        flat = tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
        self._by_group[group].append(weakref.ref(storage := _Storage(flat)))
        return Remake(flat, storage.get, once=False)

    def send(self, group: int) -> None:
        self._under_way += [(storage, storage.leave()) for storage in self._alive(group)]

    def fetch(self, group: int) -> None:
        self._under_way += [(storage, storage.fetch()) for storage in self._alive(group)]

    def wait(self) -> None:
        if self._under_way:
            _wait_for_copies(self._device)
        while self._under_way:
            self._under_way.pop()[0].arrived()

    def _alive(self, group: int) -> list[_Storage]:
        return [storage for reference in self._by_group.get(group, ()) if (storage := reference())]
