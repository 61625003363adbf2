"""A linear layer that sums over the batch, of which each micro-batch adds its share."""

from unittest.mock import patch

import torch
from torch import nn
from torch.nn import functional

import shardplan
from shardplan.cluster import load_cluster
from shardplan.plans.needs import priced_routes
from tests.ranks import on_ranks
from tests.training import oracle
from tests.training.test_outputs_beside_overlap import TWO_RANKS
from tests.training.test_pipelines import each


class Gram(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.left, self.right = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return functional.linear(self.left(x).t(), self.right(x).t()).mean()


def test_a_product_over_the_batch_counts_in_full_on_links_that_favour_pieces():
    inputs = {"x": torch.randn(64, 16)}
    with patch.object(oracle, "load_cluster", lambda name: load_cluster(TWO_RANKS)):
        plan = oracle.random_plan(shardplan.capture(Gram(), inputs), (2,), 5)
    routes = priced_routes(plan)
    (product,) = routes.config.workload.pooling.shares
    assert plan.passes > 1
    assert any(route.source == product and route.forward for into in routes.of.values() for route in into)
    on_ranks(each, 2, [(oracle.assert_step_matches, Gram(), plan, inputs)])
