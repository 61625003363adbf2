"""Factor rules: which dimensions of an operator's operands and result run together.

In `"... k, n k -> ... n"` each letter is a factor. Splitting a factor over a mesh axis shards every tensor
that has it. A factor that the result lacks is summed over, unless the rule says that it stays whole.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from shardplan.graph.nodes import Call
from shardplan.graph.sizes import Shape

Dims = tuple[tuple[str, ...], ...]
"""For each dimension of a tensor its factors, outermost first. One that is broadcast or whole has none."""
QUERIES, KEYS = "s", "t"
"""Attention's factors for the positions of its queries and of its keys."""


@dataclass(frozen=True, slots=True)
class Factoring:
    operands: tuple[Dims | None, ...]
    result: Dims
    sizes: Mapping[str, int]
    whole: frozenset[str] = frozenset()
    """Factors that no strategy may split."""
    inner: frozenset[str] = frozenset()
    """Factors that the operator reduces with a collective of its own, so nothing is left pending."""
    loose: frozenset[str] = frozenset()
    """Factors that may cut their dimension anywhere, because the operator's local code copes."""
    routed: str | None = None
    """The factor of which each row needs only a few values, so that it can be sent to where those lie."""
    ring_length: int = 0
    """Attention's keys may be split with its queries, over a ring whose size divides this. With 0, never."""


Rule = Callable[[Call], Factoring]


def pattern(text: str, *, whole: str = "", inner: str = "") -> Rule:
    """A rule from its notation. `...` broadcasts, `(a b)` is one dimension of two factors."""
    left, arrow, right = text.partition("->")
    if not arrow:
        raise ValueError(f"the rule {text!r} has no '->'")
    *operands, result = [re.findall(r"\([^)]*\)|\.\.\.|\w+", part) for part in [*left.split(","), right]]

    if unknown := set(whole.split()) - set(re.findall(r"\w+", text)):
        raise ValueError(f"{text!r} has no factor '{min(unknown)}' to keep whole")

    def rule(call: Call) -> Factoring:
        if len(call.shapes) > len(operands):
            raise ValueError(f"it takes at most {len(operands)} inputs")
        named = [
            None if shape is None else _name_dims(terms, shape)
            for terms, shape in zip(operands, call.shapes, strict=False)
        ]
        made = _name_dims(result, call.shape)
        if not set().union(*made) <= {factor for dims in named if dims for dim in dims for factor in dim}:
            raise ValueError("an input is missing, or the result has a dimension that no input has")
        return measure(call, named, made, whole=whole.split(), inner=inner.split())

    return rule


def _name_dims(terms: list[str], shape: Shape) -> Dims:
    spare = len(shape) - len(terms) + terms.count("...")
    if spare < 0 or (spare and "..." not in terms):
        raise ValueError(f"{list(shape)} does not have the dimensions '{' '.join(terms)}'")
    dims: list[tuple[str, ...]] = []
    for term in terms:
        dims += _numbered(spare) if term == "..." else [tuple(term.strip("()").split())]
    return tuple(dims)


def _numbered(rank: int) -> Dims:
    """Factors counted from the last dimension, as broadcasting aligns them."""
    return tuple((f"#{rank - dim}",) for dim in range(rank))


def measure(
    call: Call,
    operands: Sequence[Dims | None],
    result: Dims,
    *,
    whole: Iterable[str] = (),
    inner: Iterable[str] = (),
) -> Factoring:
    """Reads the factors' sizes off the shapes, and raises ValueError if the shapes disagree."""
    tensors = zip([*operands, result], [*call.shapes, call.shape], strict=True)
    given = [(dims, shape) for dims, shape in tensors if dims is not None and shape is not None]
    places = [place for dims, shape in given for place in zip(dims, shape, strict=True)]
    sizes: dict[str, int] = {}
    for factors, size in sorted(places, key=lambda place: (len(place[0]), place[1] == 1)):
        unknown = [factor for factor in factors if factor not in sizes]
        known = math.prod(sizes.get(factor, 1) for factor in factors)
        if len(unknown) == 1 and known and size % known == 0:
            sizes[unknown[0]] = size // known
        elif unknown or (factors and size not in (1, known)):
            raise ValueError(f"a dimension of {size} meets one of {known}")

    def unbroadcast(dims: Dims, shape: Shape) -> Dims:
        return tuple(
            factors if size == math.prod(sizes[factor] for factor in factors) else ()
            for factors, size in zip(dims, shape, strict=True)
        )

    if unbroadcast(result, call.shape) != result:
        raise ValueError("the result's shape does not follow from the inputs'")
    named = tuple(
        None if dims is None or shape is None else unbroadcast(dims, shape)
        for dims, shape in zip(operands, call.shapes, strict=True)
    )
    return Factoring(named, result, sizes, frozenset(whole), frozenset(inner))


def broadcast(call: Call) -> Factoring:
    """Elementwise, with broadcasting; also a tensor made from nothing."""
    if any(shape is not None and len(shape) > len(call.shape) for shape in call.shapes):
        raise ValueError("an input has more dimensions than the result")
    return measure(call, [_numbered(len(shape or ())) for shape in call.shapes], _numbered(len(call.shape)))


def elementwise(call: Call) -> Factoring:
    """As `broadcast`, but the result is no larger than its inputs make it."""
    factoring = broadcast(call)
    if {factors for dims in factoring.operands if dims for factors in dims} < set(factoring.result):
        raise ValueError("the result's shape does not follow from the inputs'")
    return factoring


def opaque(call: Call) -> Factoring:
    """No factors at all: the operator runs replicated."""
    return except_dims(call, range(len(call.shape)))


def chosen_dims(call: Call, attr: str = "dim", default: int | None = None) -> list[int]:
    """The first operand's dimensions that an attribute names; all of them if it names none."""
    rank = len(call.operand(0))
    value = call.attrs.get(attr, default)
    dims = range(rank) if value in (None, ()) else value if isinstance(value, tuple) else [value]
    if any(not isinstance(dim, int) or not -max(rank, 1) <= dim < max(rank, 1) for dim in dims):
        raise ValueError(f"'{attr}' is {value!r}, which is not one of the input's {rank} dimensions")
    return sorted({dim % rank for dim in dims}) if rank else []


def except_dims(call: Call, dims: Iterable[int]) -> Factoring:
    """Dimensions run together from the left, except these, which stay whole and may change size."""
    whole, rank = set(dims), len(call.shape)
    result = tuple(() if dim in whole else (f"d{dim}",) for dim in range(rank))
    ranks = [len(shape or ()) for shape in call.shapes]
    return measure(call, [result if own == rank else ((),) * own for own in ranks], result)


def along(attr: str = "dim", default: int | None = None) -> Rule:
    """An operator that works along the dimensions named by an attribute, such as softmax."""

    def rule(call: Call) -> Factoring:
        if default is None and attr == "dim" and attr not in call.attrs:
            raise KeyError(attr)
        return except_dims(call, chosen_dims(call, attr, default))

    return rule
