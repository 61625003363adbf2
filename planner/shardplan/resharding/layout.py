"""Layouts, and their notation: `S01,R+sum2`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from shardplan.errors import InputError, suggestion

REDUCTIONS = ("sum", "prod", "max", "min")

Axes = tuple[int, ...]
Dims = tuple[Axes, ...]
Pending = tuple[tuple[str, Axes], ...]


@dataclass(frozen=True, slots=True)
class Layout:
    """Where a tensor's values are on a mesh.

    `dims` lists, for each tensor dimension, the mesh axes that split it, outermost first. `pending` lists
    reductions still to be done, in order: `R+sum0+max1` is the maximum over axis 1 of sums over axis 0.
    """

    dims: Dims
    pending: Pending = ()
    _hash: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.pending:
            object.__setattr__(self, "pending", normal_pending(self.pending))
        object.__setattr__(self, "_hash", hash((self.dims, self.pending)))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.dims, self.pending)  # Hashes of names differ between processes.

    def __str__(self) -> str:
        dims = ",".join(f"S{_digits(axes)}" if axes else "R" for axes in self.dims)
        return dims + "".join(f"+{kind}{_digits(axes)}" for kind, axes in self.pending)

    def __repr__(self) -> str:
        return f"Layout('{self}')"

    @staticmethod
    def parse(text: str, rank: int, axes: int) -> "Layout":
        """Read the layout of a tensor with `rank` dimensions on a mesh with `axes` axes."""
        if not isinstance(text, str):
            raise InputError(f"A layout is text, like 'S0,R', not a {type(text).__name__}.")
        if len(text) > 256:
            raise InputError(f"The layout is {len(text):,} characters long, and the limit is 256.")
        layout = _LayoutParser(text, axes).layout()
        if rank == 0 and layout.dims == ((),):  # An empty argument is awkward to type, so `R` serves too.
            return Layout((), layout.pending)
        if len(layout.dims) != rank:
            fitted = Layout((layout.dims + ((),) * rank)[:rank], layout.pending)
            raise InputError(
                f"The layout '{text}' is for a {len(layout.dims)}-d tensor, but this one has {rank} "
                f"dimension{'s' * (rank != 1)}. Give one entry for each, like '{fitted}'."
            )
        return layout

    @staticmethod
    def replicated(rank: int) -> "Layout":
        return Layout(((),) * rank)

    @property
    def sharded(self) -> Axes:
        """The axes that split some dimension, in rising order."""
        return tuple(sorted(axis for axes in self.dims for axis in axes))

    @property
    def partial(self) -> Axes:
        """The axes with a reduction of any kind pending, in rising order."""
        return tuple(sorted(axis for _, axes in self.pending for axis in axes))

    @property
    def summed(self) -> Axes:
        """The axes with a sum pending, in rising order."""
        return tuple(sorted(axis for kind, axes in self.pending if kind == "sum" for axis in axes))

    def with_sum(self, axes: Iterable[int]) -> "Layout":
        """The same splits, with a sum pending on exactly these axes and nothing else pending."""
        return Layout(self.dims, (("sum", tuple(axes)),))


def normal_pending(pending: Pending) -> Pending:
    """One spelling for one meaning: axes sorted, no empty group, neighbours of one kind merged."""
    groups: list[tuple[str, Axes]] = []
    for kind, axes in pending:
        if groups and groups[-1][0] == kind:
            axes = (*groups.pop()[1], *axes)
        if axes:
            groups.append((kind, tuple(sorted(axes))))
    return tuple(groups)


def _digits(axes: Axes) -> str:
    return "".join(map(str, axes))


class _LayoutParser:
    def __init__(self, text: str, mesh_axes: int) -> None:
        self.text, self.mesh_axes = text, mesh_axes
        self.at = 0
        self.used: set[int] = set()

    def layout(self) -> Layout:
        dims, pending = [], []
        if self.peek() not in ("", "+"):
            dims.append(self.entry())
            while self.take(","):
                dims.append(self.entry())
        while self.take("+"):
            pending.append((self.reduction(), self.axes()))
        if self.peek():
            self.fail("expected '+' or the end" if pending else "expected a comma, '+' or the end")
        return Layout(tuple(dims), tuple(pending))

    def entry(self) -> Axes:
        if self.take("R"):
            return ()
        if not self.take("S"):
            self.fail("expected R, or S and its mesh axes")
        return self.axes()

    def reduction(self) -> str:
        self.peek()
        word = re.split(r"[^a-z]", self.text[self.at :].lower())[0]
        if word not in REDUCTIONS:
            self.fail("expected sum, prod, max or min", suggestion(word, REDUCTIONS))
        self.at += len(word)
        return word

    def axes(self) -> Axes:
        found = []
        while (digit := self.peek()).isascii() and digit.isdigit():
            axis = int(digit)
            if axis >= self.mesh_axes:
                known = "only axis 0" if self.mesh_axes == 1 else f"axes 0 to {self.mesh_axes - 1}"
                self.fail(f"axis {axis} is not in the mesh, which has {known}")
            if axis in self.used:
                self.fail(
                    f"axis {axis} is used twice", " An axis splits one dimension or holds one reduction."
                )
            self.used.add(axis)
            found.append(axis)
            self.at += 1
        if not found:
            self.fail("expected the number of a mesh axis, such as 0")
        return tuple(found)

    def peek(self) -> str:
        while self.text[self.at : self.at + 1].isspace():
            self.at += 1
        return self.text[self.at : self.at + 1].upper()

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def fail(self, cause: str, advice: str = "") -> NoReturn:
        shown = "".join(c if c.isprintable() else " " for c in self.text)
        raise InputError(
            f"Bad layout at character {self.at + 1}: {cause}.{advice}\n  {shown}\n  {' ' * self.at}^"
        )
