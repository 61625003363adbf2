"""Runs `torch.export` on a model without weights, with batch and sequence left open where it allows."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor

from shardplan.compat import pytree
from shardplan.compat.functions import checking_functions
from shardplan.errors import InputError, ShardplanError
from shardplan.frontend.arguments import Arguments
from shardplan.frontend.export.likeness import LayerState
from shardplan.frontend.export.plain_run import check_runs, without_weights
from shardplan.frontend.export.repeats import ModuleCall, Repeats
from shardplan.frontend.huggingface.hf_attention import hugging_face_parts, training_attention
from shardplan.frontend.huggingface.hf_experts import whole_experts
from shardplan.frontend.refusal import NoGraphError
from shardplan.frontend.scans.hf_scans import whole_scans
from shardplan.frontend.silence import quiet
from shardplan.frontend.token_loops import StoppingLoops, TokenLoopError
from shardplan.frontend.tracebacks import describe_failure, innermost_module

PREFIX = "traced."
OpenDims = dict[str, dict[int, str]]
"""For each input, the symbol that each of its open dimensions stands for."""


@dataclass(frozen=True)
class ExportTrace:
    program: torch.export.ExportedProgram
    symbols: OpenDims
    loss: int
    """Which of the program's outputs is the loss."""
    calls: list[ModuleCall]
    """The calls of layers that the program's markers stand for."""


class _Flat(torch.nn.Module):
    """The model with tensors alone going in and out, which any model can be exported as."""

    def __init__(self, model: torch.nn.Module, arguments: Arguments, note: Callable[[int], None]) -> None:
        super().__init__()
        self.traced = model
        # In closures, because export puts back the attributes that a forward pass changes.
        self.fill: Any = lambda tensors: arguments.filled(dict(zip(arguments.tensors, tensors, strict=True)))
        self.note_loss = note

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        args, kwargs = self.fill(tensors)
        # A config's model is traced before it is recorded. Any other's loops were judged by its recording.
        with StoppingLoops() if self.traced in hugging_face_parts(self.traced) else nullcontext():
            result = self.traced(*args, **kwargs)
        outputs = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]
        loss = required_loss(result)
        if all(output is not loss for output in outputs):
            outputs.append(loss)
        self.note_loss([output is loss for output in outputs].index(True))
        return outputs


class NoLossError(InputError):
    """The model returns no single floating-point number."""


def loss_of(result: Any) -> Tensor | None:
    """Returns the scalar named `loss` in a model's result, or else its first floating-point scalar."""
    named = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    for leaf in pytree.tree_leaves(result) if named is None else [named]:
        is_float = isinstance(leaf, Tensor) and leaf.is_floating_point()
        if is_float and all(isinstance(size, int) and size == 1 for size in leaf.shape):
            return cast(Tensor, leaf)
    return None


def required_loss(result: Any) -> Tensor:
    if (loss := loss_of(result)) is not None:
        return loss
    outputs = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]
    returned = ", ".join(f"a {each.dim()}-dimensional {each.dtype}" for each in outputs[:3]) or "no tensor"
    raise NoLossError(
        f"The model must return its loss, one floating-point number, but it returns {returned}. "
        "Pass it labels, or wrap it in a module whose forward computes the loss."
    )


def trace(model: torch.nn.Module, arguments: Arguments, layers: list[LayerState]) -> ExportTrace:
    """Exports the model with as many open sizes as it allows, skipping those `layers` that repeat others."""
    tensors = arguments.tensors
    stated = {path: dict(dims) for path, dims in arguments.opened.items()}
    opened = open_dims({p: t for p, t in tensors.items() if p not in {*arguments.fixed, *stated}}) | stated
    symbols = {path: opened.get(path, {}) for path in tensors}
    batch_only = {path: {0: dims[0]} if 0 in dims else {} for path, dims in symbols.items()}
    attempts: list[OpenDims] = [symbols, batch_only, {path: {} for path in symbols}]
    first_error, check = None, cache(partial(check_runs, model, arguments))
    for compact in (True, False) if hugging_face_parts(model) else (False,):
        for index, attempt in enumerate(attempts):
            if attempt in attempts[:index]:
                continue
            try:
                return _export_skipping(partial(_export, model, arguments, attempt, compact), layers, check)
            except ShardplanError:
                raise
            except TokenLoopError as error:
                raise NoGraphError(innermost_module(model, error), str(error)) from error
            except Exception as error:  # the model's own code can raise anything
                first_error = error if not any(attempt.values()) or first_error is None else first_error
                if _reads_values(error):
                    break
    assert first_error is not None
    raise NoGraphError(innermost_module(model, first_error), describe_failure(first_error)) from first_error


