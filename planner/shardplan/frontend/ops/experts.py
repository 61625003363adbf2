"""A mixture of experts as one operator, and the plain computation that it stands for."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

from shardplan.errors import InputError
from shardplan.frontend.ops.attention import is_traced
from shardplan.frontend.ops.expert_tracing import BOTH, INPUT, WEIGHT, Formula, NoBodyError, trace_rows
from shardplan.graph.nodes import Call
from shardplan.graph.ops.expert_body import (
    EXPERT,
    FEATURES,
    INTERLEAVED,
    ROWS,
    SCORE,
    WIDTH,
    BodyOp,
    BodyWriter,
    Step,
    read_body,
)
from shardplan.graph.ops.expert_program import check_steps
from shardplan.graph.ops.experts_op import UP, body_of

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


class Projection(NamedTuple):
    """One linear layer of all experts."""

    matrices: Tensor
    biases: Tensor | None = None


def apply_experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    gate: Tensor | None = None,
    *,
    activation: str | Callable[[Tensor], Tensor] = "silu",
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_bias: Tensor | None = None,
    gating: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """Sends each token through the experts chosen for it, and sums their results by weight. No token is dropped.

    `x` is `[..., d]`; `chosen` (integers) and `weights` are `[..., k]`. `up` and `gate` are `[experts, f, d]`, `down`
    is `[experts, d, f]`, and a bias has its matrix's first two sizes. An expert gives
    `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` with no gate, or `down(gating(gate(x), up(x)))`.
    Called in a model's forward, this is plain PyTorch, and `capture` keeps it as one operator.
    """
    layers = {"up": Projection(up, up_bias), "down": Projection(down, down_bias)}
    if gate is not None:
        layers["gate"] = Projection(gate, gate_bias)
    elif gate_bias is not None or gating is not None:
        raise InputError("The experts' gate_bias and gating need a gate.")
    _check_tokens(x, chosen, weights)
    _check_layers(layers, x.shape[-1])
    if not callable(act := ACTIVATIONS.get(activation) if isinstance(activation, str) else activation):
        known = ", ".join(ACTIVATIONS)
        raise InputError(f"The experts' activation must be a function or one of {known}, not {activation!r}.")
    names = ["up"] if gate is None else ["gate", "up"]
    inner: Any = act if gate is None else gating or (lambda gated, lifted: act(gated) * lifted)
    if has_torch_function((x,)) or is_traced(x):
        with suppress(NoBodyError):  # it then runs as below, which makes its module opaque
            width = int(up.shape[1])
            formula = trace_rows(inner, dict.fromkeys(names, width), width, x.dtype)
            return routed_experts(x, chosen, weights, layers, formula)
    each = {name: [_each(part, len(up)) for part in layer] for name, layer in layers.items()}

    def expert(number: int, rows: Tensor, scores: Tensor) -> Tensor:
        def linear(name: str, given: Tensor) -> Tensor:
            return functional.linear(given, *(part[number] for part in each[name]))

        return linear("down", inner(*(linear(name, rows) for name in names))) * scores

    return _by_expert(x, chosen.long(), weights, len(up), expert)


def _each(stacked: Tensor | None, count: int) -> Sequence[Any]:
    return [None] * count if stacked is None else stacked.unbind()


def _check_tokens(x: Tensor, chosen: Tensor, weights: Tensor) -> None:
    if chosen.is_floating_point() or chosen.dtype == torch.bool:
        raise InputError(f"The experts' `chosen` must hold their numbers as integers, not {chosen.dtype}.")
    is_per_token = 0 < x.dim() == chosen.dim() and chosen.shape[:-1] == x.shape[:-1]
    if not is_per_token or weights.shape != chosen.shape:
        raise InputError(
            "The experts take x as [..., d], and chosen and weights as [..., k] with the same leading sizes, "
            f"not {list(x.shape)}, {list(chosen.shape)} and {list(weights.shape)}."
        )


def _check_layers(layers: Mapping[str, Projection], features: int) -> None:
    up, down, *gate = shapes = [list(layer.matrices.shape) for layer in layers.values()]
    if len(up) != 3 or up[2] != features or down != [up[0], up[2], up[1]] or gate not in ([], [up]):
        raise InputError(
            f"The experts take up and gate as [experts, f, {features}] and down as "
            f"[experts, {features}, f], not {', '.join(map(str, shapes))}."
        )
    for (name, (_, biases)), shape in zip(layers.items(), shapes, strict=True):
        if biases is not None and list(biases.shape) != shape[:2]:
            raise InputError(f"The experts' {name}_bias must be {shape[:2]}, not {list(biases.shape)}.")


def routed_experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    layers: Mapping[str, Projection],
    inner: Formula,
    after: Formula | None = None,
) -> Tensor:
    """As one operator: `inner` lies between the products, and `after` follows them. Raises NoBodyError."""
    _check_tokens(x, chosen, weights)
    device = x.device.type
    cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if cast else x.dtype
    assembly = _Assembly(layers, is_interleaved=BOTH in inner.leaves(INPUT))
    body = assembly.body(inner, after)
    tensors = [t if name in assembly.shared else _as(t, dtype) for name, t in assembly.tensors.items()]
    return _as(body_experts(_as(x, dtype), _as(chosen, torch.int64), weights, tensors, body), x.dtype)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A trace would take a conversion of float32 to float32 for the model's wish to keep that type."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


class _Assembly:
    """Joins the layers' products and the traced formulas into a body."""

    def __init__(self, layers: Mapping[str, Projection], *, is_interleaved: bool) -> None:
        inner = (EXPERT, INTERLEAVED if is_interleaved else WIDTH, FEATURES)
        self._writer = BodyWriter(
            {name: (EXPERT, FEATURES, WIDTH) if name == "down" else inner for name in layers}
        )
        self._layers, self._names = layers, dict[Formula, str]()
        self.tensors = {name: layer.matrices for name, layer in layers.items()}
        self.shared: set[str] = set()
        """The weights that a formula has found, which keep their type."""
        self._experts, self._features, self._width = map(int, layers["down"].matrices.shape)

    def body(self, inner: Formula, after: Formula | None) -> str:
        """The score goes in before `down` where it can, so that its gradient does not need the row's result."""
        add, terms = self._writer.add, {self._width: WIDTH, 2 * self._width: INTERLEAVED}
        hidden = self._emit(inner, terms, lambda name: self._linear("up" if name == BOTH else name, ROWS))
        if after is None:
            self._linear("down", add("mul", hidden, SCORE), scaled=True)
        else:
            add(
                "mul",
                self._emit(after, {self._features: FEATURES}, lambda _: self._linear("down", hidden)),
                SCORE,
            )
        try:
            return str(self._writer.body())
        except ValueError as error:
            raise NoBodyError(f"is no expert: {error}") from error

    def _linear(self, name: str, rows: str, *, scaled: bool = False) -> str:
        add, biases = self._writer.add, self._layers[name].biases
        product = add(BodyOp.LINEAR, rows, name)
        if biases is None:
            return product
        self._writer.weights[f"{name}_bias"], self.tensors[f"{name}_bias"] = (
            self._writer.weights[name][:2],
            biases,
        )
        bias = add(BodyOp.PICK, f"{name}_bias")
        return add("add", product, add("mul", bias, SCORE) if scaled else bias)

    def _emit(self, formula: Formula, terms: Mapping[int, str], source: Callable[[str], str]) -> str:
        if formula in self._names:
            return self._names[formula]
        if formula.op == INPUT:
            name = source(formula.args[0])
        elif formula.op == WEIGHT:
            name = self._weight(formula.args[0], terms, ())
        elif formula.op == BodyOp.PICK:
            name = self._writer.add(formula.op, self._weight(formula.args[0].args[0], terms, (EXPERT,)))
        else:
            args = [
                self._emit(arg, terms, source) if isinstance(arg, Formula) else arg for arg in formula.args
            ]
            name = self._writer.add(formula.op, *args, **dict(formula.attrs))
        self._names[formula] = name
        return name

    def _weight(self, tensor: Tensor, terms: Mapping[int, str], leading: tuple[str, ...]) -> str:
        name, shape = f"w{len(self.shared) + 1}", [int(size) for size in tensor.shape]
        stacked, rest = shape[: len(leading)], [size for size in shape[len(leading) :] if size != 1]
        if (
            stacked not in ([], [self._experts])
            or not terms.keys() >= set(rest)
            or not tensor.is_floating_point()
        ):
            raise NoBodyError(f"reads a {tensor.dtype} tensor of the shape {shape}")
        self._writer.weights[name] = (*leading, *(terms[size] for size in rest))
        self.tensors[name] = tensor if stacked + rest == shape else tensor.reshape(stacked + rest)
        self.shared.add(name)
        return name


