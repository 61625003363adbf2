"""Real gloo ranks on loopback for tests, and an oracle for what each should hold, in plain torch."""

import functools
import itertools
from collections.abc import Callable, Sequence
from multiprocessing import forkserver
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor

from shardplan.resharding import Layout
from shardplan.runtime.local_ranks import run_on_ranks

Result = TypeVar("Result")

COMBINE = {"sum": torch.add, "prod": torch.mul, "max": torch.maximum, "min": torch.minimum}
_WARM = forkserver.ForkServer()
"""The process's own preloads only what its first user asked for, and each rank would import the rest again."""


def on_ranks(function: Callable[..., Result], ranks: int, *args: Any, timeout: float = 300) -> list[Result]:
    """Each rank's result of a module-level function. A failed assertion on any rank fails the test."""
    with patch.multiple(
        forkserver,
        connect_to_new_process=_WARM.connect_to_new_process,
        set_forkserver_preload=_WARM.set_forkserver_preload,
    ):
        return run_on_ranks(function, ranks, *args, timeout=timeout, preload=["tests.warm"])


def all_coords(mesh_shape: Sequence[int]) -> list[tuple[int, ...]]:
    return list(itertools.product(*map(range, mesh_shape)))


def chunk_of(whole: Tensor, layout: Layout, mesh_shape: Sequence[int], coords: Sequence[int]) -> Tensor:
    """The slice that a layout names, by nested `torch.chunk`."""
    for dim, axes in enumerate(layout.dims):
        for axis in axes:
            chunks = whole.chunk(mesh_shape[axis], dim)
            whole = chunks[coords[axis]] if coords[axis] < len(chunks) else whole.narrow(dim, 0, 0)
    return whole


def settle(terms: dict[tuple[int, ...], Tensor], layout: Layout) -> dict[tuple[int, ...], Tensor]:
    """Every rank's tensor once the layout's pending reductions are done, from every rank's term."""
    for kind, axes in layout.pending:
        key = {at: tuple(c for axis, c in enumerate(at) if axis not in axes) for at in terms}
        done = {
            group: functools.reduce(COMBINE[kind], [terms[at] for at in terms if key[at] == group])
            for group in set(key.values())
        }
        terms = {at: done[key[at]] for at in terms}
    return terms
