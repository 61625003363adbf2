"""The fused loss against plain PyTorch on real ranks, and its memory against the dry run."""

import copy
from unittest.mock import patch

import pytest
import torch

import shardplan
from shardplan.runtime.executor.layers import kernel_run
from shardplan.runtime.kernels import compiling, lazy_logits
from tests import zoo
from tests.models import llama_config
from tests.ranks import on_ranks
from tests.training.kernels.decoders import Head, HeadedDecoder, ReturnsLogits, batch
from tests.training.oracle import assert_gradients_match, assert_step_matches, recipe_plan, whole_tensors

HEADS = [
    (Head(), "shard=2", {"micro_batch": 1}),
    (Head(bias=True, ignore_index=3), "tp=2,sp=1", {"recompute": "full"}),
    (Head(tied=True, shift=True), "pp=2", {"micro_batch": 1}),
    (Head(bias=True, reduction="sum"), "pp=2", {"micro_batch": 1, "schedule": "zero-bubble"}),
    (Head(cap=2.0, scale=3.0, shift=True, classes=601), "tp=2", {"micro_batch": 2}),
    (Head(frozen=True, scale=0.5), "shard=2", {"recompute": "selective"}),
]


def fused_plan(model, inputs, recipe, **options):
    usual = {"precision": "fp32", "fused_loss": True, "recompute": "none"}
    plan = recipe_plan(shardplan.capture(model, inputs), recipe, **usual | options)
    assert "fused-loss" in plan.requires
    return plan


def run_cases(cases):
    for model, plan, inputs in cases:
        with patch.object(kernel_run, "summed_loss", wraps=kernel_run.summed_loss) as kernel:
            sharded, _ = assert_step_matches(model, plan, inputs)
        groups = sharded._runner.groups
        assert kernel.call_count == plan.passes * (groups.stage == groups.stages - 1), plan.id


def test_every_kind_of_head_gives_plain_pytorchs_gradients():
    cases = []
    for head, recipe, options in HEADS:
        model, inputs = HeadedDecoder(head), batch(head, seq=301)  # several chunks, of unequal sizes
        cases.append((model, fused_plan(model, inputs, recipe, **options), inputs))
    model, inputs = zoo.model("gemma2", final_logit_softcapping=0.5), zoo.inputs("gemma2")
    cases.append((model, fused_plan(model, inputs, "tp=2,sp=1"), inputs))
    on_ranks(run_cases, 2, cases)


def run_in_bfloat16(model, plans, inputs):
    found = []
    for plan in plans:
        sharded = shardplan.parallelize(copy.deepcopy(model), plan)
        found.append((shardplan.accumulate(sharded, inputs), whole_tensors(sharded, lambda p: p.grad)))
    (loss, gradients), (plain_loss, plain_gradients) = found
    torch.testing.assert_close(loss, plain_loss, rtol=1e-5, atol=0)
    for name, want in plain_gradients.items():
        assert (gradients[name] - want).norm() < 0.02 * want.norm(), name


def test_in_bfloat16_it_differs_from_the_plain_loss_only_by_rounding():
    model, inputs = HeadedDecoder(), batch(seq=301)
    options = {"precision": "bf16-mixed", "recompute": "none", "micro_batch": 2}
    plain = recipe_plan(shardplan.capture(model, inputs), "shard=2", **options)
    on_ranks(run_in_bfloat16, 2, model, [fused_plan(model, inputs, "shard=2", **options), plain], inputs)


