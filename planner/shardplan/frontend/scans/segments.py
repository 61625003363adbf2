"""Runs a scan in PyTorch within its kernel's memory: a segment at a time, keeping only the operands for backward."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from shardplan.compat.functions import unpatched_apply
from shardplan.frontend.scans.recurrences import Recurrence
from shardplan.graph.ops.scan_ops import Scan


def empty_result(scan: Scan, operands: Sequence[Any], output: int) -> Tensor:
    """A result has its channels last in memory, as the linear layers around a scan want them. A state is float32."""
    pairs = [
        (dims, operand) for dims, operand in zip(scan.operands, operands, strict=True) if operand is not None
    ]
    like: Tensor = next(operand for dims, operand in pairs if dims == scan.result)
    if not output:
        return like.new_empty(like.mT.shape).mT if scan.result.endswith("s") else like.new_empty(like.shape)
    sizes = {dim: size for dims, operand in pairs for dim, size in zip(dims, operand.shape, strict=True)}
    return like.new_empty(
        [sizes[dim] for dim in scan.state], dtype=torch.promote_types(like.dtype, torch.float32)
    )


def _cut(tensor: Any, dims: str, samples: slice, positions: slice = slice(None)) -> Any:
    index = tuple({"b": samples, "s": positions}.get(dim, slice(None)) for dim in dims)
    return None if tensor is None else tensor[index]


@dataclass(frozen=True)
class Segments:
    scan: Scan
    step: Recurrence
    tokens: int
    """The most in one segment, unless one chunk of one sample has more."""
    chunk: int
    output: int

    def run(self, operands: Sequence[Any]) -> Tensor:
        result: Tensor = unpatched_apply(_InSegments, self, *operands)
        return result

    def sequences(self, operands: Sequence[Any]) -> Iterator[tuple[slice, list[slice]]]:
        """Some samples, and the segments of one of their documents."""
        count, length = len(operands[0]), operands[0].shape[self.scan.operands[0].index("s")]
        ids = operands[self.scan.documents]
        together = 1 if ids is not None else min(max(self.tokens // self.chunk, 1), count)
        span = max(self.tokens // together // self.chunk, 1) * self.chunk
        for first in range(0, count, together):
            starts = [] if ids is None else (ids[first].diff().nonzero()[:, 0] + 1).tolist()
            for start, end in pairwise([0, *starts, length]):
                yield (
                    slice(first, first + together),
                    [slice(at, min(at + span, end)) for at in range(start, end, span)],
                )

    def data(self, operands: Sequence[Any], samples: slice, positions: slice) -> list[Any]:
        pairs = zip(operands[: self.scan.initial], self.scan.operands, strict=False)
        return [_cut(operand, dims, samples, positions) for operand, dims in pairs]

    def first_state(self, operands: Sequence[Any], samples: slice, spans: list[slice]) -> Any:
        return None if spans[0].start else _cut(operands[self.scan.initial], self.scan.state, samples)

    def forward(self, operands: Sequence[Any]) -> Tensor:
        result = empty_result(self.scan, operands, self.output)
        for samples, spans in self.sequences(operands):
            state = self.first_state(operands, samples, spans)
            for span in spans:
                part, state = self.step(*self.data(operands, samples, span), state)
                if not self.output:
                    _cut(result, self.scan.result, samples, span).copy_(part)
                del part  # or it would live beside the next segment
            if self.output:
                result[samples] = state
        return result

    def backward(self, operands: Sequence[Any], needs: Sequence[bool], gradient: Tensor) -> list[Any]:
        scan, totals = self.scan, list[Any]()
        for operand, dims, need in zip(operands, scan.operands, needs, strict=True):
            # A weight's gradient is a sum over all segments, which a half type would round away.
            dtype = torch.promote_types(operand.dtype, torch.float32) if need and "b" not in dims else None
            totals.append(torch.zeros_like(operand, dtype=dtype) if need else None)
        length = operands[0].shape[scan.operands[0].index("s")]
        for samples, spans in self.sequences(operands):
            states = [self.first_state(operands, samples, spans)]
            for span in spans[:-1]:
                states.append(self.step(*self.data(operands, samples, span), states[-1])[1].clone())
            carried = gradient[samples] if self.output and spans[-1].stop == length else None
            for span in reversed(spans):
                own = None if self.output else _cut(gradient, scan.result, samples, span)
                given = *self.data(operands, samples, span), states.pop()
                carried = self._differentiate(given, self.data(totals, samples, span), own, carried)
            if carried is not None and totals[scan.initial] is not None:
                totals[scan.initial][samples] = carried
        return [
            None if total is None else total.to(x.dtype) for total, x in zip(totals, operands, strict=True)
        ]

    def _differentiate(self, given: Sequence[Any], totals: Sequence[Any], *gradients: Any) -> Any:
        """Adds one segment's gradients to the totals, and returns that of its initial state."""
        needs = [total is not None for total in (*totals, given[-1])]
        leaves = [x.detach().requires_grad_() if need else x for x, need in zip(given, needs, strict=True)]
        with torch.enable_grad():
            made = zip(self.step(*leaves), gradients, strict=True)
        pairs = [(each, gradient) for each, gradient in made if gradient is not None and each.requires_grad]
        wanted = [slot for slot, need in enumerate(needs) if need]
        if not pairs:
            return None
        results, seeds = [each for each, _ in pairs], [gradient.to(each.dtype) for each, gradient in pairs]
        parts = torch.autograd.grad(results, [leaves[slot] for slot in wanted], seeds, allow_unused=True)
        found = dict(zip(wanted, parts, strict=True))
        for slot, total in enumerate(totals):
            if found.get(slot) is not None:
                total.add_(found[slot])
        return found.get(len(totals))


class _InSegments(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, segments: Segments, *operands: Any) -> Tensor:
        context.segments = segments
        context.save_for_backward(*operands)
        with torch.autocast(operands[0].device.type, enabled=False):
            return segments.forward(operands)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        operands = [None if operand is None else operand.detach() for operand in context.saved_tensors]
        with torch.autocast(gradient.device.type, enabled=False):
            return None, *context.segments.backward(operands, context.needs_input_grad[1:], gradient)
