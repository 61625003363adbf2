"""Stand-ins for CUDA's variable-length flash attention, with the checks and the masks of torch's flash_api.cpp."""

from contextlib import contextmanager
from itertools import pairwise
from unittest.mock import patch

import torch

from shardplan.compat import dispatch
from shardplan.runtime.ops.attention import attention_kernels

FORWARD, BACKWARD = dispatch.VARLEN_ATTENTION.default, dispatch.VARLEN_ATTENTION_BACKWARD.default


def _checked(operator, args, kwargs):
    """Returns the arguments by name, and torch's own idea of the results, which also checks them against the schema."""
    blank = [each.to("meta") if torch.is_tensor(each) else each for each in args]
    given = dispatch.named_arguments(operator, args, kwargs)
    query, key, value = given["query"], given["key"], given["value"]
    assert query.dtype == key.dtype == value.dtype and query.itemsize == 2
    assert query.dim() == 3 and key.shape == value.shape and query.shape[1] % key.shape[1] == 0
    assert query.shape[2] == key.shape[2] <= 256 and query.shape[2] % 8 == 0
    assert all(
        given[name].stride(-1) == 1 for name in ("query", "key", "value", "out", "grad_out") if name in given
    )
    assert given["cum_seq_q"].shape == given["cum_seq_k"].shape and given["dropout_p"] == 0
    for side, tensor in (("q", query), ("k", key)):
        ends = given[f"cum_seq_{side}"]
        assert ends.dtype == torch.int32 and (ends[0], ends[-1]) == (0, len(tensor))
        assert 0 < ends.diff().min() <= ends.diff().max() <= given[f"max_{side}"] > 1
    return given, operator(*blank, **kwargs)


def _scores(given, query, key):
    """Each run's last query is aligned with its last key. A negative side of the window has no limit."""
    left, right = given["window_size_left"], 0 if given["is_causal"] else given["window_size_right"]
    visible = torch.zeros(len(query), len(key), dtype=torch.bool)
    for rows, keys in zip(
        *(pairwise(given[name].tolist()) for name in ("cum_seq_q", "cum_seq_k")), strict=True
    ):
        ahead = (torch.arange(*keys) - keys[1]) - (torch.arange(*rows) - rows[1])[:, None]
        visible[slice(*rows), slice(*keys)] = ((left < 0) | (-ahead <= left)) & (
            (right < 0) | (ahead <= right)
        )
    scores = torch.einsum("qhd,khd->hqk", query, _ungrouped(query, key))
    return (scores * (given["scale"] or query.shape[-1] ** -0.5)).masked_fill(~visible, -torch.inf)


def _ungrouped(query, key):
    return key.repeat_interleave(query.shape[1] // key.shape[1], 1)


def _forward(*args, **kwargs):
    given, like = _checked(FORWARD, args, kwargs)
    query, key, value = (given[name].float() for name in ("query", "key", "value"))
    scores = _scores(given, query, key)
    result = torch.einsum("hqk,khd->qhd", scores.softmax(-1), _ungrouped(query, value))
    made = result.to(like[0].dtype).contiguous(), scores.logsumexp(-1)
    assert [each.shape for each in made] == [each.shape for each in like[:2]]
    return *made, *like[2:]


@torch.enable_grad()
def _backward(*args, **kwargs):
    """As the kernel does, it takes the result and the log-sum-exps as given, whatever other keys they include."""
    given, like = _checked(BACKWARD, args, kwargs)
    leaves = query, key, value = [
        given[name].detach().float().requires_grad_() for name in ("query", "key", "value")
    ]
    sums, gradient = given["logsumexp"], given["grad_out"].float()
    assert sums.is_contiguous() and sums.shape == (query.shape[1], len(query)) and sums.dtype == torch.float32
    weights = (_scores(given, query, key) - sums[..., None]).exp()
    offset = (gradient * given["out"].detach()).sum(-1).T[..., None]
    total = (weights * (torch.einsum("qhd,khd->hqk", gradient, _ungrouped(query, value)) - offset)).sum()
    return [made.to(each.dtype) for made, each in zip(torch.autograd.grad(total, leaves), like, strict=True)]


@contextmanager
def varlen_on_cpu():
    """Half precision takes a GPU's tiles. Yields a list that names the kernels which ran."""
    ran = []

    def noting(name, kernel):
        return lambda *args, **kwargs: ran.append(name) or kernel(*args, **kwargs)

    with (
        patch.object(attention_kernels, "follows_cuda", lambda tensor: True),
        patch.object(dispatch, "VARLEN_ATTENTION", noting("varlen", _forward)),
        patch.object(dispatch, "VARLEN_ATTENTION_BACKWARD", noting("varlen backward", _backward)),
        patch.object(dispatch, "CPU_ATTENTION", noting("plain", dispatch.CPU_ATTENTION)),
    ):
        yield ran
