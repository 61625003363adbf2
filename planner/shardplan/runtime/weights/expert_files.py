"""Checkpoints hold a matrix for each expert, and transformers one stack of them. Here the stack is read in place."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardplan.compat.stored_weights import load_conversions
from shardplan.errors import InputError
from shardplan.frontend.huggingface.adapters import base_model
from shardplan.frontend.huggingface.hf_attention import hugging_face_parts
from shardplan.runtime.weights.weight_files import FLOATS, Stored


@dataclass(frozen=True)
class Stack(Stored):
    experts: tuple[tuple[Stored, ...], ...]
    """Each expert's matrices, such as its gate and up, whose rows follow one another."""

    def read(self, ranges: Sequence[tuple[int, int]], dtype: torch.dtype, device: torch.device) -> Tensor:
        part = torch.empty([end - start for start, end in ranges], dtype=dtype, device=device)
        (first, last), (low, high), *rest = ranges
        for own, matrices in zip(part, self.experts[first:last], strict=True):
            offset = 0
            for matrix in matrices:
                start, end = max(low, offset), min(high, offset + matrix.shape[0])
                if start < end:
                    rows = start - offset, end - offset
                    own[start - low : end - low] = matrix.read([rows, *rest], dtype, device)
                offset += matrix.shape[0]
        return part


def with_stacks(model: torch.nn.Module, stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """Returns the stored tensors, with a stack in place of the matrices that transformers would join."""
    base: Any = base_model(model)
    if base not in hugging_face_parts(base):
        return dict(stored)
    from transformers.core_model_loading import rename_source_key

    renamings, converters = load_conversions(base)
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    stacks: dict[str, dict[tuple[int, int], Stored]] = defaultdict(dict)
    widths: dict[str, int] = {}
    found = {}
    for key, tensor in stored.items():
        name, pattern = rename_source_key(key, renamings, converters) if "experts" in key else (key, None)
        number = re.search(r"experts\.(\d+)\.", key)
        if pattern is not None and number and _only_stacks(by_pattern[pattern]):
            patterns = by_pattern[pattern].source_patterns
            stacks[name][int(number[1]), patterns.index(pattern)], widths[name] = tensor, len(patterns)
        else:
            found[key] = tensor
            stacks.pop(name, None)  # a later file's stack wins over an earlier one's matrices
    return found | {name: _stack(name, matrices, widths[name]) for name, matrices in stacks.items()}


def _only_stacks(converter: Any) -> bool:
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    return steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


def _stack(name: str, matrices: Mapping[tuple[int, int], Stored], width: int) -> Stack:
    count, first = 1 + max(expert for expert, _ in matrices), matrices[min(matrices)]
    for expert in range(count):
        for place in range(width):
            if (matrix := matrices.get((expert, place))) is None:
                raise InputError(f"The weights lack a matrix of expert {expert} for '{name}'.")
            if matrix.shape != first.shape or len(matrix.shape) != 2:
                raise InputError(
                    f"The experts' matrices must be alike, but '{first.key}' has the shape {list(first.shape)} "
                    f"and '{matrix.key}' {list(matrix.shape)}."
                )
    experts = tuple(tuple(matrices[expert, place] for place in range(width)) for expert in range(count))
    dtype = next((each.dtype for each in matrices.values() if each.dtype not in FLOATS), first.dtype)
    return Stack(first.file, name, (count, width * first.shape[0], first.shape[1]), dtype, experts)
