"""Reductions of sharded tensors against torch, and faults that other sharding systems have had."""

import itertools
import math
import random
import time

import pytest
import torch
import torch.distributed as dist

from shardplan.errors import InputError
from shardplan.resharding import all_layouts
from shardplan.runtime import Groups, Sharded
from tests.ranks import all_coords, chunk_of, on_ranks, settle

MESH, KINDS = (2, 2), ("sum", "prod", "max", "min")
VALUES = {
    torch.float32: [-2.0, 0.5, 1.0, 1.0, 2.0, 3.0] * 4 + [math.inf, -math.inf, math.nan],
    torch.bfloat16: [-1.0, 0.5, 1.0, 2.0],
    torch.int8: [-128, -3, 1, 100, 127],
    torch.int64: [-5, -2, -1, 2**40 + 1],
    torch.uint8: [0, 3, 200],
    torch.bool: [False, False, True],
}


def in_torch(whole, kind, dim, keepdim, dtype):
    dims = tuple(range(whole.ndim)) if dim is None else (dim,)
    if kind == "sum":
        return whole.sum(dims, keepdim=keepdim, dtype=dtype)
    if kind == "prod" and dim is None:
        return whole.prod(dtype=dtype).reshape((1,) * whole.ndim * keepdim)
    if kind == "prod":
        return whole.prod(dim, keepdim=keepdim, dtype=dtype)
    return getattr(whole.to(dtype or whole.dtype), f"a{kind}")(dims, keepdim=keepdim)


def random_reductions():
    chance, layouts, at = random.Random(0), all_layouts(2, 2, KINDS), all_coords(MESH)[dist.get_rank()]
    for (dtype, values), kind, _ in itertools.product(VALUES.items(), KINDS, range(14)):
        shape, layout = chance.choice([(4, 4), (5, 3), (1, 2)]), chance.choice(layouts)
        draws = {
            c: torch.tensor(chance.choices(values, k=math.prod(shape)), dtype=dtype).view(shape)
            for c in all_coords(MESH)
        }
        terms = {c: draws[tuple(x * (axis in layout.partial) for axis, x in enumerate(c))] for c in draws}
        dim, keepdim = chance.choice([None, 0, -1]), chance.random() < 0.5
        result = chance.choice([None, None, torch.float64 if dtype.is_floating_point else torch.int32])
        tensor = Sharded.from_local(chunk_of(terms[at], layout, MESH, at), shape, MESH, layout)
        with Groups.of(MESH).recording() as log:
            reduced = getattr(tensor, kind)(dim, keepdim=keepdim, dtype=result)
        case = f"{kind} of {shape} {dtype} {layout} along {dim} in {result}"
        assert layout.pending or not log, case
        expected = in_torch(settle(terms, layout)[at], kind, dim, keepdim, result)
        torch.testing.assert_close(
            reduced.whole(), expected, equal_nan=True, msg=lambda text, c=case: f"{c}: {text}"
        )


def test_reductions_equal_torch_and_communicate_only_when_needed():
    on_ranks(random_reductions, 4)


def on_two_ranks():
    rank = dist.get_rank()
    assert Sharded.from_whole(torch.arange(12.0).view(3, 4), 2, "S0,R").mean().whole() == 5.5
    assert Sharded.from_whole(torch.arange(4.0).view(1, 4), 2, "S0,R").mean().whole() == 1.5

    total = Sharded.from_whole(torch.arange(10), 2, "S0").sum()
    assert str(total.layout) == "+sum0" and total.whole() + 10 == total.whole() + torch.tensor(10) == 55

    pending = Sharded.from_local(torch.tensor([[1, 4], [5, 0]][rank]), (2,), 2, "R+sum0")
    assert [getattr(pending, kind)().whole().item() for kind in KINDS] == [10, 24, 6, 4]

    # Rounding each rank's 257 and -256 to bf16 would give 0.
    assert (
        Sharded.from_whole(torch.tensor([256, 1, -256, 0], dtype=torch.bfloat16), 2, "S0").sum().whole() == 1
    )
    assert Sharded.from_whole(torch.zeros(0), 2, "S0").prod().whole() == 1
    with pytest.raises(InputError, match="is empty"):
        Sharded.from_whole(torch.zeros(0), 2, "S0").max()

    local = torch.ones(2 - rank, requires_grad=True)
    Sharded.from_local(local, (3,), 2, "S0").mean().whole().backward()
    torch.testing.assert_close(local.grad, torch.full_like(local, 1 / 3))

    *terms, other = torch.randint(-9, 9, (3, 8, 8, 4), generator=torch.Generator().manual_seed(0))
    for _ in range(100):
        time.sleep(0.002 * rank)
        split = Sharded.from_local(terms[rank], (8, 8, 4), 2, "R,R,R+sum0").to("S0,R,R")
        product = split.local * Sharded.from_whole(other, 2, "S0,R,R").local
        assert torch.equal(Sharded.from_local(product, (8, 8, 4), 2, "S0,R,R").whole(), sum(terms) * other)


def on_four_ranks():
    rank, whole = dist.get_rank(), torch.arange(50.0).view(5, 10).sqrt()
    rows = Sharded.from_whole(whole, 4, "R,R").to("S0,R")
    assert len(rows.local) == [2, 2, 1, 0][rank] and torch.equal(rows.whole(), whole)

    nested = Sharded.from_whole(torch.arange(5), MESH, "S01")
    assert nested.local.tolist() == [[0, 1], [2], [3], [4]][rank]
    assert nested.to("S10").local.tolist() == [[0, 1], [3], [2], [4]][rank]
    assert nested.to("S10").whole().tolist() == [0, 1, 2, 3, 4]

    square = torch.arange(16).view(4, 4)
    a, b = Sharded.from_whole(square, MESH, "R,S01"), Sharded.from_whole(square, MESH, "S10,R")
    product = Sharded.from_local(a.local @ b.to("S01,R").local, (4, 4), MESH, "R,R+sum01").whole()
    assert product[0].tolist() == [56, 62, 68, 74] and torch.equal(product, square @ square)

    gradients = [(torch.tensor([1.0, 2, 2, 0]), "S01"), (torch.tensor([4.0]), "R")]
    assert (
        sum(Sharded.from_whole(g.square(), MESH, layout).sum().whole() for g, layout in gradients).sqrt() == 5
    )


def test_means_scalars_mixed_reductions_and_a_delayed_rank():
    on_ranks(on_two_ranks, 2)


def test_padding_nesting_contraction_and_a_norm_over_replicas():
    on_ranks(on_four_ranks, 4)
