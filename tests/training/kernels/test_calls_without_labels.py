"""A plan that has no room for logits must still let its model be sampled from."""

import copy

import pytest
import torch

import shardplan
from tests.ranks import on_ranks
from tests.training.kernels.decoders import Head, HeadedDecoder, batch
from tests.training.kernels.test_fused_loss import fused_plan


class OptionalLabels(HeadedDecoder):
    def forward(self, tokens, labels=None):
        return self.logits(tokens) if labels is None else self.loss(self.logits(tokens), labels)


def call_without_labels(model, plan, tokens):
    sharded, prompt = shardplan.parallelize(copy.deepcopy(model), plan), tokens[:2, :8]
    with torch.no_grad():
        torch.testing.assert_close(sharded(prompt) + 0, model(prompt))
    torch.testing.assert_close(sharded(prompt) + 0, model(prompt))
    with pytest.raises(shardplan.InputError, match=r"no longer fits.*--no-fused-loss"):
        sharded(tokens)


def test_only_a_call_whose_own_logits_do_not_fit_is_refused():
    head = Head(classes=4096)
    model, inputs = OptionalLabels(head, layers=1), batch(head, seq=512)
    plan = fused_plan(model, inputs, "replicate=1", micro_batch=4, memory_limit="12MiB")
    assert plan.fits
    on_ranks(call_without_labels, 1, model, plan, inputs["tokens"])
