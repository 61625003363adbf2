"""What one expert computes from one row: a small graph, which an `experts` node holds as text.

    up: e f d; down: e d f; a = linear(rows, up); b = gelu(a); c = mul(b, score); y = linear(c, down)

It declares the node's weights in order, each with its factors, and then lists steps. The last step is the result.
`rows` is a token's vector, and `score` the router's weight for this choice.
"""

import ast
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

ROWS, SCORE = "rows", "score"
EXPERT, WIDTH, FEATURES, LANES = "e", "f", "d", "p"
INTERLEAVED = f"({WIDTH} {LANES})"
"""The width of gate and up together, where they alternate."""
MAX_WEIGHTS, MAX_STEPS = 32, 256
Terms = tuple[str, ...]

_TERM = re.compile(rf"{re.escape(INTERLEAVED)}|[a-z]\w*", re.ASCII)
_NUMBERS = {"inf": math.inf, "nan": math.nan}


class BodyOp(StrEnum):
    """The steps that are not elementwise ATen operators."""

    LINEAR = "linear"
    """The product with the row's expert's matrix."""
    PICK = "pick"
    """The row's expert's part of a weight, such as its bias."""
    LANE = "lane"
    """Every second element, from the first or the second."""
    SUM = "sum"
    MEAN = "mean"
    """Both reduce a row to one number."""
    TO = "to"
    """Converts to `dtype='float32'`, or else to the type of the rows."""
    FULL = "full"


_LINEAR = ("add", "mul", BodyOp.LINEAR, BodyOp.TO)
"""A pending sum can pass through these."""


class Step(NamedTuple):
    name: str
    op: str
    args: tuple[Any, ...]
    """Names of values, numbers and None, in the order of the operator's schema."""
    attrs: tuple[tuple[str, Any], ...] = ()

    @property
    def operands(self) -> list[str]:
        return [arg for arg in self.args if isinstance(arg, str)]

    def __str__(self) -> str:
        given = [*map(str, self.args), *(f"{key}={value!r}" for key, value in self.attrs)]
        return f"{self.name} = {self.op}({', '.join(given)})"


class Extent(NamedTuple):
    width: str
    """The factor of its last dimension, or nothing for a single number."""
    by_row: bool


@dataclass(frozen=True, eq=False)
class ExpertBody:
    weights: Mapping[str, Terms]
    steps: tuple[Step, ...]

    def __str__(self) -> str:
        declared = (f"{name}: {' '.join(terms)}".rstrip() for name, terms in self.weights.items())
        return "; ".join([*declared, *map(str, self.steps)])

    @property
    def result(self) -> str:
        return self.steps[-1].name

    @cached_property
    def products(self) -> list[Step]:
        return [step for step in self.steps if step.op == BodyOp.LINEAR]

    @cached_property
    def readers(self) -> Counter[str]:
        return Counter(name for step in self.steps for name in step.operands)

    @cached_property
    def extents(self) -> dict[str, Extent]:
        """Of all values, and of the weights that the experts share. Raises ValueError if they disagree."""
        found = {ROWS: Extent(FEATURES, True), SCORE: Extent("", True)}
        for name, terms in self.weights.items():
            if name in found or len(terms) > (3 if terms[:1] == (EXPERT,) else 1) or EXPERT in terms[1:]:
                raise ValueError(f"its body cannot have the weight '{name}: {' '.join(terms)}'")
            if EXPERT not in terms:
                found[name] = Extent("".join(terms), False)
        for step in self.steps:
            if step.name in found or step.name in self.weights or not (extent := self._extent(step, found)):
                raise ValueError(f"the step '{step}' of its body does not fit what it reads")
            found[step.name] = extent
        if not self.steps or found[self.result] != found[ROWS]:
            raise ValueError("its body must end in a vector like the token's")
        return found

    def _extent(self, step: Step, known: Mapping[str, Extent]) -> Extent | None:
        given = [known.get(name) for name in step.operands]
        stacked = self.weights.get(step.operands[-1], ()) if given and not given[-1] else ()
        if step.op == BodyOp.LINEAR:
            fits = len(step.args) == len(given) == 2 and len(stacked) == 3 and given[0] == (stacked[2], True)
            return Extent(stacked[1], True) if fits else None
        if step.op == BodyOp.PICK:
            return Extent("".join(stacked[1:]), True) if len(step.args) == 1 <= len(stacked) < 3 else None
        extents = [each for each in given if each]
        widths, by_row = {each.width for each in extents} - {""}, any(each.by_row for each in extents)
        if len(extents) < len(given) or len(widths) > 1 or bool(given) == (step.op == BodyOp.FULL):
            return None
        if step.op == BodyOp.LANE:
            return (
                Extent(WIDTH, by_row) if widths == {INTERLEAVED} and step.args[1:] in ((0,), (1,)) else None
            )
        if step.op in (BodyOp.SUM, BodyOp.MEAN):
            return Extent("", by_row) if widths and len(step.args) == 1 else None
        return Extent("".join(widths), by_row)

    @cached_property
    def added_once(self) -> frozenset[str] | None:
        """If ranks that each have a part of the inner width can sum their results: the biases that only one adds."""
        pending, once, steps = set[str](), set[str](), {step.name: step for step in self.steps}
        for step in self.steps:
            inner = [name for name in step.operands[:1] if name in self.extents and self._is_inner(name)]
            plain = [arg for arg in step.args if arg not in pending]
            if inner and not self._is_inner(step.name):
                if step.op != BodyOp.LINEAR:
                    return None
            elif len(plain) == len(step.args):
                continue
            elif self._is_inner(step.name) or step.op not in _LINEAR or (step.op == "mul" and not plain):
                return None
            elif step.op == "add" and plain:
                bias = plain[0]
                while self.readers[bias] == 1 and bias in steps and steps[bias].op in ("mul", BodyOp.PICK):
                    bias = steps[bias].args[0]
                if self.readers[bias] != 1 or bias not in self.weights:
                    return None
                once.add(bias)
            pending.add(step.name)
        return frozenset(once) if self.result in pending else None

    def _is_inner(self, name: str) -> bool:
        return self.extents[name].width in (WIDTH, INTERLEAVED)

    def downstream(self, starts: set[str]) -> set[str]:
        """These names, and those of the steps that can pass them a gradient."""
        found = set(starts)
        for step in self.steps:
            if step.op != "detach" and not found.isdisjoint(step.operands):
                found.add(step.name)
        return found


