"""What each scan means, one token at a time. Each function takes its data and a state, and gives the next state too."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardplan.graph.ops import scan_ops

Recurrence = Callable[..., tuple[Tensor, Tensor]]
NORM_EPSILON = 1e-6


def _wide(*tensors: Any) -> list[Any]:
    return [t if t is None else t.to(torch.promote_types(t.dtype, torch.float32)) for t in tensors]


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    *,
    activation: str | None = None,
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    """The state is the last inputs."""
    reach = (weight.shape[1] - 1) * dilation
    x = x.to(weight.dtype)
    x = functional.pad(x, (reach, 0)) if state is None else torch.cat([state.to(x.dtype), x], 2)
    y = functional.conv1d(x, weight[:, None], bias, dilation=dilation, groups=len(weight))
    return functional.silu(y) if activation else y, x[..., x.shape[2] - reach :].clone()


def selective_scan(*operands: Any, delta_softplus: bool = False) -> tuple[Tensor, Tensor]:
    x, dt, rate, keys, queries, skip, gate, bias, state = _wide(*operands)
    dt = dt if bias is None else dt + bias[:, None]
    dt = functional.softplus(dt) if delta_softplus else dt
    decays, added = (dt[..., None] * rate[:, None]).exp(), (dt * x)[..., None] * keys.mT[:, None]
    states = []
    for decay, new in zip(decays.unbind(2), added.unbind(2), strict=True):
        state = new.clone() if state is None else torch.addcmul(new, decay, state)
        states.append(state)
    y = (torch.stack(states, 2) * queries.mT[:, None]).sum(-1)
    y = y if skip is None else y + x * skip[:, None]
    return y if gate is None else y * functional.silu(gate), state


def ssd_scan(
    *operands: Any,
    chunk_size: int = 1,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
) -> tuple[Tensor, Tensor]:
    x, dt, rate, keys, queries, skip, bias, state = _wide(*operands)
    dt = dt if bias is None else dt + bias
    dt = (functional.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    keys, queries = (each.repeat_interleave(x.shape[2] // each.shape[2], 2) for each in (keys, queries))
    results = []
    tokens = (each.unbind(1) for each in (x * dt[..., None], (dt * rate).exp(), keys, queries))
    for value, decay, key, query in zip(*tokens, strict=True):
        new = value[..., None] * key[..., None, :]
        state = new if state is None else state * decay[..., None, None] + new
        results.append((state * query[..., None, :]).sum(-1))
    y = torch.stack(results, 1)
    return y if skip is None else y + x * skip[:, None], state


def delta_rule(*operands: Any, use_qk_l2norm_in_kernel: bool = False) -> tuple[Tensor, Tensor]:
    """The decay is one number for a head, or one for each channel of its keys."""
    queries, keys, values, decays, betas, state = _wide(*operands)
    if use_qk_l2norm_in_kernel:
        queries, keys = (
            t * (t.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt() for t in (queries, keys)
        )
    queries, keys = (each.repeat_interleave(values.shape[2] // each.shape[2], 2) for each in (queries, keys))
    decays = (decays if decays.dim() == 4 else decays[..., None]).exp()
    if state is None:
        state = values.new_zeros(len(keys), *keys.shape[2:], values.shape[3])
    results = []
    tokens = (each.unbind(1) for each in (queries * keys.shape[3] ** -0.5, keys, values, decays, betas))
    for query, key, value, decay, beta in zip(*tokens, strict=True):
        state = state * decay[..., None]
        error = value - (state * key[..., None]).sum(-2)
        state = state + key[..., None] * (beta[..., None] * error)[..., None, :]
        results.append((state * query[..., None]).sum(-2))
    return torch.stack(results, 1), state


RECURRENCES: dict[str, Recurrence] = {
    scan_ops.CAUSAL_CONV: causal_conv,
    scan_ops.SELECTIVE_SCAN: selective_scan,
    scan_ops.SSD_SCAN: ssd_scan,
    scan_ops.DELTA_RULE: delta_rule,
    scan_ops.CHANNEL_DELTA_RULE: delta_rule,
}
