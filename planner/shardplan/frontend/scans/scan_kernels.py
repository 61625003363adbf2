"""Computes a scan: by the model's kernel where that is installed, and otherwise in segments."""

import importlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan.compat.dispatch import FakeTensor
from shardplan.compat.functions import unpatched_apply
from shardplan.compat.huggingface import KernelFunction, kernel_functions
from shardplan.errors import InputError
from shardplan.frontend.scans.conventions import CONVENTIONS
from shardplan.frontend.scans.recurrences import RECURRENCES, Recurrence
from shardplan.frontend.scans.segments import Segments, empty_result
from shardplan.graph.nodes import Call
from shardplan.graph.ops.scan_ops import CAUSAL_CONV, SCANS, KernelWork, Scan, ScanSizes

RECURRENCE_COPIES = 8
"""For each token, a recurrence and its backward hold at most so many tensors of a state's size."""
LEAST_SEGMENT = 16
"""Positions. With fewer, the states between segments would take more memory than is saved."""
CONV_ALIGNMENT, CONV_TAPS = 8, range(2, 5)
"""causal_conv1d takes only channels in multiples of the first, and so many taps."""


def run_scan(kind: str, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Tensor:
    scan, convention, output = SCANS[kind], CONVENTIONS[kind], attrs.get("output", 0)
    operands = [*operands, *[None] * (len(scan.operands) - len(operands))]
    first, settings = operands[0], {name: attrs[name] for name in convention.settings if name in attrs}
    shapes = tuple(None if operand is None else tuple(operand.shape) for operand in operands)
    dtype = str(first.dtype).removeprefix("torch.")
    sizes = scan.sizes(Call(shapes, (dtype,), (), dtype, attrs))
    work = scan.work_at(sizes)
    if isinstance(first, FakeTensor):
        result: Tensor = unpatched_apply(_KernelMemory, scan, work, output, *operands)
        return result
    # The library computes in float32 at most.
    own = _models_function(attrs.get("family"), kind) if first.dtype != torch.float64 else None
    if own and own.has_kernel(first.device.type):
        # Not every kernel passes back the gradient of its final state.
        if not output and _suits_kernel(kind, sizes, operands, settings):
            return _by_kernel(kind, own, operands, settings)
    elif own and first.is_cuda:
        warnings.warn(
            f"{own.package} is not installed, so {own.kernel} runs in PyTorch, far slower than planned.",
            stacklevel=1,
        )
    step, chunk, row_bytes = _step(kind, own, sizes, settings)
    # Without autograd, a segment takes about half as much.
    room = min(2 * (work.stash + work.forward_workspace), work.stash + work.backward_workspace)
    tokens = room // max(row_bytes * sizes.h, 1)
    return Segments(scan, step, tokens, chunk, output).run(operands)


def _models_function(family: str | None, kind: str) -> KernelFunction | None:
    """None for a graph that no model of transformers made."""
    if not family:
        return None
    try:
        module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    except ImportError as error:
        raise InputError(f"The graph has a {kind} of '{family}', which this transformers lacks.") from error
    functions = kernel_functions(module).values()
    return next((each for each in functions if each.kernel == CONVENTIONS[kind].kernel), None)


def _suits_kernel(kind: str, sizes: ScanSizes, operands: Sequence[Any], settings: Mapping[str, Any]) -> bool:
    scan, convention = SCANS[kind], CONVENTIONS[kind]
    has_initial, is_packed = (operands[slot] is not None for slot in (scan.initial, scan.documents))
    if (has_initial and (is_packed or not convention.initial)) or (is_packed and not convention.documents):
        return False
    is_usual = sizes.h % CONV_ALIGNMENT == 0 and sizes.n in CONV_TAPS and settings.get("dilation", 1) == 1
    return is_usual or kind != CAUSAL_CONV


def _by_kernel(
    kind: str, own: KernelFunction, operands: Sequence[Any], settings: Mapping[str, Any]
) -> Tensor:
    convention, (*given, documents) = CONVENTIONS[kind], operands
    if kind == CAUSAL_CONV:  # it keeps documents apart only with the channels last
        given[0] = given[0].mT.contiguous().mT
    if documents is not None:
        return convention.call_packed(own.function, given, settings, documents)
    return convention.call(own.function, given, settings, final=False)[0]


def _step(
    kind: str, own: KernelFunction | None, sizes: ScanSizes, settings: Mapping[str, Any]
) -> tuple[Recurrence, int, int]:
    """The function for one segment, the positions of its chunks, and the bytes that it takes for a token and head."""
    convention = CONVENTIONS[kind]
    if own and convention.row_floats:
        fallback = own.fallback

        def in_chunks(*operands: Any) -> tuple[Tensor, Tensor]:
            return convention.call(fallback, operands, settings, final=True)

        return in_chunks, sizes.chunk, 4 * convention.row_floats(sizes)
    state_bytes = sizes.itemsize if kind == CAUSAL_CONV else 4 * sizes.p * sizes.n
    return lambda *each: RECURRENCES[kind](*each, **settings), LEAST_SEGMENT, RECURRENCE_COPIES * state_bytes


class _KernelMemory(torch.autograd.Function):
    """On a dry run's fake tensors, it allocates and keeps what the operator table says that the kernel does."""

    @staticmethod
    def forward(context: Any, scan: Scan, work: KernelWork, output: int, *operands: Any) -> Tensor:
        result = empty_result(scan, operands, output)
        stash, _ = (result.new_empty(n, dtype=torch.uint8) for n in (work.stash, work.forward_workspace))
        context.workspace = work.backward_workspace
        context.save_for_backward(stash, result if scan.saves_result else None, *operands)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        stash, _, *operands = context.saved_tensors
        _ = stash.new_empty(context.workspace)
        needs = zip(operands, context.needs_input_grad[3:], strict=True)
        return None, None, None, *(torch.empty_like(operand) if need else None for operand, need in needs)
