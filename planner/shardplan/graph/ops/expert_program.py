"""An expert's body as the kernels of a forward and a backward, with the lifetime of every tensor.

The runtime runs these lists, and the planner prices the same ones. Forward keeps only the rows and the results of
products, and backward makes the rest again.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache, reduce
from typing import Any, NamedTuple

from shardplan.graph.dtypes import FLOATING, promote
from shardplan.graph.nodes import Call
from shardplan.graph.ops.expert_body import ROWS, SCORE, BodyOp, ExpertBody, Step
from shardplan.graph.ops.experts_op import TOKENS, body_of, slots_of
from shardplan.graph.ops.factors import elementwise
from shardplan.graph.ops.operators import OPERATORS
from shardplan.graph.ops.work import OUTPUT

ARRIVED = "@arrived"
"""The gradient of the body's result."""


class BackwardOp(StrEnum):
    """The kernels that only a backward has."""

    LINEAR_BACK = "linear_back"
    """From a product's gradient and its matrix, its rows' gradient."""
    OUTER = "outer"
    """From a product's gradient and its rows, its matrix's gradient."""
    SUM_GROUPS = "sum_groups"
    """Sums each expert's rows."""
    SUM_ROWS = "sum_rows"
    EXPAND = "expand"
    INTERLEAVE = "interleave"
    SLOPE = "slope"
    """Runs an elementwise operator again under autograd, for one operand's gradient."""
    COLLECT = "collect"
    """Adds to the gradient of one of the node's weights."""
    RETURN = "return"
    """Sends the rows' gradient back to their tokens."""


VIEWS = (BodyOp.LANE, "detach")
PRODUCTS = (BodyOp.LINEAR, BackwardOp.LINEAR_BACK, BackwardOp.OUTER)
IN_PLACE = ("add", "mul")
"""These write into a given tensor, of any type."""
_PREDICATE_NAMES = "eq ne lt le gt ge isnan isinf isfinite logical_and logical_or logical_xor logical_not"
_PREDICATES = frozenset(_PREDICATE_NAMES.split())
_HANDS_BACK = (("add", 0), ("add", 1), ("sub", 0))
"""The operands whose gradient is the result's."""
_SLOPES = {
    "silu": ("silu_backward", 0, ()),
    "gelu": ("gelu_backward", 0, ()),
    "relu": ("threshold_backward", OUTPUT, (0,)),
    "sigmoid": ("sigmoid_backward", OUTPUT, ()),
    "tanh": ("tanh_backward", OUTPUT, ()),
}
"""Where ATen has a kernel for a backward, that spares a SLOPE: its name, what it reads, and its further arguments."""


class RowTensor(NamedTuple):
    width: str
    by_row: bool
    dtype: str
    weight: str = ""
    """If it has the shape of one of the weights, that one's name."""


class RowKernel(NamedTuple):
    step: Step
    into: str | None
    """The operand that its result overwrites."""
    frees: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class ExpertProgram:
    body: ExpertBody
    tensors: Mapping[str, RowTensor]
    forward: Sequence[RowKernel]
    result: str
    kept: tuple[str, ...]
    """What forward leaves for backward, beside the weights."""
    backward: Sequence[RowKernel]
    score_gradient: str | None


def is_elementwise(op: str) -> bool:
    row = OPERATORS.get(op)
    return bool(row and row.factors is elementwise and not row.random and (row.fuses or op == "detach"))


def check_steps(body: ExpertBody) -> None:
    for step in body.steps:
        if step.op not in list(BodyOp) and not is_elementwise(step.op):
            raise ValueError(f"the step '{step}' of its body is not elementwise")
        if step.op == BodyOp.TO and (len(step.args), step.attrs) not in (
            (1, ()),
            (1, (("dtype", "float32"),)),
        ):
            raise ValueError(
                f"the step '{step}' of its body can convert only to float32, or to the rows' type"
            )


def program_of(call: Call, needs: Sequence[bool]) -> ExpertProgram:
    """`needs` says which of the node's operands need a gradient."""
    return _program(body_of(call), call.dtypes, tuple(needs))


@lru_cache(maxsize=256)
def _program(body: ExpertBody, dtypes: tuple[str, ...], needs: tuple[bool, ...]) -> ExpertProgram:
    check_steps(body)
    forward = _Forward(body, dtypes)
    backward = _Backward(forward, {name for name, slot in slots_of(body).items() if needs[slot]})
    tensors, kept, score = forward.tensors, tuple(backward.kept), backward.score_gradient
    lasting = {*body.weights, *kept}
    return ExpertProgram(
        body,
        tensors,
        _with_lifetimes(forward.steps, tensors, {*lasting, forward.result}),
        forward.result,
        kept,
        _with_lifetimes(backward.steps, tensors, {*lasting, str(score)}),
        score,
    )