def body_experts(x: Tensor, chosen: Tensor, weights: Tensor, tensors: list[Tensor], body: str) -> Tensor:
    """The operator itself, which a recording notes as one call."""
    if has_torch_function((x,)) and not torch.compiler.is_exporting():
        result: Tensor = handle_torch_function(body_experts, (x,), x, chosen, weights, tensors, body)
        return result
    run: Callable[..., Tensor] = _marker if is_traced(x) else plain_experts
    return run(x, chosen, weights, tensors, body)


def unsharded_experts(call: Call, operands: Sequence[Tensor]) -> Tensor:
    x, chosen, weights = operands[:UP]
    return plain_experts(x, chosen, weights, list(operands[UP:]), str(body_of(call)))


def plain_experts(x: Tensor, chosen: Tensor, weights: Tensor, tensors: list[Tensor], body: str) -> Tensor:
    """Runs the body's steps under autograd."""
    check_steps(read := read_body(body))
    count = len(tensors[0])
    each = {
        name: tensor.unbind() if EXPERT in terms else [tensor] * count
        for (name, terms), tensor in zip(read.weights.items(), tensors, strict=True)
    }

    def expert(number: int, rows: Tensor, scores: Tensor) -> Tensor:
        values = {ROWS: rows, SCORE: scores} | {name: parts[number] for name, parts in each.items()}
        for step in read.steps:
            given = [values[arg] if isinstance(arg, str) else arg for arg in step.args]
            values[step.name] = run_step(step, given, x.dtype, x.device)
        return values[read.result]

    return _by_expert(x, chosen, weights, count, expert)


