"""A call that no graph can hold, put off until its operands have values: a module, a Function or a tensor's hook."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardplan.compat import pytree
from shardplan.compat.modules import tensor_tables
from shardplan.errors import InputError
from shardplan.frontend.recording.handles import Meta, RecordedSize
from shardplan.frontend.recording.opaque.snapshot import Snapshot
from shardplan.frontend.recording.tape import Mode

Dim = tuple[int, tuple[tuple[int, int], ...]]
"""A result's size: a number, plus the product of some operands' sizes, each given by slot and dimension."""


@dataclass(frozen=True)
class Made:
    """One tensor that a call returns."""

    shape: tuple[Dim, ...]
    dtype: torch.dtype
    requires_grad: bool

    def sizes(self, shapes: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
        return tuple(
            (math.prod(shapes[slot][dim] for slot, dim in factors) if factors else 0) + number
            for number, factors in self.shape
        )

    def meta(self, shapes: Sequence[Sequence[int]]) -> Meta:
        return Meta.dense(self.sizes(shapes), self.dtype, self.requires_grad)


@dataclass(frozen=True)
class Profile:
    """What probing found of a call."""

    results: tuple[Made, ...]
    structure: pytree.TreeSpec
    constants: tuple[Any, ...]
    """For each leaf of what it returns: `Tensor`, or the plain value."""
    split: tuple[int, ...]
    """If samples do not mix, the batch dimension of each operand and then of each result, or -1. Else empty."""
    additive: bool
    """Whether micro-batches give it the gradients of the whole batch."""
    backward_effects: bool
    """Whether its backward changes Python's state."""
    draws: bool
    costs: tuple[tuple[str, Any], ...]
    """As the attributes of its node; see `graph/ops/opaque_op.py`."""
    what: str = ""


class OpaqueCall:
    """A call that is put off. It keeps none of its operands: the tensors among the arguments, then a module's own."""

    def __init__(
        self, function: Any, args: Any, kwargs: Any, what: str, owner: Any, *, is_hook: bool = False
    ) -> None:
        self.what, self.function, self.owner, self.is_hook = what, function, owner, is_hook
        leaves, self._structure = pytree.tree_flatten((args, kwargs), is_leaf=lambda x: isinstance(x, Tensor))
        self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.given = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        """Emptied once the call is on the tape."""
        self._tables: list[tuple[dict[str, Any], str, int]] = []
        slots: dict[int, int] = {}
        for part in owner.modules() if isinstance(owner, nn.Module) else ():
            for table in tensor_tables(part):
                for key, tensor in table.items():
                    if tensor is not None:
                        if id(tensor) not in slots:
                            slots[id(tensor)] = len(self.given)
                            self.given.append(tensor)
                        self._tables.append((table, key, slots[id(tensor)]))
        self.sizes = [leaf for leaf in leaves if type(leaf) is RecordedSize]
        self.state = self.snapshot(contents=False)

    def snapshot(self, *, contents: bool) -> Snapshot:
        return Snapshot(self.owner, self._leaves, contents=contents)

    def run(self, operands: Sequence[Tensor], sizes: Sequence[int] | None = None) -> Any:
        tensors, numbers = iter(operands), iter(self.sizes if sizes is None else sizes)
        leaves = [
            next(tensors) if leaf is Tensor else int(next(numbers)) if type(leaf) is RecordedSize else leaf
            for leaf in self._leaves
        ]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        with self._holding(operands):
            return self.function(*args, **kwargs)

    def results(self, operands: Sequence[Tensor], profile: Profile, mode: Mode | None = None) -> list[Tensor]:
        """Runs it as it would have run in its place, whatever the rest of the forward pass has changed since."""
        with ExitStack() as stack:
            if not self.is_hook:
                stack.enter_context(self.state.rewound())
            if mode:
                stack.enter_context(mode.casting(operands[0].device.type))
                stack.enter_context(torch.set_grad_enabled(mode.grad and torch.is_grad_enabled()))
            leaves = pytree.tree_leaves(self.run(operands))
        tensors, shapes = [leaf for leaf in leaves if isinstance(leaf, Tensor)], [t.shape for t in operands]
        expected = [made.sizes(shapes) for made in profile.results]
        if constants_of(leaves) != profile.constants or [tuple(t.shape) for t in tensors] != expected:
            raise InputError(
                f"{self.what} returned the shapes {[list(t.shape) for t in tensors]}, where its probe gave "
                f"{[list(shape) for shape in expected]} or other plain values. What an opaque call returns may "
                "follow its arguments' sizes, but not their values: move the code that reads its result into it."
            )
        return tensors

    @contextmanager
    def _holding(self, operands: Sequence[Tensor]) -> Iterator[None]:
        before = [table[key] for table, key, _ in self._tables]
        for table, key, slot in self._tables:
            table[key] = operands[slot]
        try:
            yield
        finally:
            for (table, key, slot), tensor in zip(self._tables, before, strict=True):
                if table.get(key) is operands[slot]:  # else the call replaced it, which the probe must see
                    table[key] = tensor


def constants_of(leaves: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves)
