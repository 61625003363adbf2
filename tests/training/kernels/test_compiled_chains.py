"""--compile against plain PyTorch on real ranks. Only one test pays for inductor."""

import copy
from unittest.mock import patch

import pytest
import torch

import shardplan
from shardplan.runtime.kernels import compiling
from tests import zoo
from tests.models import llama
from tests.ranks import on_ranks
from tests.training.kernels.decoders import HeadedDecoder, batch
from tests.training.oracle import assert_gradients_match, assert_step_matches, random_plan, recipe_plan

OPTIONS = {"precision": "fp32", "compile": True}


def counting_backend():
    """Stands in for inductor, and lists the graphs that torch.compile hands it."""
    graphs = []
    compiling.BACKEND = lambda module, inputs: graphs.append(module) or module.forward
    return graphs


def run_plans(model, inputs, plans):
    with patch.object(compiling, "_compile", side_effect=lambda module: module.forward) as compiled:
        for plan in plans:
            assert_step_matches(model, plan, inputs)
    return compiled.call_count


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_compiled_layers_give_plain_pytorchs_gradients(name):
    model, inputs = zoo.model(name), zoo.inputs(name, batch=4, seq=16)
    graph = shardplan.capture(model, inputs)
    plans = [
        recipe_plan(graph, "shard=2", recompute="selective", fused_loss=True, **OPTIONS),
        recipe_plan(graph, "tp=2,sp=1", recompute=1, **OPTIONS),
        recipe_plan(graph, "pp=2", recompute="none", micro_batch=2, **OPTIONS),
        random_plan(graph, (2,), 1, compile=True, fused_loss=True),
    ]
    assert all("compile" in plan.requires for plan in plans)
    assert all(on_ranks(run_plans, 2, model, inputs, plans))


def count_graphs(models, plans):
    graphs, counts = counting_backend(), []
    for model, plan in zip(models, plans, strict=True):
        sharded, plain = assert_step_matches(model, plan, batch())
        counts.append(len(graphs))
    compiling.MOST_SIZES = 2
    for seq in (9, 12, 7):
        sharded.zero_grad()
        plain.zero_grad()
        with pytest.warns(UserWarning, match="compiled for 2 sizes") if seq == 7 else torch.enable_grad():
            sharded(**batch(seq=seq)).backward()
        plain(**batch(seq=seq)).backward()
        assert_gradients_match(sharded, plain)
        counts.append(len(graphs))
    return counts


def test_like_blocks_are_compiled_once_for_each_size():
    models = [HeadedDecoder(layers=layers) for layers in (1, 3)]
    plans = [recipe_plan(shardplan.capture(m, batch()), "tp=1", recompute="none", **OPTIONS) for m in models]
    (counts,) = on_ranks(count_graphs, 1, models, plans)
    assert counts == [6, 6, 12, 12, 12]  # the norm, the gating and the tanh, forward and backward


def gradients_with_dropout(model, plans):
    counting_backend()
    found = []
    for plan in plans:
        sharded = shardplan.parallelize(copy.deepcopy(model), plan, seed=1)
        shardplan.accumulate(sharded, batch())
        found.append([p.grad.full_tensor() for p in sharded.parameters()])
    torch.testing.assert_close(*found)


def test_dropout_draws_the_same_as_without_compiling():
    model = HeadedDecoder(dropout=0.3)
    graph = shardplan.capture(model, batch())
    plans = [
        recipe_plan(graph, "tp=1", precision="fp32", compile=flag, recompute=recompute)
        for flag, recompute in ((False, "none"), (True, "full"))
    ]
    on_ranks(gradients_with_dropout, 1, model, plans)


def without_a_compiler(model, plan):
    with (
        patch.dict("os.environ", CXX="no-such-compiler"),
        pytest.raises(shardplan.InputError, match="has no no-such"),
    ):
        shardplan.parallelize(model, plan)


def with_inductor(model, plan):
    without_a_compiler(model, plan)
    assert_step_matches(model, plan, batch())


def test_inductor_gives_plain_pytorchs_gradients_and_needs_a_compiler():
    model = HeadedDecoder(layers=1)
    on_ranks(with_inductor, 1, model, recipe_plan(shardplan.capture(model, batch()), "tp=1", **OPTIONS))


@pytest.mark.parametrize(
    ("recipe", "recompute", "precision"),
    [
        ("shard=2", "none", "bf16-mixed"),
        ("shard=2,tp=2,sp=1", "selective", "bf16-mixed"),
        ("pp=2", "full", "fp8"),
        ("tp=2,sp=1", "none", "fp8"),
    ],
)
def test_the_peak_is_the_dry_runs(recipe, recompute, precision):
    sizes = {"batch": 8, "micro_batch": 4, "seq": 2048, "recompute": recompute, "precision": precision}
    plan = recipe_plan(llama(), recipe, compile=True, fused_loss=True, **sizes)
    assert plan.memory.peak_bytes == pytest.approx(
        shardplan.validate(plan, dry_run=True)["peak_bytes"], rel=0.03
    )
