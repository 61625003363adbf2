"""The fused loss on heads that are masked, are no parameter, or lie inside blocks."""

import copy
from unittest.mock import patch

import torch
from torch import nn
from torch.nn import functional

import shardplan
from shardplan.runtime.executor.layers import kernel_run
from tests.ranks import on_ranks
from tests.training.kernels.decoders import CLASSES, Head, HeadedDecoder, batch
from tests.training.kernels.test_fused_loss import fused_plan
from tests.training.oracle import assert_step_matches


def run_plans(cases):
    for model, plan, inputs in cases:
        assert_step_matches(model, plan, inputs)


def test_a_bias_may_forbid_the_ignored_class():
    head = Head(bias=True, ignore_index=3)
    model, inputs = HeadedDecoder(head, layers=1), batch(head)
    model.head.bias.data[3] = -torch.inf
    on_ranks(run_plans, 2, [(model, fused_plan(model, inputs, r), inputs) for r in ("shard=2", "tp=2")])


class EarlyExit(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.layer = nn.Linear(16, CLASSES), nn.Linear(16, 16)

    def forward(self, x, labels):
        loss = functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())
        return x + self.layer(x).tanh(), loss


class EarlyExits(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(CLASSES, 16), nn.ModuleList(EarlyExit() for _ in range(2))

    def forward(self, tokens, labels):
        x, total = self.embedding(tokens), 0
        for layer in self.layers:
            x, loss = layer(x, labels)
            total = total + loss
        return total + x.square().mean()


def test_a_head_may_lie_in_a_recomputed_block():
    model, inputs = EarlyExits(), batch()
    plans = [fused_plan(model, inputs, "shard=2", recompute=how) for how in ("selective", "full")]
    on_ranks(run_plans, 2, [(model, plan, inputs) for plan in plans])


class Prototypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, 16)
        self.register_buffer("prototypes", torch.randn(CLASSES, 16))

    def forward(self, tokens, labels):
        logits = functional.linear(self.embedding(tokens), self.prototypes)
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits


def move_prototypes(model, plan, inputs):
    sharded = shardplan.parallelize(copy.deepcopy(model), plan)
    with (
        patch.object(kernel_run, "SMALL_LOGITS_BYTES", 0),
        patch("shardplan.runtime.module.handing_back.EAGER_BYTES", 8),
    ):
        loss, logits = sharded(**inputs)
    loss.backward()
    sharded.prototypes.mul_(2)
    torch.testing.assert_close(logits + 0, model(**inputs)[1])


def test_logits_that_are_read_late_are_those_of_the_buffer_at_the_call():
    model, inputs = Prototypes(), batch()
    on_ranks(move_prototypes, 1, model, fused_plan(model, inputs, "replicate=1"), inputs)