def run_step(step: Step, given: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """One step for one expert. `dtype` is that of a product, a constant, and a conversion that names none."""
    attrs, first = dict(step.attrs), given[0]
    match step.op:
        case BodyOp.LINEAR:
            result = functional.linear(first.to(dtype), given[1])
        case BodyOp.PICK:
            result = first
        case BodyOp.LANE:
            result = first[..., given[1] :: 2]
        case BodyOp.SUM | BodyOp.MEAN:
            result = getattr(first, step.op)(-1, keepdim=True)
        case BodyOp.TO:
            result = first.to(torch.float32 if attrs else dtype)
        case BodyOp.FULL:
            result = torch.full((), first, dtype=dtype, device=device)
        case _:
            result = getattr(torch.ops.aten, step.op)(*given, **attrs)
    return result


def _by_expert(
    x: Tensor, chosen: Tensor, weights: Tensor, count: int, expert: Callable[[int, Tensor, Tensor], Tensor]
) -> Tensor:
    """Runs one expert at a time. An expert with no token runs on no rows, and so gets a gradient of zero."""
    numbers = chosen.flatten()
    if ((numbers < 0) | (numbers >= count)).any():
        raise InputError(f"A token chose an expert outside 0 to {count - 1}.")
    order, sizes = numbers.argsort(stable=True), numbers.bincount(minlength=count).tolist()
    rows = x.reshape(-1, x.shape[-1])[order // chosen.shape[-1]].split(sizes)
    results = list(map(expert, range(count), rows, weights.reshape(-1, 1)[order].split(sizes)))
    return torch.cat(results)[order.argsort()].view(*chosen.shape, x.shape[-1]).sum(-2).to(x.dtype)


_marker = torch.library.custom_op("shardplan::experts", plain_experts, mutates_args=())


@_marker.register_fake
def _(x: Tensor, *rest: object, **named: object) -> Tensor:
    return x.new_empty(x.shape)
