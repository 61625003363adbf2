"""What an operator will return, found once for each kind of call by running it on fake tensors."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from shardplan.compat import pytree
from shardplan.compat.dispatch import FakeTensorMode, TorchDispatchMode
from shardplan.compat.tensors import version_of
from shardplan.frontend.noise import draws
from shardplan.frontend.recording.call_templates import decode
from shardplan.frontend.recording.handles import Meta
from shardplan.frontend.recording.tape import Mode
from shardplan.frontend.silence import quiet

CPU = torch.device("cpu")


@dataclass(frozen=True, slots=True)
class Result:
    meta: Meta
    view_of: int | None
    """The operand whose memory it shares."""
    is_operand: bool


@dataclass(frozen=True, slots=True)
class Inferred:
    results: tuple[Result | None, ...]
    structure: pytree.TreeSpec | None
    """The structure of what it returns, unless that is one tensor or nothing."""
    writes: tuple[tuple[int, Meta], ...]
    """The operands that it changes in place, as it leaves them."""
    saves: tuple[int, ...]
    """The operands whose memory its backward reads."""
    random: bool
    mode: Mode


class _NonLeaf(torch.autograd.Function):
    """A tensor with a gradient that may be written to."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, meta: Meta) -> Tensor:
        return torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device=CPU)


class _Watch(TorchDispatchMode):
    random = False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.random |= draws(function, args, kwargs or {})
        return function(*args, **(kwargs or {}))


@cache
def _fake_mode() -> FakeTensorMode:
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    mode.cache_enabled = False  # `infer` has its own
    return mode


@lru_cache(maxsize=1 << 14)
def infer(
    function: Any,
    template: Hashable,
    metas: tuple[Meta, ...],
    sizes: tuple[int, ...],
    numbers: tuple[float, ...],
    mode: Mode,
    half: torch.dtype | None,
) -> Inferred | Exception:
    """Runs a call on fake tensors. If the plan gave the weights a `half` type, operands that clash are autocast."""
    arguments = partial(decode, template, sizes=sizes, numbers=numbers, device=CPU)
    try:
        with quiet(), torch.inference_mode(False), torch.autocast("cpu", enabled=False), _fake_mode():
            return _run(function, arguments, metas, mode)
    except Exception as error:  # the model may pass anything
        if half and not mode.autocast:
            cast = infer(function, template, metas, sizes, numbers, Mode(mode.grad, half), None)
            if isinstance(cast, Inferred):
                return cast
        return error.with_traceback(None)


def _run(function: Any, arguments: Callable[[Any], Any], metas: Sequence[Meta], mode: Mode) -> Inferred:
    with torch.enable_grad():
        anchor = torch.empty(0, device=CPU, requires_grad=True)
        operands = [_NonLeaf.apply(anchor if m.requires_grad else anchor.detach(), m) for m in metas]  # type: ignore[no-untyped-call]
    args, kwargs = arguments(operands)
    versions = [version_of(operand) for operand in operands]
    saved: list[Any] = []
    with (
        torch.set_grad_enabled(mode.grad),
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.untyped_storage()), lambda t: t),
        mode.casting("cpu"),
        CPU,
        _Watch() as watch,  # type: ignore[no-untyped-call]
    ):
        returned = function(*args, **kwargs)
    leaves, structure = pytree.tree_flatten(returned)
    writes = tuple(
        (slot, Meta.of(operand))
        for slot, operand in enumerate(operands)
        if version_of(operand) != versions[slot] or Meta.of(operand) != metas[slot]
    )
    if not all(isinstance(leaf, Tensor | None) for leaf in leaves) or (returned is None and not writes):
        raise TypeError("it reads the values in a tensor")
    storages = [operand.untyped_storage() for operand in operands]

    def result(leaf: Tensor) -> Result:
        slot = next((at for at, storage in enumerate(storages) if storage is leaf.untyped_storage()), None)
        same, meta = slot is not None and leaf is operands[slot], Meta.of(leaf)
        return Result(meta if same or mode.grad else meta._replace(requires_grad=False), slot, same)

    results = tuple(None if leaf is None else result(leaf) for leaf in leaves)
    saves = tuple(slot for slot, storage in enumerate(storages) if any(storage is each for each in saved))
    return Inferred(results, None if structure.is_leaf() else structure, writes, saves, watch.random, mode)
