"""Finds where a tape puts features among its tokens, and where its loss picks tokens by a mask."""

import inspect
import math
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardplan.frontend.recording.call_templates import decode
from shardplan.frontend.recording.inference import CPU
from shardplan.frontend.recording.tape import PLAN, Tape, TapeStep
from shardplan.frontend.recording.towers.row_origins import NoSlotsError, Origin, RowOrigins

_SCATTERS = ("masked_scatter", "masked_scatter_")
_PUTS = ("index_put", "index_put_")
_CROSS_ENTROPY = inspect.signature(torch.nn.functional.cross_entropy)


class Merge(NamedTuple):
    place: int
    origins: list[Origin]
    """Their rows are by sample and token, and -1 where the token gets none."""
    adds: bool


class MaskedLoss(NamedTuple):
    """A cross-entropy of `logits[mask]`, which equals one of all logits with the other labels ignored."""

    place: int
    logits: int
    labels: Tensor
    settings: tuple[int, str, float]
    """The ignored label, the reduction and the label smoothing."""


def arguments_of(step: TapeStep, operands: Any) -> tuple[Any, dict[str, Any]]:
    return decode(step.entry.template, operands, step.sizes, step.numbers, CPU)  # type: ignore[no-any-return]


def find_merges(tape: Tape, origins: RowOrigins) -> Iterator[Merge]:
    for place, step in enumerate(tape.steps):
        operands, name = step.entry.operands, origins.name(place)
        if name not in (*_SCATTERS, *_PUTS, "__setitem__") or len(operands) < 3:
            continue
        tokens, features = tape.metas[operands[0]], tape.metas[operands[-1]]
        is_embedded = len(tokens.shape) == 3 and features.shape[-1:] == tokens.shape[-1:]
        if is_embedded and tokens.dtype.is_floating_point and tape.depends_of(operands[-1:]) & PLAN:
            yield _merge(tape, origins, place)


def _merge(tape: Tape, origins: RowOrigins, place: int) -> Merge:
    tokens, *_, features = tape.steps[place].entry.operands
    taken = _taken_rows(tape, origins, place)

    def by_token(value: int) -> list[Origin]:
        found = origins.of(value, place)
        return [Origin(root, torch.cat([rows, torch.tensor([-1])])[taken]) for root, rows in found]

    maker = origins.makers.get(features)
    if (
        maker is not None
        and origins.name(maker) in ("add", "__add__")
        and not origins.is_written(features, maker)
    ):
        step = tape.steps[maker]
        terms, own = (
            step.entry.operands,
            torch.arange(taken.numel()).view_as(taken).masked_fill(taken < 0, -1),
        )
        if (
            not step.numbers
            and [tape.metas[term].shape for term in terms] == [tape.metas[features].shape] * 2
        ):
            for first, second in (terms, terms[::-1]):  # as in `tokens[mask] = tokens[mask] + features`
                if origins.moved(first) == (tokens,) and not origins.is_written(
                    tokens, origins.makers[first], place
                ):
                    picked = origins.of(first, place, until=tokens)[0].rows
                    if torch.equal(torch.cat([picked, torch.tensor([-1])])[taken], own):
                        return Merge(place, by_token(second), adds=True)
    return Merge(place, by_token(features), adds=False)


def _taken_rows(tape: Tape, origins: RowOrigins, place: int) -> Tensor:
    """For each token, the row of the features that it gets, or -1."""
    step, name = tape.steps[place], origins.name(place)
    tokens, *keys, features = step.entry.operands
    leading, count = tape.metas[features].shape[:-1], math.prod(tape.metas[features].shape[:-1])
    taken, tables = (
        torch.full((*tape.metas[tokens].shape[:2], 1), -1),
        [origins.table(k, place) for k in keys],
    )
    if name in _SCATTERS:
        mask = tables[0][..., :1] if tables[0].dim() else tables[0]
        is_by_token = mask.shape == tables[0].shape or not tables[0].stride(-1) or (tables[0] == mask).all()
        if not is_by_token or int(mask.expand_as(taken).sum()) > count:
            raise NoSlotsError
        tables = [mask]
    args, kwargs = arguments_of(
        step, [taken, *(t.cpu() for t in tables), torch.arange(count).view(*leading, 1)]
    )
    if name == "__setitem__":
        key = args[1] if isinstance(args[1], tuple) else (args[1],)
        is_plain = all(isinstance(piece, Tensor) or piece in (slice(None), ...) for piece in key)
    else:
        is_plain = name in _SCATTERS or not (kwargs.get("accumulate") or any(args[3:]))
    if not is_plain or sum(table.dim() if table.dtype == torch.bool else 1 for table in tables) > 2 + (
        name in _SCATTERS
    ):
        raise NoSlotsError
    try:
        result = step.entry.function(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        raise NoSlotsError from error
    return (taken if result is None else result).squeeze(-1)


def find_masked_losses(tape: Tape, origins: RowOrigins, masked: Set[int]) -> Iterator[MaskedLoss]:
    for place, step in enumerate(tape.steps if masked else ()):
        if origins.name(place) != "cross_entropy" or len(step.entry.operands) != 2:
            continue
        scores, labels = step.entry.operands
        picked = scores
        while picked not in masked and len(moved := origins.moved(picked)) == 1:
            picked = moved[0]
        if picked not in masked or len(tape.metas[scores].shape) != 2 or len(tape.metas[labels].shape) != 1:
            continue
        args, kwargs = arguments_of(step, step.entry.operands)
        given = _CROSS_ENTROPY.bind(*args, **kwargs)
        given.apply_defaults()
        ignored, reduction = given.arguments["ignore_index"], given.arguments["reduction"]
        (logits, rows), *others = origins.of(scores, place)
        is_usual = (
            given.arguments["size_average"] is given.arguments["reduce"] is None and reduction != "none"
        )
        if not is_usual or others or len(tape.metas[logits].shape) != 3 or len(rows.unique()) < len(rows):
            raise NoSlotsError
        every = torch.full(tape.metas[logits].shape[:2], ignored)
        every.view(-1)[rows] = origins.table(labels, place).cpu()
        yield MaskedLoss(place, logits, every, (ignored, reduction, given.arguments["label_smoothing"]))