def use_logits(model, plans, inputs):
    for plan in plans:
        plain, sharded = copy.deepcopy(model), shardplan.parallelize(copy.deepcopy(model), plan)
        with (
            patch.object(kernel_run, "SMALL_LOGITS_BYTES", 0),
            patch("shardplan.runtime.module.handing_back.EAGER_BYTES", 8),
        ):
            outputs = []
            for each in (plain, sharded):
                loss, logits = each(**inputs)
                loss.backward(retain_graph=True)
                (3 * loss + logits.square().mean()).backward()
                outputs.append(each(**inputs)[1])
            assert_gradients_match(sharded, plain)
            torch.optim.SGD(sharded.parameters(), lr=10).step()
            assert type(outputs[1]._result.local).__name__ == "Deferred" or len(plan.stages) > 1
            torch.testing.assert_close(outputs[1] + 0, outputs[0])  # those of the weights before the step
            with torch.inference_mode():
                loss, logits = sharded(**inputs)
                torch.testing.assert_close(model.loss(logits + 0, inputs["labels"]), loss)
            sharded.zero_grad()
            nothing = inputs | {"labels": torch.full_like(inputs["labels"], -100)}
            sharded(**nothing)[0].backward()
            assert not any(p.grad.full_tensor().any() for p in sharded.parameters())
        torch.testing.assert_close(sharded(**inputs)[1] + 0, logits + 0)  # small ones are computed at once


def test_returned_logits_are_right_and_differentiable():
    head = Head(bias=True, cap=2.0)
    model, inputs = ReturnsLogits(head), batch(head)
    plans = [fused_plan(model, inputs, recipe) for recipe in ("replicate=2", "shard=2", "tp=2", "pp=2")]
    on_ranks(use_logits, 2, model, plans, inputs)


def count_products(model, plan, inputs):
    with patch.object(lazy_logits, "_compute", wraps=lazy_logits._compute) as compute:
        loss, logits = shardplan.parallelize(model, plan)(**inputs)
        loss.backward()
        unread = compute.call_count
        assert logits.sum() == logits.sum()
    return unread, compute.call_count


def test_logits_cost_a_product_only_if_they_are_read():
    head = Head(classes=4200)
    model, inputs = ReturnsLogits(head), batch(head, seq=256)
    assert on_ranks(count_products, 1, model, fused_plan(model, inputs, "tp=1"), inputs) == [(0, 1)]


def run_with_empty_shards(model, plans, inputs):
    for plan in plans:
        assert_step_matches(model, plan, inputs)


def test_a_rank_may_have_no_classes_or_no_tokens():
    head = Head(classes=4, bias=True)
    model, inputs = HeadedDecoder(head, width=12, layers=1), batch(head)
    on_ranks(
        run_with_empty_shards, 3, model, [fused_plan(model, inputs, r) for r in ("tp=3", "shard=3")], inputs
    )


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("shard=2", {"recompute": "full"}),
        ("shard=2,tp=2,sp=1", {}),
        ("pp=2", {"precision": "fp32"}),
        ("replicate=1", {"micro_batch": 4, "recompute": "full"}),
    ],
)
def test_the_peak_is_the_dry_runs(recipe, options):
    graph = shardplan.api.graph_of(llama_config(2, 256) | {"vocab_size": 32768})
    options = {"batch": 4, "micro_batch": 1, "seq": 1024, "recompute": "none"} | options
    plain, fused = (recipe_plan(graph, recipe, fused_loss=flag, **options) for flag in (False, True))
    assert fused.memory.peak_bytes < 0.8 * plain.memory.peak_bytes
    peak = shardplan.validate(fused, dry_run=True)["peak_bytes"]
    assert fused.memory.peak_bytes == pytest.approx(peak, rel=0.03)


def change_the_scale(model, plan, inputs):
    plain, sharded = copy.deepcopy(model), shardplan.parallelize(model, plan)
    with patch.object(compiling, "_compile", side_effect=lambda module: module.forward):
        for scale in (2.0, 3.0, 0.25, 5.0):
            for each in (plain, sharded):
                each.way = Head(tied=True, scale=scale)
                each.layers[0].damping = 1 / scale
                each.zero_grad()
                each(**inputs).backward()
            assert_gradients_match(sharded, plain, label=str(scale))
    assert sharded._runner.live.variants.traces < 4


def test_no_kernel_keeps_a_number_that_changes_between_calls():
    model, inputs = HeadedDecoder(Head(tied=True, scale=2.0)), batch()
    on_ranks(change_the_scale, 2, model, fused_plan(model, inputs, "shard=2", compile=True), inputs)
