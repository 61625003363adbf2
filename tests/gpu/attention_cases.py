"""Kinds of attention that models ask for, and their plain formula."""

from dataclasses import dataclass

import torch

from shardplan.frontend.ops.attention import attend
from shardplan.runtime.ops.local_attention import attend_locally

BATCH, HEADS, WIDTH = 2, 8, 64


@dataclass(frozen=True)
class Case:
    key_heads: int = 2
    is_causal: bool = False
    mask: str | None = None
    window: int | None = None
    width: int = WIDTH
    value_width: int = WIDTH
    later_half: bool = False
    """The queries are those of the second of two context-parallel ranks."""
    has_batch: bool = True
    sinks: bool = False
    packed: bool = False


CASES = {
    "causal": Case(is_causal=True),
    "bidirectional": Case(),
    "one key head": Case(key_heads=1, is_causal=True),
    "padded": Case(mask="padding"),
    "causal and padded": Case(is_causal=True, mask="padding"),
    "window": Case(is_causal=True, window=24),
    "context parallel": Case(is_causal=True, later_half=True),
    "narrow values": Case(is_causal=True, value_width=32),
    "odd widths": Case(mask="padding", width=100, value_width=6),
    "grouped, with a bias": Case(mask="bias"),
    "T5's bias": Case(key_heads=HEADS, mask="bias"),
    "three dimensions": Case(key_heads=HEADS, is_causal=True, has_batch=False),
    "packed": Case(is_causal=True, packed=True),
    "packed, both ways": Case(packed=True),
    "packed, with a window and sinks": Case(is_causal=True, packed=True, window=7, sinks=True),
    "packed and context parallel": Case(is_causal=True, packed=True, later_half=True),
    "window both ways, context parallel": Case(window=9, later_half=True),
    "sinks": Case(is_causal=True, sinks=True),
    "sinks and padding": Case(is_causal=True, mask="padding", sinks=True),
}


def operands(case, length, dtype, device):
    """Query, key, value, mask, sinks, segments and blocks, laid out as projections give them."""
    torch.manual_seed(0)
    rows = length // 2 if case.later_half else length
    shapes = [
        (rows, HEADS, case.width),
        (length, case.key_heads, case.width),
        (length, case.key_heads, case.value_width),
    ]
    tensors = [torch.randn(BATCH, *shape).to(device, dtype).transpose(1, 2) for shape in shapes]
    tensors = [(tensor if case.has_batch else tensor[0]).requires_grad_() for tensor in tensors]
    padding = torch.arange(length) < length - 5 * torch.arange(BATCH)[:, None]
    mask = padding[:, None, None].to(device) if case.mask else None
    if case.mask == "bias":
        mask = torch.randn(1, rows, length, HEADS).to(device, dtype).permute(0, 3, 1, 2).requires_grad_()
    sinks = torch.randn(HEADS).to(device, dtype).requires_grad_() if case.sinks else None
    segments = (torch.rand(BATCH, length) < 4 / length).cumsum(1).to(device) if case.packed else None
    return [*tensors, mask, sinks, segments, None]


def run(case, tensors, *, whole=False):
    """As a plan's operator does or, with `whole`, as a model that goes on eagerly."""
    rows, length = tensors[0].shape[-2], tensors[1].shape[-2]
    attrs = {"is_causal": case.is_causal, "window": case.window}
    if not whole:
        return attend_locally(tensors, [(length - rows, rows)], attrs)
    positions = torch.arange(length - rows, length, device=tensors[0].device) if case.later_half else None
    return attend(*tensors, **attrs, positions=positions)


def formula(case, query, key, value, mask, sinks, segments, blocks):
    key, value = (part.repeat_interleave(HEADS // case.key_heads, -3) for part in (key, value))
    scores = query @ key.mT / case.width**0.5
    rows, length = scores.shape[-2:]
    visible = torch.ones(rows, length, dtype=torch.bool)
    reach = (case.window or length) - 1
    visible = visible.tril(length - rows + (0 if case.is_causal else reach)).triu(length - rows - reach)
    if case.packed:
        visible = visible & (segments[:, None, -rows:, None] == segments[:, None, None])
    if case.mask == "bias":
        scores = scores + mask
    elif case.mask:
        visible = visible & mask
    weights = scores.masked_fill(~visible, -torch.inf).exp()
    return (
        weights / (weights.sum(-1, keepdim=True) + (sinks.exp()[:, None, None] if case.sinks else 0)) @ value
    )


def compare_with_math(case, length, dtype, device, *, whole=False):
    """The result and every gradient, against the formula in float64."""
    tensors = operands(case, length, dtype, device)
    exact = [t if t is None else t.detach().cpu() for t in tensors]
    exact = [t.double().requires_grad_() if t is not None and t.is_floating_point() else t for t in exact]
    result, expected = run(case, tensors, whole=whole), formula(case, *exact)
    gradient = torch.randn(expected.shape).to(dtype)
    result.backward(gradient.to(device))
    expected.backward(gradient.double())
    pairs = [
        (t.grad, e.grad) for t, e in zip(tensors, exact, strict=True) if t is not None and t.requires_grad
    ]
    for got, want in [(result.detach(), expected.detach()), *pairs]:
        tolerance = (1e-4 if dtype == torch.float32 else 3e-2) * float(want.abs().max())
        torch.testing.assert_close(got.cpu().double(), want, atol=tolerance, rtol=0)
