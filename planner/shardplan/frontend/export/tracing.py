"""Runs `torch.export` on a model without weights, with batch and sequence left open where it allows."""

import contextlib
import io
import logging
import sysconfig
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree

from shardplan.errors import InputError, ShardplanError
from shardplan.frontend.arguments import Arguments
from shardplan.frontend.export.likeness import Layer
from shardplan.frontend.export.repeats import Call, Repeats
from shardplan.frontend.huggingface.hf_attention import hugging_face_parts, training_attention
from shardplan.frontend.huggingface.hf_experts import whole_experts
from shardplan.frontend.refusal import NoGraphError

PREFIX = "traced."
NOT_THE_MODEL = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]))


@dataclass(frozen=True)
class Trace:
    program: torch.export.ExportedProgram
    symbols: dict[str, dict[int, str]]
    """For each input, the symbol that each of its open dimensions stands for."""
    loss: int
    """Which of the program's outputs is the loss."""
    calls: list[Call]
    """The calls of layers that the program's markers stand for."""


class _Flat(torch.nn.Module):
    """The model with tensors alone going in and out, which any model can be exported as."""

    def __init__(self, model: torch.nn.Module, arguments: Arguments) -> None:
        super().__init__()
        self.traced = model
        found: dict[str, Any] = {}
        # In closures, because export puts back the attributes that a forward pass changes.
        self.fill: Callable[[list[Tensor]], Any] = lambda tensors: arguments.filled(
            dict(zip(arguments.tensors, tensors, strict=True))
        )
        self.found: Callable[[], dict[str, Any]] = lambda: found

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        args, kwargs = self.fill(tensors)
        result = self.traced(*args, **kwargs)
        outputs = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]
        loss = required_loss(result)
        outputs += [loss] * all(output is not loss for output in outputs)
        self.found().update(loss=[output is loss for output in outputs].index(True))
        return outputs


class NoLossError(InputError):
    pass


def loss_of(result: Any) -> Tensor | None:
    """The number named `loss`, or else the first floating-point one."""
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
    returned = (
        ", ".join(f"a {output.dim()}-dimensional {output.dtype}" for output in outputs[:3]) or "no tensor"
    )
    raise NoLossError(
        f"The model must return its loss, one floating-point number, but it returns {returned}. "
        "Pass it labels, or wrap it in a module whose forward computes the loss."
    )


def trace(model: torch.nn.Module, arguments: Arguments, layers: list[Layer]) -> Trace:
    """Of the `layers`, those that repeat others are skipped."""
    tensors = arguments.tensors
    opened = open_dims({path: tensor for path, tensor in tensors.items() if path not in arguments.fixed})
    symbols = {path: opened.get(path, {}) for path in tensors}
    batch_only = {path: {0: "batch"} if 0 in dims else {} for path, dims in symbols.items()}
    attempts: list[dict[str, dict[int, str]]] = [symbols, batch_only, {path: {} for path in symbols}]
    first_error = None
    for compact in (True, False) if hugging_face_parts(model) else (False,):
        for index, attempt in enumerate(attempts):
            if attempt in attempts[:index]:
                continue
            try:
                return _export_skipping(model, arguments, attempt, compact, layers)
            except ShardplanError:
                raise
            except Exception as error:  # the model's own code can raise anything
                first_error = error if not any(attempt.values()) or first_error is None else first_error
    assert first_error is not None
    raise NoGraphError(innermost_module(model, first_error), describe_failure(first_error)) from first_error


