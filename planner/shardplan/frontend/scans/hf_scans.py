"""Makes a model trace each of transformers' scans as one operator.

transformers marks the functions that have a kernel with the kernel's name. That name says which scan a function may
be, and a run on a few numbers shows whether it is. Any other function or call stays as the model wrote it.
"""

import inspect
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from shardplan.compat.huggingface import KernelFunction, kernel_functions
from shardplan.compat.patches import patched
from shardplan.errors import InputError
from shardplan.frontend.scans.conventions import BY_ENDS, BY_NUMBERS, CONVENTIONS, WHOLE_MIXERS
from shardplan.frontend.scans.recurrences import RECURRENCES
from shardplan.frontend.scans.scan_markers import apply_scan
from shardplan.graph.ops.scan_ops import CAUSAL_CONV, SCANS

_KINDS = {convention.kernel: kind for kind, convention in CONVENTIONS.items()}
_FAMILY = re.compile(r"transformers\.models\.(\w+)\.modeling_\1")
_ONLY_IN_KERNELS = (BY_NUMBERS, BY_ENDS, "z")
_SAME_MEANING = ("chunk_size", "use_mambapy", "use_associative_scan")
"""Arguments that only choose how the result is computed."""
NO_LIMIT = 1e38
"""Configs write such a number for infinity, which JSON lacks."""
_PROBE_SIZES = {"b": 2, "s": 7, "h": 4, "g": 2, "p": 3, "n": 5}
_PROBE_SETTINGS: dict[str, tuple[Any, Any]] = {
    "activation": (None, "silu"),
    "dilation": (1, 2),
    "chunk_size": (8, 3),
    "dt_limit": ((0.0, math.inf), (0.9, 1.2)),
}


Numbering = Callable[[Tensor, Tensor], Tensor]
"""From the ends of packed documents, and a tensor with one entry for each token, to each token's document."""


def _numbered(ends: Tensor, tokens: Tensor) -> Tensor:
    return (torch.arange(tokens.shape[1], device=ends.device)[:, None] >= ends[1:]).sum(-1)


def _kernel_functions(model: nn.Module) -> Iterator[tuple[ModuleType, str, KernelFunction]]:
    homes = {base.__module__ for kind in set(map(type, model.modules())) for base in kind.__mro__}
    for module in filter(None, map(sys.modules.get, sorted(homes))):
        yield from ((module, name, own) for name, own in kernel_functions(module).items())


def reads_document_ends(model: nn.Module) -> bool:
    """Whether it has a scan that `cu_seq_lens_q` keeps within documents, as `position_ids` do not."""
    kinds = (_KINDS.get(own.kernel) for _, _, own in _kernel_functions(model))
    return any(CONVENTIONS[kind].documents == BY_ENDS for kind in kinds if kind)


@contextmanager
def whole_scans(
    model: nn.Module, is_wanted: Callable[[], bool] = lambda: True, numbering: Numbering = _numbered
) -> Iterator[None]:
    """On this thread, while `is_wanted()`, the scans of the model's classes are operators."""
    with ExitStack() as stack:
        for module, name, own in _kernel_functions(model):
            if own.kernel in WHOLE_MIXERS or (own.kernel in _KINDS and _computes_its_scan(own)):
                stack.enter_context(patched(module, name, partial(_intercepted, own, is_wanted, numbering)))
        yield


def _intercepted(
    own: KernelFunction, is_wanted: Callable[[], bool], numbering: Numbering, /, *args: Any, **kwargs: Any
) -> Any:
    if own.kernel in WHOLE_MIXERS:  # PyTorch's version gives None
        return (own.fallback if is_wanted() else own.function)(*args, **kwargs)
    # An eager call must keep documents apart as a graph does.
    is_operator = is_wanted() or kwargs.get(BY_NUMBERS) is not None
    result = _as_operator(_KINDS[own.kernel], own, numbering, args, kwargs) if is_operator else None
    return own.function(*args, **kwargs) if result is None else result


