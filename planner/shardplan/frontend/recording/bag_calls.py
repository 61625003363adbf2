"""Records `embedding_bag`, and a sparse `embedding`, as bag lookups.

Offsets tie each bag to the next, and ragged ids change in number. So these are worked out while recording, and become
inputs of the graph: each bag's start and length, which can be split with the batch, and the ids, of any number.
"""

import inspect
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from shardplan.frontend.ops.bags import NO_PADDING, bag_lookup
from shardplan.frontend.recording.call_templates import UnrecordableError
from shardplan.frontend.recording.tape import PLAN, WEIGHTS, Kind
from shardplan.graph.ops.bag_op import RAGGED, BagMode

if TYPE_CHECKING:
    from shardplan.frontend.recording.recorder import Recorder

_SIGNATURES = {each: inspect.signature(each) for each in (functional.embedding, functional.embedding_bag)}


def record_lookup(recorder: "Recorder", function: Any, args: Any, kwargs: Any) -> Any:
    """Gives the lookup's result, or NotImplemented for a call that is to be noted as any other."""
    if function not in _SIGNATURES or (function is functional.embedding and not kwargs.get("sparse")):
        return NotImplemented
    bound = _SIGNATURES[function].bind(*args, **kwargs)
    bound.apply_defaults()
    call = bound.arguments
    table, ids, offsets = call["weight"], call["input"], call.get("offsets")
    mode, weights = call.get("mode", BagMode.SINGLE.value), call.get("per_sample_weights")
    if call["max_norm"] is not None or not _is_valid(
        call
    ):  # torch renormalises rows in place, or says what is wrong
        return NotImplemented
    rows = recorder.tape.metas[recorder.value_of(table)].shape[0]
    padding = NO_PADDING if call["padding_idx"] is None else call["padding_idx"] % rows
    starts = lengths = None
    if offsets is not None:
        starts, lengths = _spans(recorder, offsets, len(ids), call["include_last_offset"])
        ids = _ragged(recorder, ids, len(starts))
        weights = None if weights is None else _ragged(recorder, weights, len(starts))
    settings = {"mode": mode, "padding_idx": padding, "sparse": bool(call["sparse"])}
    return recorder.record(bag_lookup, "", (table, ids, weights, starts, lengths), settings)


def _is_valid(call: dict[str, Any]) -> bool:
    table, ids, offsets, mode = call["weight"], call["input"], call.get("offsets"), call.get("mode")
    padding = call["padding_idx"] or 0
    if (
        table.dim() != 2
        or ids.dtype not in (torch.int32, torch.int64)
        or not -len(table) <= padding < len(table)
    ):
        return False
    if mode is None:
        return True
    return bool(
        (ids.dim() == 2 if offsets is None else ids.dim() == offsets.dim() == 1)
        and mode in (BagMode.SUM, BagMode.MEAN, BagMode.MAX)
        and (call["per_sample_weights"] is None or mode == BagMode.SUM)
        and not (call["sparse"] and mode == BagMode.MAX)
    )


def _spans(recorder: "Recorder", offsets: Tensor, count: int, has_last: bool) -> tuple[Tensor, Tensor]:
    if (known := _worked_out(recorder, offsets)) is None:
        raise UnrecordableError("takes the offsets of its bags from activations")
    edges = (
        known.long()
        if has_last
        else torch.cat([known.long(), known.new_full((1,), count, dtype=torch.int64)])
    )
    lengths = edges.diff()
    if not len(lengths) or bool((lengths < 0).any() | (edges[0] < 0) | (edges[-1] > count)):
        raise UnrecordableError("has offsets that do not rise through its ids")
    return _new_input(recorder, "starts", edges[:-1]), _new_input(recorder, "lengths", lengths)


def _ragged(recorder: "Recorder", tensor: Tensor, bags: int) -> Tensor:
    """Gives a list with an entry for each id a length of its own. If it is learned, its inputs get that."""
    tape = recorder.tape
    if (known := _worked_out(recorder, tensor)) is not None:
        tensor = _new_input(recorder, "list", known.detach())
    for value in _inputs_of(recorder, tensor):
        if tape.metas[value].shape[:1] == (len(tensor),) and (known is not None or len(tensor) != bags):
            tape.ragged.setdefault(tape.sources[value].name, f"{RAGGED}{len(tape.ragged) + 1}")
    return tensor


def _worked_out(recorder: "Recorder", tensor: Tensor) -> Tensor | None:
    """Returns the tensor's values, unless they depend on a weight. Its inputs then leave the graph, if unread."""
    value = recorder.value_of(tensor)
    if recorder.tape.depends_of([value]) & (PLAN | WEIGHTS) or tensor.requires_grad:
        return None
    recorder.tape.replaced.update(_inputs_of(recorder, tensor))
    return recorder.evaluate([value])[0]


def _inputs_of(recorder: "Recorder", tensor: Tensor) -> list[int]:
    tape, value = recorder.tape, recorder.value_of(tensor)
    read = {
        value,
        *(each for at in tape.needed([value], sizes=False) for each in tape.steps[at].entry.operands),
    }
    return sorted(each for each in read if each in tape.sources and tape.sources[each].kind is Kind.INPUT)


def _new_input(recorder: "Recorder", what: str, tensor: Tensor) -> Tensor:
    return recorder.input(f"bags:{what}{len(recorder.tape.sources)}", tensor)
