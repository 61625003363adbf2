"""A loop that crops each image's patches, or merges its neighbouring ones, as one lookup for all images.

The loop's steps are run again on the numbers of the patches, as in row_origins.py.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardplan.frontend.recording.inference import CPU
from shardplan.frontend.recording.tape import Tape, TapeStep, run_step

_RESHAPES = frozenset({"view", "reshape", "flatten", "unsqueeze", "contiguous"})
_MOVES = _RESHAPES | {"__getitem__", "unbind", "split", "split_with_sizes", "permute", "transpose", "t", "T"}
_ENDS = 2
"""A patch stands as two numbers, so that a step that cuts or mixes its features shows."""


class JoinedPatches(NamedTuple):
    root: int
    """The value that has the patches: a convolution's result, or a matrix with a row for each."""
    convolution: TapeStep | None
    rows: Tensor
    """For each row of the join, the patches that it holds. Their features alternate, as `unfold` leaves them."""


def joined_patches(tape: Tape, parts: Sequence[int]) -> JoinedPatches | None:
    """Returns what the rows of these matrices hold, if they crop a convolution's result or unfold another matrix."""
    makers = {
        v: at
        for at, step in enumerate(tape.steps)
        for v in step.entry.results
        if v not in step.entry.operands
    }
    places, roots, waiting = set[int](), set[int](), list(parts)
    while waiting:
        if (value := waiting.pop()) not in makers or tape.storages[value] in tape.written:
            return None
        entry = (step := tape.steps[makers[value]]).entry
        if _name(step) in _MOVES | {"unfold"} and len(entry.operands) == 1 and entry.mode.grad:
            places.add(makers[value])
            waiting += entry.operands
        else:
            roots.add(value)
    if len(roots) != 1:
        return None
    (root,), steps = roots, [tape.steps[place] for place in sorted(places)]
    maker, shape = tape.steps[makers[root]], tape.metas[root].shape
    is_cropped = _name(maker) == "conv2d" and len(shape) == 4
    if is_cropped == any(_name(step) == "unfold" for step in steps) or not (is_cropped or len(shape) == 2):
        return None
    try:
        index = _index(tape, root, steps, parts)
    except (RuntimeError, LookupError, ValueError):  # a step does not keep a patch's features together
        return None
    return JoinedPatches(root, maker if is_cropped else None, index)


def _name(step: TapeStep) -> str:
    function = step.entry.function
    name = getattr(function, "__name__", "")
    return str(getattr(function.__self__, "__name__", "") if name == "__get__" else name)


def _index(tape: Tape, root: int, steps: Sequence[TapeStep], parts: Sequence[int]) -> Tensor:
    first, width, *rest = tape.metas[root].shape

    def feature_dim(value: int) -> int:
        """The one dimension in which the numbers are not as large as the value."""
        sizes = list(zip(numbers[value].shape, tape.metas[value].shape, strict=True))
        (dim,) = (dim for dim, (small, large) in enumerate(sizes) if small != large)
        if sizes[dim][0] * width != sizes[dim][1] * _ENDS:
            raise ValueError
        return dim

    every = torch.arange(first * math.prod(rest) * _ENDS, dtype=torch.float64, device=CPU)
    numbers = {root: every.view(first, *rest, _ENDS).movedim(-1, 1)}
    for step in steps:
        (source,), dim = step.entry.operands, feature_dim(step.entry.operands[0])
        if _name(step) in _RESHAPES:
            was, shape = tape.metas[source].shape, list(tape.metas[step.entry.results[0]].shape)
            place = math.prod(was[:dim]), was[dim]
            (new,) = (at for at, size in enumerate(shape) if (math.prod(shape[:at]), size) == place)
            shape[new] = numbers[source].shape[dim]
            numbers[step.entry.results[0]] = numbers[source].reshape(shape)
        else:
            run_step(step.entry, numbers, step.sizes, step.numbers, CPU)
    if any(feature_dim(part) != 1 for part in parts):
        raise ValueError
    left, right = torch.cat([numbers[part] for part in parts]).long().unflatten(1, (_ENDS, -1)).unbind(1)
    if (left % _ENDS).any() or (right != left + 1).any():
        raise ValueError
    patches: Tensor = left // _ENDS
    return patches