def open_dims(tensors: Mapping[str, Tensor]) -> OpenDims:
    """Dimension 0 is the batch. Dimension 1 of token ids, or of a batch of vectors, is a sequence."""
    shaped = {path: tensor for path, tensor in tensors.items() if tensor.dim()}
    batch = next((tensor.shape[0] for tensor in shaped.values()), None)
    batched = {path: tensor for path, tensor in shaped.items() if tensor.shape[0] == batch}
    symbols: OpenDims = {path: {0: "batch"} if path in batched else {} for path in tensors}
    lengths: dict[int, str] = {}
    for tensor in batched.values():
        if tensor.dim() == 2 + tensor.is_floating_point() and tensor.shape[1] > 1:
            lengths.setdefault(tensor.shape[1], f"seq{len(lengths) + 1}" if lengths else "seq")
    for path, tensor in batched.items():
        if tensor.dim() in (2, 3) and tensor.shape[1] in lengths:
            symbols[path][1] = lengths[tensor.shape[1]]
    return symbols


def _export_skipping(
    export: Callable[[Repeats], ExportTrace], layers: list[LayerState], check: Callable[[], None]
) -> ExportTrace:
    """A failure counts only if it comes with nothing skipped, or skipping could change which attempt succeeds."""
    for hide_weights in (True, False) if layers else ():
        repeats = Repeats(layers, hide_weights=hide_weights)
        try:
            return export(repeats)
        except Exception as error:  # the model's own code can raise anything
            if _reads_values(error) or isinstance(error, TokenLoopError):
                raise
        check()  # before the slow traces of all layers
        if not repeats.missed_weights:
            break
    return export(Repeats([], hide_weights=False))


def _reads_values(error: Exception) -> bool:
    """No choice of open sizes or skipped layers gets past such an error."""
    return "DataDependent" in type(error).__name__


def _export(
    model: torch.nn.Module, arguments: Arguments, symbols: OpenDims, compact: bool, repeats: Repeats
) -> ExportTrace:
    loss_places: list[int] = []
    flat = _Flat(model, arguments, loss_places.append)
    with (
        quiet(),
        training_attention(model, compact=compact, packed=arguments.packed),
        whole_experts(model),
        whole_scans(model),
        repeats.skipping(),
        without_weights(model) as mode,
        checking_functions(_refuse_custom_gradient),
        torch.enable_grad(),
    ):
        tensors = []
        for path, tensor in arguments.tensors.items():
            # torch fixes any size of 1, so a batch of one is traced as two.
            shape = [max(size, 2) if dim in symbols[path] else size for dim, size in enumerate(tensor.shape)]
            with mode:
                tensors.append(torch.empty(shape, dtype=tensor.dtype))
        dynamic = [dict.fromkeys(dims, torch.export.Dim.AUTO) for dims in symbols.values()]
        program = torch.export.export(flat, (tensors,), dynamic_shapes=(dynamic,), strict=False)
    return ExportTrace(program, symbols, loss_places[-1], repeats.calls)


def _refuse_custom_gradient(function: type) -> None:
    """export would differentiate the Function's forward. A recording makes it opaque instead."""
    if not function.__module__.startswith("torch.") or "checkpoint" in function.__module__:
        raise NoGraphError("", f"{function.__name__} has a backward of its own")