class _Forward:
    """The body's steps with their types, and with just those conversions that change one."""

    def __init__(self, body: ExpertBody, dtypes: tuple[str, ...]) -> None:
        self.body, self.steps, self._dtype = body, list[Step](), dtypes[TOKENS]
        self.tensors: dict[str, RowTensor] = {}
        for name, slot in slots_of(body).items():
            width, by_row = body.extents.get(name, ("", False))
            self.tensors[name] = RowTensor(width, by_row, dtypes[slot], name * (name in body.weights))
        same: dict[Any, str] = {}
        for step in body.steps:
            args = [same.get(arg, arg) for arg in step.args]
            if step.op == BodyOp.TO:
                same[step.name] = self._cast(args[0], dict(step.attrs).get("dtype", self._dtype))
                continue
            if step.op == BodyOp.LINEAR:
                args[0] = self._cast(args[0], self._dtype)
            self.steps.append(step := step._replace(args=tuple(args)))
            self.tensors[step.name] = RowTensor(*body.extents[step.name], self._dtype_of(step))
        self.result = self._cast(same.get(body.result, body.result), self._dtype)

    def _cast(self, name: str, dtype: str) -> str:
        if self.tensors[name].dtype == dtype:
            return name
        if (converted := f"{name}@{dtype}") not in self.tensors:
            self.tensors[converted] = self.tensors[name]._replace(dtype=dtype, weight="")
            self.steps.append(Step(converted, BodyOp.TO, (name,)))
        return converted

    def _dtype_of(self, step: Step) -> str:
        """As torch promotes, except that the router's wider type does not spread."""
        if step.op in _PREDICATES:
            return "bool"
        given = [self.tensors[name] for name in step.operands if name != SCORE]
        deciding = [each for each in given if each.width or each.by_row] or given
        dtype = reduce(promote, (each.dtype for each in deciding)) if deciding else self._dtype
        return dtype if dtype in FLOATING or step.op.startswith(("bitwise", "__")) else self._dtype


