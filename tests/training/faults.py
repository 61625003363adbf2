"""Breaks the runtime. Imported by validation ranks, it does so in the way that SHARDPLAN_TEST_FAULT names."""

import os
import time
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

from shardplan.runtime.comm import edges
from shardplan.runtime.comm.stage_links import StageLinks
from shardplan.runtime.executor import local_chunk, step_run
from shardplan.runtime.ops import expert_dispatch, local_opaque
from shardplan.validation import ties


def install(fault):
    """Faults that stop a rank strike rank 1."""
    run_steps = edges.run_steps
    if fault == "custom backward halved":
        local_opaque._Leave.backward = staticmethod(lambda context, gradient: (gradient * 0.5, None))

    def faulty(local, shape, source, steps, groups):
        kinds = [step.kind for step in steps]
        if fault == "dropped reduction" and kinds == ["all_reduce"] and len(shape) > 1:
            return local
        if dist.get_rank() == 1 and "all_gather" in kinds:
            if fault == "raises":
                raise ValueError("the fault of rank 1")
            if fault == "exits":
                os._exit(7)
            if fault == "sleeps":
                Path(os.environ["SHARDPLAN_TEST_PIDS"], "asleep").touch()
                time.sleep(3600)
        result = run_steps(local, shape, source, steps, groups)
        if fault == "swapped shard" and kinds == ["all_gather"]:
            return result.roll(result.shape[1] // 2, 1)
        return result

    edges.run_steps = faulty


def _reordered(send, links, tensors, *rest, backward, when):
    sent = [tensor.roll(1, 1) if backward == when and tensor.dim() > 1 else tensor for tensor in tensors]
    send(links, sent, *rest, backward=backward)


def _unsummed(all_reduce, tensor, *args, **kwargs):
    """The collective runs, but its result is lost."""
    return all_reduce(tensor.clone() if tensor.dim() == 2 else tensor, *args, **kwargs)


def _misdelivered(exchange, rows, *rest):
    arrived = yield from exchange(rows, *rest)
    return (
        arrived.roll(1, 0) if rows.is_floating_point() and rows.shape[1] > 1 and dist.get_rank() else arrived
    )


def _padded(exchange, rows, *rest):
    if not rows.is_floating_point():
        return (yield from exchange(rows, *rest))
    return (yield from exchange(torch.nn.functional.pad(rows, (0, 1)), *rest))[:, :-1].contiguous()


def _with_reordered_scores(bind, node, *rest):
    kernel = bind(node, *rest)
    return (lambda operands: kernel([operands[0].roll(1, 1)])) if node.kind == "ranking" else kernel


PATCHES = {
    "activations reordered": (StageLinks, "send", lambda *a, **k: _reordered(*a, **k, when=False)),
    "gradients reordered": (StageLinks, "send", lambda *a, **k: _reordered(*a, **k, when=True)),
    "tied gradient not summed": (step_run.dist, "all_reduce", _unsummed),
    "rows misdelivered": (expert_dispatch, "exchange_rows", _misdelivered),
    "rows padded": (expert_dispatch, "exchange_rows", _padded),
    "scores reordered": (local_chunk, "bind_operator", _with_reordered_scores),
    "ties left alone": (ties.Following, "settle", lambda settle, mode, kind, scores, places: places),
}
"""What to replace, and a function of the original and its arguments."""


def planted(name):
    owner, attribute, faulty = PATCHES[name]
    original = getattr(owner, attribute)
    return patch.object(owner, attribute, lambda *args, **kwargs: faulty(original, *args, **kwargs))


if "RANK" in os.environ and "SHARDPLAN_TEST_FAULT" in os.environ:
    install(os.environ["SHARDPLAN_TEST_FAULT"])
    Path(os.environ["SHARDPLAN_TEST_PIDS"], str(os.getpid())).touch()
