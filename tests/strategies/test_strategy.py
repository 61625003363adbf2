import itertools
import math
import random

import pytest
import torch

from shardplan.graph.nodes import Call
from shardplan.graph.ops.factors import pattern
from shardplan.graph.ops.shape_rules import view
from shardplan.resharding import shard_ranges
from shardplan.sharding.strategy import IDLE, derive, factor_uses


def call(*shapes):
    return Call(shapes[:-1], ("float32",) * (len(shapes) - 1), shapes[-1], "float32", {})


def test_megatrons_layouts_follow_from_one_line_of_factors():
    factoring = pattern("... k, n k -> ... n")(call((8, 16), (32, 16), (8, 32)))

    def spelled(*uses):
        found = derive(factoring, uses, (2, 2))
        return " ".join(
            map(str, (*found.inputs, found.output, *found.input_gradients, found.output_gradient))
        )

    assert spelled("#1", "n") == "S0,R S1,R S0,S1 S0,R+sum1 S1,R+sum0 S0,S1"
    assert spelled("#1", "k") == "S0,S1 R,S1 S0,R+sum1 S0,S1 R,S1+sum0 S0,R"
    assert spelled("-", "~") == "R,R R,R R,R R,R+sum1 R,R+sum1 R,R+sum1"


def shard(tensor, layout, mesh, rank):
    return tensor[tuple(slice(*bounds) for bounds in shard_ranges(tensor.shape, layout, mesh, rank))]


@pytest.mark.parametrize("seed", range(40))
def test_a_view_passes_a_sharding_only_if_each_device_keeps_its_elements(seed):
    rng = random.Random(seed)
    primes = rng.choices([1, 2, 2, 2, 3, 3, 5], k=5)

    def some_shape():
        order = rng.sample(primes, 5) if rng.random() < 0.3 else primes
        cuts = [0, *sorted(rng.sample(range(1, 5), rng.randint(0, 3))), 5]
        return tuple(math.prod(order[a:b]) for a, b in itertools.pairwise(cuts))

    before, after, mesh = some_shape(), some_shape(), rng.choice([(2, 2), (2, 3), (4, 2)])
    factoring, whole = view(call(before, after)), torch.arange(math.prod(primes))
    for uses in itertools.product([IDLE, *factor_uses(factoring)], repeat=2):
        if found := derive(factoring, uses, mesh):
            for rank in range(math.prod(mesh)):
                mine = shard(whole.view(before), found.inputs[0], mesh, rank)
                assert torch.equal(
                    mine.flatten(), shard(whole.view(after), found.output, mesh, rank).flatten()
                )


def test_twelve_heads_split_over_four_devices_but_not_over_eight():
    factoring = view(call((768,), (12, 64)))
    heads = factoring.result[0][0]
    assert str(derive(factoring, (heads,), (4,)).output) == "S0,R"
    assert derive(factoring, (heads,), (8,)) is None
