"""The attention operator against a dense mask written out entry by entry: its values, its work and its price."""

import random
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

from shardplan.compat import dispatch
from shardplan.frontend.ops.attention import attend
from shardplan.graph.nodes import Call
from shardplan.graph.ops.ring_steps import Ring, step_shares
from shardplan.graph.ops.visibility import Reach
from shardplan.graph.ops.work import attention_density
from shardplan.runtime.ops.attention import tiles
from shardplan.runtime.ops.local_attention import attend_locally
from tests.training.varlen import varlen_on_cpu


def dense_mask(length, is_causal, window, segments=None, blocks=None):
    def sees(query, key):
        low, high = sorted((query, key))
        if segments and len(set(segments[low : high + 1])) > 1:
            return False
        if is_causal and key > query:
            return bool(blocks) and blocks[query] == blocks[key] >= 0
        return window is None or high - low < window

    return torch.tensor([[sees(query, key) for key in range(length)] for query in range(length)])


def runs(rng, length, values):
    """Equal values come back, so that only a run makes a segment."""
    found, rate = [rng.choice(values)], rng.choice([0, 0.1, 0.3, 1])
    while len(found) < length:
        found.append(rng.choice(values) if rng.random() < rate else found[-1])
    return found


def random_call(seed, dtype):
    """Returns the operands, the queries' spans, the attributes, and the mask that they stand for."""
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    batch, length, is_causal = rng.randint(1, 3), rng.randint(4, 26), rng.random() < 0.7
    window, awkward = (
        rng.choice([None, rng.randint(1, length + 1)]),
        rng.choice(["padding", "blocks", "cap", "extra", *[""] * 5]),
    )
    segments = rng.choice(
        [None, *([runs(rng, length, range(3)) for _ in range(n)] for n in (1, batch, batch))]
    )
    blocks = [runs(rng, length, range(-1, 2)) for _ in range(batch)] if awkward == "blocks" else None
    by_sample = [
        [each and each[sample % len(each)] for each in (segments, blocks)] for sample in range(batch)
    ]
    visible = torch.stack([dense_mask(length, is_causal, window, *each) for each in by_sample])[:, None]
    first, second, third = sorted(rng.sample(range(length), 3))
    spans = rng.choice(
        [[(0, length)], [(first, third - first)], [(first, second - first), (third, length - third)]]
    )
    visible = torch.cat([visible[:, :, start : start + size] for start, size in spans], 2)
    has_sinks, mask = awkward == "padding" or rng.random() < 0.4, None
    if awkward == "padding":
        visible = visible & (mask := torch.rand(batch, 1, 1, length) < 0.8)
    elif awkward == "extra":
        visible = torch.cat([visible, mask := torch.rand(*visible.shape[:-1], rng.randint(1, 4)) < 0.5], -1)
        mask = rng.choice([mask, mask.to(dtype).log()])
    key_heads, (rows, keys) = rng.choice([1, 2, 4]), visible.shape[2:]
    shapes = (rows, 4), (keys, key_heads), (keys, key_heads)
    trained = [torch.randn(batch, *shape, 8).to(dtype).transpose(1, 2).requires_grad_() for shape in shapes]
    sinks = torch.randn(4).to(dtype).requires_grad_() if has_sinks else None
    numbers = [each and torch.tensor(each) for each in (segments, blocks)]
    attrs = {"is_causal": is_causal, "window": window, "scale": 0.3, "extra_keys": awkward == "extra"}
    return (
        [*trained, mask, sinks, *numbers],
        spans,
        attrs | ({"softcap": 2.0} if awkward == "cap" else {}),
        visible,
    )


def formula(visible, softcap, query, key, value, sinks=None):
    key, value = (part.repeat_interleave(4 // key.shape[1], 1) for part in (key, value))
    scores = query @ key.mT * 0.3
    weights = (torch.tanh(scores / softcap) * softcap if softcap else scores).exp() * visible
    return (
        weights
        / (weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None]))
        @ value
    )


@pytest.mark.parametrize("way", ["on the CPU", "as on a GPU", "densely", "unfused"])
def test_values_and_gradients_are_those_of_the_dense_mask(way):
    dtype, tolerance = (torch.bfloat16, 4e-2) if way == "as on a GPU" else (torch.float64, 1e-9)
    for seed in range(120 if way == "on the CPU" else 50):
        operands, spans, attrs, visible = random_call(seed, dtype)
        trained = [each for each in operands if each is not None and each.requires_grad]
        exact = [each.detach().double().requires_grad_() for each in trained]
        expected = formula(visible, attrs.get("softcap"), *exact)
        gradient = torch.randn(expected.shape).to(dtype)
        with patch.object(tiles, "BLOCK", 5), varlen_on_cpu() if way == "as on a GPU" else nullcontext():
            if way == "densely":
                positions = torch.cat([torch.arange(size) + start for start, size in spans])
                result = attend(*operands, **attrs, positions=positions)
            else:
                result = attend_locally(operands, spans, attrs | {"unfused": way == "unfused"})
            found = result, *torch.autograd.grad(result, trained, gradient)
        for got, want in zip(
            found, (expected, *torch.autograd.grad(expected, exact, gradient.double())), strict=True
        ):
            assert (got - want).abs().max() <= tolerance * max(want.abs().max(), 1), f"seed {seed}"


