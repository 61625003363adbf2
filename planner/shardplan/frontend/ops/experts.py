"""A mixture of experts as one operator, and the plain computation that it stands for."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

from shardplan.errors import InputError
from shardplan.frontend.ops.attention import is_traced
from shardplan.graph.nodes import Call

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


def apply_experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    gate: Tensor | None = None,
    *,
    activation: str = "silu",
) -> Tensor:
    """Sends each token through the experts chosen for it, and sums their results by weight. No token is dropped.

    `x` is `[..., d]`; `chosen` (integers) and `weights` are `[..., k]`. `up` and `gate` are `[experts, f, d]`, and
    `down` is `[experts, d, f]`. An expert gives `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))`
    with no gate. Called in a model's forward, this is plain PyTorch, and `capture` keeps it as one operator.
    """
    if has_torch_function((x,)) and not torch.compiler.is_exporting():
        operands = x, chosen, weights, up, down, gate
        return handle_torch_function(apply_experts, (x,), *operands, activation=activation)
    _check(x, chosen, weights, up, down, gate, activation)
    device = x.device.type
    cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if cast else x.dtype
    matrices = [None if matrix is None else matrix.to(dtype) for matrix in (up, down, gate)]
    run: Callable[..., Tensor] = _marker if is_traced(x) else plain_experts
    return run(x.to(dtype), chosen.long(), weights, *matrices, activation=activation).to(x.dtype)


def _check(
    x: Tensor, chosen: Tensor, weights: Tensor, up: Tensor, down: Tensor, gate: Tensor | None, activation: str
) -> None:
    if activation not in ACTIVATIONS:
        known = ", ".join(ACTIVATIONS)
        raise InputError(f"The experts' activation must be one of {known}, not {activation!r}.")
    if chosen.is_floating_point() or chosen.dtype == torch.bool:
        raise InputError(f"The experts' `chosen` must hold their numbers as integers, not {chosen.dtype}.")
    is_per_token = 0 < x.dim() == chosen.dim() and chosen.shape[:-1] == x.shape[:-1]
    if not is_per_token or weights.shape != chosen.shape:
        raise InputError(
            "The experts take x as [..., d], and chosen and weights as [..., k] with the same leading sizes, "
            f"not {list(x.shape)}, {list(chosen.shape)} and {list(weights.shape)}."
        )
    fits = up.dim() == down.dim() == 3 and up.shape[2] == x.shape[-1] and down.mT.shape == up.shape
    if not fits or (gate is not None and gate.shape != up.shape):
        given = ", ".join(str(list(matrix.shape)) for matrix in (up, down, gate) if matrix is not None)
        raise InputError(
            f"The experts take up and gate as [experts, f, {x.shape[-1]}] and down as "
            f"[experts, {x.shape[-1]}, f], not {given}."
        )


def plain_experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    gate: Tensor | None = None,
    *,
    activation: str,
) -> Tensor:
    """Runs one expert at a time. An expert with no token runs on no rows, and so gets a gradient of zero."""
    numbers = chosen.flatten()
    if ((numbers < 0) | (numbers >= len(up))).any():
        raise InputError(f"A token chose an expert outside 0 to {len(up) - 1}.")
    order = numbers.argsort(stable=True)
    rows = x.reshape(-1, x.shape[-1])[order // chosen.shape[-1]]
    groups = rows.split(numbers.bincount(minlength=len(up)).tolist())
    gates = [None] * len(up) if gate is None else gate.unbind()
    act, results = ACTIVATIONS[activation], []
    for group, own_up, own_down, own_gate in zip(groups, up.unbind(), down.unbind(), gates, strict=True):
        inner = group @ own_up.T
        results.append((act(inner) if own_gate is None else act(group @ own_gate.T) * inner) @ own_down.T)
    by_choice = torch.cat(results)[order.argsort()].view(*chosen.shape, x.shape[-1])
    return (by_choice * weights.unsqueeze(-1)).sum(-2).to(x.dtype)


def unsharded_experts(call: Call, operands: Sequence[Tensor]) -> Tensor:
    return plain_experts(*operands, activation=call.attrs["activation"])


_marker = torch.library.custom_op("shardplan::experts", plain_experts, mutates_args=())


@_marker.register_fake
def _(x: Tensor, *rest: object, **named: object) -> Tensor:
    return x.new_empty(x.shape)