class BodyWriter:
    """Collects a body's weights and steps. A step that is asked for twice is made once."""

    def __init__(self, weights: Mapping[str, Terms]) -> None:
        self.weights = dict(weights)
        self._steps: dict[str, Step] = {}

    def add(self, op: str, *args: Any, **attrs: Any) -> str:
        step = Step(f"v{len(self._steps) + 1}", str(op), args, tuple(attrs.items()))
        return self._steps.setdefault(repr(step[1:]), step).name

    def body(self) -> ExpertBody:
        """Its result is the step that was made last."""
        return read_body(str(ExpertBody(self.weights, tuple(self._steps.values()))))


@lru_cache(maxsize=256)
def read_body(text: str) -> ExpertBody:
    """Raises ValueError for a text that is no body."""
    weights, steps, parts = {}, [], [part.strip() for part in text.split(";")]
    if len(parts) > MAX_STEPS or max(map(len, parts)) > MAX_STEPS:
        raise ValueError(f"its body may have {MAX_STEPS} parts, each of {MAX_STEPS} characters")
    for part in parts:
        name, colon, terms = part.partition(":")
        if colon and name.isidentifier() and name not in weights and not _TERM.sub("", terms).strip():
            weights[name] = tuple(_TERM.findall(terms))
        else:
            steps.append(_read_step(part))
    up, down, *_ = *weights.values(), None, None
    if up not in ((EXPERT, WIDTH, FEATURES), (EXPERT, INTERLEAVED, FEATURES)) or down != (
        EXPERT,
        FEATURES,
        WIDTH,
    ):
        raise ValueError("its body must begin with 'up: e f d; down: e d f'")
    body = ExpertBody(weights, tuple(steps))
    if len(weights) > MAX_WEIGHTS or not body.extents:
        raise ValueError(f"its body may have {MAX_WEIGHTS} weights")
    return body


def _read_step(text: str) -> Step:
    try:
        match ast.parse(text).body:
            case [ast.Assign([ast.Name(name)], ast.Call(ast.Name(op), args, keywords))]:
                attrs = tuple((str(each.arg), _read_value(each.value)) for each in keywords)
                return Step(name, op, tuple(map(_read_value, args)), attrs)
    except (SyntaxError, TypeError, ValueError):
        pass
    raise ValueError(f"'{text}' in its body is neither 'NAME: FACTORS' nor 'NAME = OPERATOR(ARGUMENTS)'")


def _read_value(value: ast.expr) -> Any:
    match value:
        case ast.Name(name):
            return _NUMBERS.get(name, name)
        case ast.UnaryOp(ast.USub(), operand):
            return -_read_value(operand)
        case ast.Constant(int() | float() | str() | None as constant):
            return constant
    raise ValueError("it is no name, number or text")