@pytest.mark.parametrize("kind", ["packed", "window"])
def test_backward_uses_the_dropout_that_forward_drew(kind):
    """The result is linear in the values, so their gradient gives it back only under the same draws."""
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 2, 2, 20, 8, dtype=torch.float64)
    segments = (torch.rand(2, 20) < 0.2).cumsum(1) if kind == "packed" else None
    operands = [query, key, value.requires_grad_(), None, torch.randn(2).double(), segments, None]
    attrs = {"is_causal": True, "window": 6 if kind == "window" else None}
    with patch.object(tiles, "BLOCK", 5):
        result = attend_locally(operands, [(0, 20)], attrs | {"dropout_p": 0.5})
        result.sum().backward()
    torch.testing.assert_close((value.grad * value).sum(), result.sum())
    assert not torch.allclose(result, attend_locally(operands, [(0, 20)], attrs))


def uniform(rng, length):
    """Returns the attributes of equal documents in equal chunks, and their segments."""
    document, chunk, window = (rng.choice([None, rng.randint(1, length)]) for _ in range(3))
    is_causal = rng.random() < 0.6
    segments = [
        (at // (document or length), at % (document or length) // (chunk or length)) for at in range(length)
    ]
    attrs = {
        "is_causal": is_causal,
        "window": window,
        "segment_length": chunk,
        "document_length": document or 0,
    }
    return attrs, segments


def area(length, attrs, segments):
    """The mask, with half of each score that the causal diagonal or a window's edge cuts through."""
    is_causal, window = attrs["is_causal"], attrs["window"]
    inner, outer = (dense_mask(length, is_causal, each, segments) for each in (window, window and window + 1))
    return (inner.double() + outer) / 2 - torch.eye(length) / 2 * is_causal


def priced_call(rows, length, attrs):
    query, key = (1, 1, rows, 8), (1, 1, length, 8)
    return Call((query, key, key, None, None, (1, length)), ("float32",) * 6, query, "float32", attrs)


def test_the_price_counts_the_scores_of_the_busiest_rank():
    for seed in range(60):
        rng = random.Random(seed)
        ranks, half = rng.randint(1, 4), rng.randint(1, 4)
        length = 2 * half * ranks
        attrs, segments = uniform(rng, length)
        halves = area(length, attrs, segments).view(ranks, 2, -1).sum(-1)
        late = halves[:, 1].flip(0) if attrs["is_causal"] else halves[:, 1]
        priced = attention_density(priced_call(2 * half, length, attrs)) * 2 * half * length
        assert priced == pytest.approx(float((halves[:, 0] + late).max())), f"seed {seed}"


def test_the_price_counts_the_busiest_member_of_each_step_of_a_ring():
    for seed in range(40):
        rng = random.Random(seed)
        members, block = rng.randint(2, 5), 2 * rng.randint(1, 3)
        attrs, segments = uniform(rng, members * block)
        attrs["window"] = None
        scores, ring = area(members * block, attrs, segments), Ring(members, attrs["is_causal"])
        shares, part = (
            step_shares(ring, Reach.of(priced_call(block, members * block, attrs))),
            block // (1 + ring.is_causal),
        )
        by_member = torch.zeros(members, members)
        for step in range(members):
            for member in range(members):
                queries, keys = ring.starts(member, block), ring.starts(ring.behind(member, step), block)
                for row, column in ring.pairs(member, step):
                    by_member[step, member] += (
                        scores.narrow(0, queries[row], part).narrow(1, keys[column], part).sum()
                    )
        assert [share * part**2 for share in shares.steps] == pytest.approx(by_member.amax(1).tolist()), seed
        own = scores.view(members, block, members, block).sum((1, 3)).diag() * ring.is_causal
        assert float(by_member.sum() + own.sum()) == pytest.approx(float(scores.sum()))
        assert not ring.is_causal or shares.own * block**2 / 2 == pytest.approx(float(own.max()))


@pytest.mark.parametrize(("document", "window", "most"), [(300, None, 1.0), (0, 512, 1.5), (1500, 512, 1.6)])
def test_the_kernels_compute_what_is_priced(document, window, most):
    """On the CPU, a window's blocks also compute the corners that their masks hide."""
    length, kernel, scores = 4096, dispatch.CPU_ATTENTION, []

    def counting(query, key, value, dropout, is_causal, **rest):
        scores.append(query.shape[2] * key.shape[2] / (1 + is_causal))
        return kernel(query, key, value, dropout, is_causal, **rest)

    attrs = {"is_causal": True, "window": window, "document_length": document}
    segments = torch.arange(length)[None] // (document or length)
    with patch.object(dispatch, "CPU_ATTENTION", counting):
        attend_locally([*torch.randn(3, 1, 1, length, 8), None, None, segments, None], [(0, length)], attrs)
    priced = attention_density(priced_call(length, length, attrs)) * length**2
    assert 0.999 <= sum(scores) / priced <= most + 0.001
