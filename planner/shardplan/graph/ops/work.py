"""What operators compute, keep for backward and exchange. Each function reads one device's share of a call."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from shardplan.graph.dtypes import ITEMSIZE
from shardplan.graph.nodes import Call
from shardplan.graph.ops.visibility import MASK, SEGMENTS, Reach, extra_keys, has

OUTPUT = -1
Saves = Callable[[Sequence[bool]], Sequence[int]]
"""From which operands need a gradient, the operands (or OUTPUT) that backward needs."""


def inputs(needs: Sequence[bool]) -> Sequence[int]:
    return range(len(needs))


def everything(needs: Sequence[bool]) -> Sequence[int]:
    return (*range(len(needs)), OUTPUT)


def only(*indices: int) -> Saves:
    return lambda needs: [index for index in indices if index < len(needs)]


def other_factor(needs: Sequence[bool]) -> Sequence[int]:
    """A product's gradient for one operand needs the other: a frozen weight's input is not kept."""
    return [1 - index for index in range(2) if len(needs) > 1 and needs[index]]


def other_factors(needs: Sequence[bool]) -> Sequence[int]:
    return [index for index in range(len(needs)) if any(needs[:index]) or any(needs[index + 1 :])]


def quotient(needs: Sequence[bool]) -> Sequence[int]:
    return () if len(needs) < 2 else (0, 1) if needs[1] else (1,)


def operand_bytes(call: Call, index: int) -> int:
    shape, dtype = call.shapes[index], call.dtypes[index]
    return 0 if shape is None or dtype is None else math.prod(shape) * ITEMSIZE[dtype]


def result_bytes(call: Call) -> int:
    return math.prod(call.shape) * ITEMSIZE[call.dtype]


def first_operand_bytes(call: Call) -> int:
    return operand_bytes(call, 0)


def elements(call: Call) -> int:
    return math.prod(call.shape)


def zero(call: Call) -> int:
    return 0


def before_unbroadcast(call: Call, needs: Sequence[bool]) -> int:
    """The gradient of a broadcast factor has the result's size before it is summed."""
    summed = any(need and shape != call.shape for need, shape in zip(needs, call.shapes, strict=True))
    return result_bytes(call) if summed else 0


def all_bytes(call: Call) -> int:
    return result_bytes(call) + sum(operand_bytes(call, index) for index in range(len(call.shapes)))


def lookup_bytes(call: Call) -> int:
    """A lookup reads only the rows that it returns."""
    return 2 * result_bytes(call)


def matmul_flops(call: Call) -> float:
    return 2.0 * math.prod(call.shape) * call.operand(0)[-1]


def einsum_flops(call: Call) -> float:
    terms = call.attrs["equation"].replace(" ", "").partition("->")[0].split(",")
    sizes: dict[str | int, int] = {}
    for term, shape in zip(terms, call.shapes, strict=True):
        before, _, after = term.partition("...")
        spare = len(shape or ()) - len(before) - len(after)
        letters: list[str | int] = [*before, *range(-spare, 0), *after]
        for letter, size in zip(letters, shape or (), strict=True):
            sizes[letter] = max(size, sizes.get(letter, 1))
    return 2.0 * math.prod(sizes.values())


def pattern_flops(rule: Callable[[Call], Any], call: Call) -> float:
    """A user's operator that sums over a factor of several operands is priced as a product."""
    factoring = rule(call)
    summed = factoring.sizes.keys() - {factor for dim in factoring.result for factor in dim}
    return 2.0 * math.prod(factoring.sizes.values()) if summed and len(call.shapes) > 1 else 0.0


def convolution_flops(call: Call) -> float:
    return 2.0 * math.prod(call.shape) * math.prod(call.operand(1)[1:])


def transposed_convolution_flops(call: Call) -> float:
    return 2.0 * math.prod(call.operand(0)) * math.prod(call.operand(1)[1:])


def score_count(call: Call) -> int:
    return math.prod(call.shape[:-1]) * call.operand(1)[-2]


def attention_flops(call: Call) -> float:
    """Both products over every query and key, as MFU counts them."""
    return 2.0 * score_count(call) * (call.operand(0)[-1] + call.shape[-1]) * counted_share(call)


def counted_share(call: Call) -> float:
    """A tower attends within each image or window, so the scores between them are no part of the model."""
    if call.attrs.get("is_causal") or call.attrs.get("unfused") or not call.attrs.get("segment_length"):
        return 1.0
    reach = Reach.of(call)
    return reach.scores(0, reach.tokens) / reach.tokens**2


