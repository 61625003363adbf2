"""Compiles traced kernels with torch.compile, once for all operators that are alike."""

import importlib.util
import os
import shutil
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from shardplan.compat.dispatch import SCALED_MM, FakeTensor
from shardplan.errors import InputError
from shardplan.runtime.kernels.traced_kernel import Builder, Runnable, TracedKernel

BACKEND: Any = "inductor"
MOST_SIZES = 8
"""For which one function is compiled. At further sizes it saves the same tensors, but runs operator by operator."""
KEPT_UNCOMPILED = 256

_compiled: dict[Hashable, TracedKernel] = {}
_uncompiled: dict[Hashable, TracedKernel] = {}
_sizes: Counter[Hashable] = Counter()


def run_kernel(
    kind: Hashable,
    attrs: Hashable,
    function: Callable[..., Tensor],
    operands: Sequence[Tensor],
    *,
    compiles: bool = True,
) -> Tensor:
    """Functions of one `kind` differ only in sizes, and in `attrs`. Only the first of each is traced."""
    needs = tuple(torch.is_grad_enabled() and operand.requires_grad for operand in operands)
    is_fake = any(isinstance(operand, FakeTensor) for operand in operands)
    kind = kind, needs, is_fake, compiles, *((operand.dtype, operand.device) for operand in operands)
    key = kind, attrs, *(operand.shape for operand in operands)
    if kernel := _compiled.get(key) or _uncompiled.get(key):
        return kernel(operands)
    build: Builder = _buffers_only if is_fake else lambda module: module.forward
    if compiles and not is_fake and all(operand.numel() for operand in operands):
        _sizes[kind] += 1
        if _sizes[kind] <= MOST_SIZES:
            _compiled[key] = TracedKernel(function, operands, needs, _compile)
            return _compiled[key](operands)
        warnings.warn(
            f"Kernels are compiled for {MOST_SIZES} sizes, and run uncompiled at others. Pad batches to fewer lengths.",
            stacklevel=1,
        )
    if len(_uncompiled) >= KEPT_UNCOMPILED:
        del _uncompiled[next(iter(_uncompiled))]
    _uncompiled[key] = TracedKernel(function, operands, needs, build)
    return _uncompiled[key](operands)


def _compile(module: GraphModule) -> Runnable:
    return torch.compile(module.forward, backend=BACKEND, dynamic=False)


def _buffers_only(module: GraphModule) -> Runnable:
    """For a dry run: allocates what the compiled graph would, which is its results and its products' factors."""
    graph = module.graph
    results: Any = graph.output_node().args[0]
    given = {node: slot for slot, node in enumerate(graph.find_nodes(op="placeholder"))}
    products = [node for node in graph.nodes if node.target is SCALED_MM]
    factors = [factor for product in products for factor in product.all_input_nodes]

    def run(*operands: Tensor) -> list[Tensor | None]:
        made = {node: operands[slot] for node, slot in given.items()}

        def allocate(node: Node) -> Tensor:
            if node not in made:
                like = node.meta["val"]
                made[node] = torch.empty(like.shape, dtype=like.dtype, device=like.device)
            return made[node]

        for factor in factors:
            allocate(factor)
        return [node and allocate(node) for node in results]

    return run


def require_compiler(device: torch.device, purpose: str) -> None:
    if BACKEND != "inductor":
        return
    if device.type != "cpu" and importlib.util.find_spec("triton") is None:
        raise InputError(
            f"This plan's {purpose} needs Triton, which is not installed. Run `pip install triton`."
        )
    variable, usual = ("CXX", ["clang++" if sys.platform == "darwin" else "g++"])
    if device.type != "cpu":
        variable, usual = "CC", ["gcc", "clang"]
    names = [os.environ[variable]] if os.environ.get(variable) else usual
    if not any(map(shutil.which, names)):
        raise InputError(
            f"This plan's {purpose} needs a compiler, but this machine has no {' or '.join(names)}. "
            f"Install one, name another in {variable}, or plan again without {purpose}."
        )