def _as_operator(kind: str, own: KernelFunction, numbering: Numbering, args: Any, kwargs: Any) -> Any:
    """Returns what the function would, or None if the call means more than the operator does."""
    scan, convention = SCANS[kind], CONVENTIONS[kind]
    bound = inspect.signature(own.fallback).bind(*args, **kwargs)
    bound.apply_defaults()
    given = dict(bound.arguments)
    given |= {n: x for n, x in given.pop("kwargs", {}).items() if n in (*own.parameters, *_ONLY_IN_KERNELS)}
    data = [given.pop(name) for name in (*convention.leading, *convention.named)]
    settings = {name: given.pop(name) for name in convention.settings}
    initial, final = given.pop(convention.initial, None), given.pop(convention.final, False)
    documents = given.pop(BY_NUMBERS, None) if convention.documents else None
    ends = given.pop(BY_ENDS, None) if convention.documents == BY_ENDS else None
    if any(value is not None for name, value in given.items() if name not in _SAME_MEANING):
        return None
    pairs = zip((*data, initial), scan.operands, strict=False)
    if any(operand is not None and operand.dim() != len(dims) for operand, dims in pairs):
        return None
    samples, length = data[0].shape[0], data[0].shape[scan.operands[0].index("s")]
    if length == 0 or (initial is not None and (documents is not None or ends is not None)):
        return None
    if final and documents is not None:  # with a cache, transformers' attention would ignore the documents
        raise InputError("Packed documents have no one state to cache. With seq_idx, pass use_cache=False.")
    if ends is not None:
        if final or samples != 1:  # the kernel has a state for each document, and takes one sample
            return None
        documents = numbering(ends, data[0][:, :, 0, 0])
    operands = *data, initial, None if documents is None else documents.expand(samples, length)
    home = _FAMILY.fullmatch(own.fallback.__module__)
    run = partial(apply_scan, kind, operands, family=home[1] if home else "", **_attributes(settings))
    if (activation := settings.get("activation")) not in (None, "silu", "swish"):
        from transformers.activations import ACT2FN

        return ACT2FN[activation](run())
    if final:
        return run(), run(output=1)
    return (run(), None) if convention.always_pairs else run()


def _attributes(settings: Mapping[str, Any]) -> dict[str, Any]:
    attrs = dict(settings)
    if "activation" in attrs:
        attrs["activation"] = "silu" if attrs["activation"] in ("silu", "swish") else None
    if "dt_limit" in attrs:
        attrs["dt_limit"] = tuple(float(end) if end < NO_LIMIT else math.inf for end in attrs["dt_limit"])
    return attrs


@lru_cache(maxsize=256)
def _computes_its_scan(own: KernelFunction) -> bool:
    """Whether its PyTorch function gives the recurrence's numbers: with no option, and with all."""
    kind, generator = _KINDS[own.kernel], torch.Generator().manual_seed(0)
    scan, convention = SCANS[kind], CONVENTIONS[kind]

    def drawn(dims: str) -> Tensor:
        shape = [_PROBE_SIZES[dim] for dim in dims]
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 0.4

    def agrees(operands: Sequence[Any], settings: Mapping[str, Any]) -> bool:
        found = convention.call(own.fallback, operands, settings, final=True)
        pairs = zip(found, RECURRENCES[kind](*operands, **settings), strict=True)
        compared = list(pairs)[: 1 if kind == CAUSAL_CONV else 2]
        return all(a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=1e-5) for a, b in compared)

    def probe(full: bool) -> bool:
        operands = [
            *map(drawn, scan.data.split(",")),
            drawn(scan.state) if full and convention.initial else None,
        ]
        return agrees(operands, {n: _PROBE_SETTINGS.get(n, (False, True))[full] for n in convention.settings})

    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
            return probe(False) and probe(True)
    except (TypeError, ValueError, RuntimeError, AttributeError, IndexError):  # it takes other arguments
        return False