def attention_density(call: Call) -> float:
    """The share of the scores that a fused kernel computes. Of ranks that split segments, it is the busiest one's."""
    reach, queries, keys = Reach.of(call), call.shape[-2], call.operand(1)[-2]
    if call.attrs.get("unfused") or not queries or not keys:
        return 1.0
    tokens = reach.tokens
    if not has(call, SEGMENTS) or queries >= tokens:
        seen = reach.scores(0, tokens) / tokens
    elif is_zigzag(call):
        half = queries // 2
        starts = range(0, tokens // 2, half)
        seen = max(
            reach.scores(at, at + half) + reach.scores(tokens - at - half, tokens - at) for at in starts
        )
        seen /= queries
    else:
        seen = max(reach.scores(at, min(at + queries, tokens)) for at in range(0, tokens, queries)) / queries
    return (seen + extra_keys(call)) / keys


def skipped_share(call: Call) -> float:
    """Of the scores that MFU counts, the share that windows and segments leave out. Causal masks count as whole."""
    reach = Reach.of(call)
    return (
        max(1 - attention_density(call) / counted_share(call) * (2 if reach.is_causal else 1), 0)
        if reach.window < reach.tokens
        else 0
    )


def attention_stash(call: Call) -> int:
    """A fused kernel keeps one number a query. Unfused attention keeps its probabilities."""
    if not call.attrs.get("unfused"):
        # A zigzag also keeps its result from before it is swapped back.
        swapped = is_zigzag(call) and call.operand(1)[2] > call.shape[2]
        return 4 * math.prod(call.shape[:-1]) + (result_bytes(call) if swapped else 0)
    itemsize = ITEMSIZE[call.dtype]
    dropped = itemsize + 1 if call.attrs.get("dropout_p") else 0
    return score_count(call) * (itemsize * (2 if call.attrs.get("softcap") else 1) + dropped)


def attention_workspace(call: Call) -> int:
    return 2 * score_count(call) * ITEMSIZE[call.dtype] if call.attrs.get("unfused") else 0


def attention_bytes(call: Call) -> int:
    return all_bytes(call) + 2 * (attention_workspace(call) + attention_stash(call))


def row_statistics(call: Call) -> int:
    """A mean and a deviation in float32 for each normalised row."""
    return 8 * math.prod(call.shape[: len(call.shape) - len(call.attrs.get("normalized_shape", (0,)))])


@dataclass(frozen=True, slots=True)
class InnerCollective:
    """A collective inside an operator, over the mesh axes that split these factors."""

    factors: tuple[str, ...]
    kind: str
    forward_bytes: int
    backward_bytes: int = 0
    single_pass: bool = False
    """Needed only if the step is one micro-batch; with more, the value is computed beforehand."""


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(f"d{dim}" for dim in range(count))


def class_loss_exchanges(call: Call) -> list[InnerCollective]:
    """Split classes share a maximum and two sums for each token; a mean needs the count of all labels."""
    logits = call.operand(0)
    tokens = math.prod(logits[:1] + logits[2:]) * max(ITEMSIZE[call.dtype], 4)
    exchanges = [InnerCollective(("v",), "all_reduce", nbytes) for nbytes in (tokens, 2 * tokens)]
    if call.attrs.get("reduction", 1) == 1:
        exchanges.append(InnerCollective(("b", *_numbered(len(logits))), "all_reduce", 8, single_pass=True))
    return exchanges


def batch_norm_exchanges(call: Call) -> list[InnerCollective]:
    if not call.attrs.get("training"):
        return []
    nbytes = 2 * call.shape[1] * 8
    return [InnerCollective(_numbered(len(call.shape)), "all_reduce", nbytes, nbytes)]


def is_zigzag(call: Call) -> bool:
    """Whether split queries can be balanced: they split evenly, and no mask has a row for each of them."""
    if not call.attrs.get("is_causal") or call.attrs.get("unfused") or len(call.shape) != 4:
        return False
    rows = any(
        shape is not None and len(shape) > 1 and shape[-2] > 1 for shape in call.shapes[MASK : MASK + 1]
    )
    queries = call.shape[2]
    return (
        not rows
        and not extra_keys(call)
        and queries > 0
        and queries % 2 == 0
        and call.operand(1)[2] % queries == 0
    )


def attention_exchanges(call: Call) -> list[InnerCollective]:
    """Split causal queries swap their second half with the mirror device, so that all do equal work."""
    if not is_zigzag(call):
        return []
    halves = operand_bytes(call, 0) // 2, result_bytes(call) // 2
    return [InnerCollective(("s",), "permute", half, half) for half in halves]