class _Backward:
    """Differentiates the steps in reverse. The first products' weights come last, once the rows' gradient has left."""

    def __init__(self, forward: _Forward, trained: set[str]) -> None:
        self.steps, self.kept = list[Step](), dict[str, None]()
        self.score_gradient: str | None = None
        self._tensors, self._weights = forward.tensors, forward.body.weights
        self._makers = {step.name: step for step in forward.steps}
        self._at_hand, self._trained = {*self._weights, ARRIVED}, set(trained)
        self._tensors[ARRIVED] = self._tensors[forward.result]
        self._gradients: dict[Any, str] = {forward.result: ARRIVED}
        self._sums, after_products = self._summed_products(forward), set[str]()
        for step in forward.steps:
            is_float = self._tensors[step.name].dtype in FLOATING
            if is_float and step.op != "detach" and not self._trained.isdisjoint(step.operands):
                self._trained.add(step.name)
            if step.op == BodyOp.LINEAR or not after_products.isdisjoint(step.operands):
                after_products.add(step.name)
        late = []
        for step in reversed(forward.steps):
            if step.name not in self._trained or not (gradient := self._gradient_of(step.name)):
                continue
            if step.op == BodyOp.LINEAR and step.args[0] not in after_products:
                late.append((step, gradient))
            elif step.op == BodyOp.LINEAR:
                self._matrix_gradient(step, gradient)
            for slot, arg in enumerate(step.args):
                if arg in self._trained and (step.op, slot) != (BodyOp.LINEAR, 1):
                    self._pass_back(step, slot, gradient)
        if ROWS in trained:
            self.steps.append(Step("", BackwardOp.RETURN, (self._gradient_of(ROWS) or self._zeros(ROWS),)))
        for step, gradient in late:
            self._matrix_gradient(step, gradient)
        if SCORE in trained:
            self.score_gradient = self._gradient_of(SCORE) or self._zeros(SCORE)

    @staticmethod
    def _summed_products(forward: _Forward) -> set[str]:
        """The products, and their sums with a bias or an adapter, which are kept in their place."""
        found: set[str] = set()
        for step in forward.steps:
            alone = [name for name in step.operands if forward.body.readers[name] == 1]
            if step.op == BodyOp.LINEAR or (step.op == "add" and not found.isdisjoint(alone)):
                found.add(step.name)
        return found

    def _add(self, like: RowTensor, op: str, *args: Any, **attrs: Any) -> str:
        for arg in args:
            self._make_available(arg)
        name = f"@{len(self.steps)}"
        self._tensors[name] = like
        self._at_hand.add(name)
        self.steps.append(Step(name, op, args, tuple(attrs.items())))
        return name

    def _make_available(self, name: Any) -> None:
        if not isinstance(name, str) or name in self._at_hand:
            return
        self._at_hand.add(name)
        if name in self._sums or name not in self._makers:
            self.kept[name] = None
            return
        for operand in self._makers[name].operands:
            self._make_available(operand)
        self.steps.append(self._makers[name])

    def _zeros(self, name: str) -> str:
        like = self._tensors[name]
        return self._add(like, BackwardOp.EXPAND, self._add(RowTensor("", False, like.dtype), BodyOp.FULL, 0))

    def _gradient_of(self, name: str) -> str | None:
        lanes = [self._gradients.pop((name, lane), None) for lane in (0, 1)]
        if given := next(filter(None, lanes), None):
            both = [lane or self._zeros(given) for lane in lanes]
            self._accumulate(name, self._add(self._tensors[name], BackwardOp.INTERLEAVE, *both))
        return self._gradients.get(name)

    def _accumulate(self, key: Any, gradient: str) -> None:
        if key in self._weights:
            self.steps.append(Step("", BackwardOp.COLLECT, (gradient, key)))
        elif key in self._gradients:
            self._gradients[key] = self._add(self._tensors[gradient], "add", self._gradients[key], gradient)
        else:
            self._gradients[key] = gradient

    def _matrix_gradient(self, product: Step, gradient: str) -> None:
        rows, matrix = product.args
        if matrix in self._trained:
            self._accumulate(matrix, self._add(self._tensors[matrix], BackwardOp.OUTER, gradient, rows))

    def _pass_back(self, step: Step, slot: int, gradient: str) -> None:
        operand = step.args[slot]
        if step.op == BodyOp.LANE and operand not in self._weights:
            self._accumulate((operand, step.args[1]), gradient)
        else:
            self._accumulate(operand, self._fitted(self._slope(step, slot, gradient), self._tensors[operand]))

    def _slope(self, step: Step, slot: int, gradient: str) -> str:
        """One operand's gradient, perhaps still with the result's shape and type."""
        made, operand = self._tensors[step.name], self._tensors[step.args[slot]]
        if step.op == BodyOp.LINEAR:
            return self._add(operand, BackwardOp.LINEAR_BACK, gradient, step.args[1])
        if step.op == BodyOp.PICK:
            return self._add(operand, BackwardOp.SUM_GROUPS, gradient)
        if step.op == BodyOp.SUM:
            return self._add(operand, BackwardOp.EXPAND, gradient)
        if step.op in (BodyOp.TO, "clone") or ((step.op, slot) in _HANDS_BACK and not (slot and step.attrs)):
            return gradient
        if step.op == "mul":
            return self._add(
                operand if operand[:2] == made[:2] else made, "mul", gradient, step.args[1 - slot]
            )
        if step.op == "square":
            return self._add(made, "mul", self._add(made, "mul", gradient, step.args[0]), 2)
        if step.op in _SLOPES:
            op, reads, more = _SLOPES[step.op]
            read = step.name if reads == OUTPUT else step.args[reads]
            return self._add(operand, op, gradient, read, *more, **dict(step.attrs))
        return self._add(operand, BackwardOp.SLOPE, gradient, *step.args, of=step, slot=slot)

    def _fitted(self, gradient: str, like: RowTensor) -> str:
        """Sums over what was broadcast, and converts."""
        if (has := self._tensors[gradient]).by_row and not like.by_row:
            gradient = self._add(has._replace(by_row=False, dtype=like.dtype), BackwardOp.SUM_ROWS, gradient)
        if has.width and not like.width:
            gradient = self._add(like, BodyOp.SUM, gradient)
        return (
            gradient if self._tensors[gradient].dtype == like.dtype else self._add(like, BodyOp.TO, gradient)
        )


def _with_lifetimes(
    steps: Sequence[Step], tensors: Mapping[str, RowTensor], lasting: Set[str]
) -> list[RowKernel]:
    """Frees each tensor after the last reader of it or of a view of it. A sum or product may overwrite it then."""
    roots: dict[str, str] = {}
    last: dict[str, int] = {}
    for place, step in enumerate(steps):
        if step.op in VIEWS:
            roots[step.name] = roots.get(step.args[0], step.args[0])
        for name in filter(None, (*step.operands, step.name)):
            last[name] = last[roots.get(name, name)] = place
    lasting = {*lasting, *(roots[name] for name in lasting if name in roots)}
    kernels = []
    for place, step in enumerate(steps):
        frees = tuple(name for name, end in last.items() if end == place and name not in lasting)
        viewed = {name for view in step.operands if view in roots for name in (view, roots[view])}
        spare = (
            name for name in step.operands if name in frees and name not in viewed and step.op in IN_PLACE
        )
        into = next((name for name in spare if tensors[name] == tensors[step.name]), None)
        kernels.append(RowKernel(step, into, frees))
    return kernels