def innermost_module(model: torch.nn.Module, error: BaseException) -> str:
    """The path of the last of the model's modules whose own code led to the error."""
    # export's proxies share `vars` with their modules.
    paths = {id(vars(module)): path for path, module in model.named_modules()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    owners = [f.f_locals.get("self") for f in frames if not f.f_code.co_filename.startswith(NOT_THE_MODEL)]
    found = [paths.get(id(vars(owner))) for owner in owners if isinstance(owner, torch.nn.Module)]
    return next((path for path in reversed(found) if path is not None), "")


def open_dims(tensors: Mapping[str, Tensor]) -> dict[str, dict[int, str]]:
    """Dimension 0 is the batch. Dimension 1 of token ids, or of a batch of vectors, is a sequence."""
    shaped = {path: tensor for path, tensor in tensors.items() if tensor.dim()}
    batch = next((tensor.shape[0] for tensor in shaped.values()), None)
    batched = {path: tensor for path, tensor in shaped.items() if tensor.shape[0] == batch}
    symbols: dict[str, dict[int, str]] = {path: {0: "batch"} if path in batched else {} for path in tensors}
    lengths: dict[int, str] = {}
    for tensor in batched.values():
        if tensor.dim() == 2 + tensor.is_floating_point() and tensor.shape[1] > 1:
            lengths.setdefault(tensor.shape[1], f"seq{len(lengths) + 1}" if lengths else "seq")
    for path, tensor in batched.items():
        if tensor.dim() in (2, 3) and tensor.shape[1] in lengths:
            symbols[path][1] = lengths[tensor.shape[1]]
    return symbols


def _export_skipping(
    model: torch.nn.Module,
    arguments: Arguments,
    symbols: dict[str, dict[int, str]],
    compact: bool,
    layers: list[Layer],
) -> Trace:
    """A failure counts only if it comes with nothing skipped, or skipping could change which attempt succeeds."""
    for hide_weights in (True, False) if layers else ():
        repeats = Repeats(layers, hide_weights=hide_weights)
        with contextlib.suppress(Exception):
            return _export(model, arguments, symbols, compact, repeats)
        if not repeats.missed_weights:
            break
    return _export(model, arguments, symbols, compact, Repeats([], hide_weights=False))


def _export(
    model: torch.nn.Module,
    arguments: Arguments,
    symbols: dict[str, dict[int, str]],
    compact: bool,
    repeats: Repeats,
) -> Trace:
    flat = _Flat(model, arguments)
    with (
        quiet(),
        training_attention(model, compact=compact, packed=arguments.packed),
        whole_experts(model),
        repeats.skipping(),
        _without_weights(model) as mode,
        _refusing_custom_gradients(),
        torch.enable_grad(),
    ):
        with mode:  # torch fixes any size of 1, so a batch of one is traced as two
            tensors = [
                torch.empty(
                    [max(n, 2) if d in symbols[path] else n for d, n in enumerate(t.shape)], dtype=t.dtype
                )
                for path, t in arguments.tensors.items()
            ]
        dynamic = [dict.fromkeys(dims, torch.export.Dim.AUTO) for dims in symbols.values()]
        program = torch.export.export(flat, (tensors,), dynamic_shapes=(dynamic,), strict=False)
    return Trace(program, symbols, flat.found()["loss"], repeats.calls)


@contextlib.contextmanager
def _without_weights(model: torch.nn.Module) -> Iterator[FakeTensorMode]:
    """Puts fake CPU tensors in for the weights. On the meta device, constants made in forward lose their values."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    stand_ins: dict[int, Tensor] = {}
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            tables: list[dict[str, Any]] = [module._parameters, module._buffers]
            for table in tables:
                real = {name: tensor for name, tensor in table.items() if tensor is not None}
                for tensor in real.values():
                    with mode:
                        fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                        if isinstance(tensor, torch.nn.Parameter):
                            fake = torch.nn.Parameter(fake, tensor.requires_grad)
                    stand_ins.setdefault(id(tensor), fake)
                stack.enter_context(patch.dict(table))  # forward may also fill one that is None, or add one
                table.update({name: stand_ins[id(tensor)] for name, tensor in real.items()})
        yield mode


@contextlib.contextmanager
def _refusing_custom_gradients() -> Iterator[None]:
    """export would differentiate their forward. A recording makes them opaque instead."""
    apply, thread = vars(torch.autograd.Function)["apply"], threading.get_ident()

    def watched(cls: type, *args: Any, **kwargs: Any) -> Any:
        is_an_operators = cls.__module__.startswith("torch.") and "checkpoint" not in cls.__module__
        if not is_an_operators and threading.get_ident() == thread:
            raise NoGraphError("", f"{cls.__name__} has a backward of its own")
        return apply.__get__(None, cls)(*args, **kwargs)

    with patch.object(torch.autograd.Function, "apply", classmethod(watched)):
        yield


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """A failed export prints its half-built graph; the error that we raise says what matters."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def describe_failure(error: BaseException) -> str:
    """The cause, and the last line of the model's own code on the way to it."""
    cause = f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:300]}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_the_models(frame.filename)]
    if not frames:
        return cause
    return f"{cause}\n  at {frames[-1].filename}, line {frames[-1].lineno}: {frames[-1].line}"


def model_line() -> str:
    """The line of the model's own code that is running."""
    frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    return next((f"{Path(file).name}, line {line}" for file, line in frames if _is_the_models(file)), "")


@cache
def _is_the_models(file: str) -> bool:
    standard, installed = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")
    is_python = file.startswith((standard, "<frozen")) and not file.startswith(installed)
    return not (is_python or file.startswith((*NOT_THE_MODEL, "<eval")))
