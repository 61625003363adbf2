"""Tables that are split and never gathered train as in plain PyTorch, with dense and with sparse gradients."""

import copy
import warnings
from functools import cache

import pytest
import torch

import shardplan
from examples import recommender as example
from shardplan.validation.full_size import dry_run
from tests.ranks import on_ranks
from tests.recommenders import Padded, Ragged, recommender
from tests.training.oracle import recipe_plan, whole_tensors


@cache
def graph_of(kind, sparse):
    model = recommender(kind, sparse)
    return shardplan.capture(model, model.batch(0))


def optimizers(model, name):
    modules = [module for module in model.modules() if getattr(module, "sparse", False)]
    tables = [weight for module in modules for weight in module.parameters()]
    rest = [parameter for parameter in model.parameters() if all(parameter is not table for table in tables)]
    if name == "SparseAdam":
        return [torch.optim.SparseAdam(tables, lr=0.05)] * bool(tables) + [torch.optim.SGD(rest, lr=0.1)]
    if name == "Adagrad":
        return [torch.optim.Adagrad(model.parameters(), lr=0.05, eps=1e-3)]
    return [torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)]


def train(cases):
    warnings.filterwarnings("error", message=".*every rank computes")
    for kind, sparse, plan, name in cases:
        plain = recommender(kind, sparse)
        sharded = shardplan.parallelize(copy.deepcopy(plain), plan)
        steps = [*optimizers(plain, name), *optimizers(sharded, name)]
        label = f"{kind.__name__}, {sparse=}, {plan.id}, {name}"
        for seed in range(3):
            batch = plain.batch(seed)
            expected = plain(**batch)
            expected.backward()
            torch.testing.assert_close(shardplan.accumulate(sharded, batch), expected.detach(), msg=label)
            wanted = dict(plain.named_parameters())
            for key, parameter in sharded.named_parameters():
                assert parameter.grad.is_sparse == wanted[key].grad.is_sparse, f"{label}: {key}"
                got, want = parameter.grad.full_tensor(), wanted[key].grad.to_dense()
                torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-4, msg=f"{label}: {key}")
            for optimizer in steps:
                optimizer.step()
                optimizer.zero_grad()
        if kind is Ragged and plan.data_shard(0).count > 1:
            with pytest.raises(shardplan.InputError, match="count one rank's ids"):
                sharded.shard_inputs(batch)
        want = {key: parameter.detach() for key, parameter in plain.named_parameters()}
        torch.testing.assert_close(whole_tensors(sharded), want, atol=1e-4, rtol=1e-4, msg=label)
        assert sharded._runner.live.variants.traces == 1, label
        if name == "SparseAdam":
            scaler = torch.amp.GradScaler("cpu")
            scaler.scale(shardplan.accumulate(sharded, batch))
            with pytest.raises(shardplan.InputError, match="GradScaler"):
                scaler.step(steps[2])


def case(kind, sparse, recipe, optimizer, **options):
    return kind, sparse, recipe_plan(graph_of(kind, sparse), recipe, precision="fp32", **options), optimizer


def test_recommenders_train_as_in_plain_pytorch():
    cases = [
        case(Ragged, True, "shard=2", "SparseAdam", pins={"items.weight": "S0,R", "words.weight": "S0,R"}),
        case(Ragged, True, "tp=2", "SGD", pins={"items.weight": "R,S0"}, recompute="full"),
        case(Ragged, True, "pp=2", "Adagrad", micro_batch=2),
        case(Ragged, False, "replicate=2", "SGD", micro_batch=2),
        case(Ragged, False, "shard=2", "Adagrad", pins={"words.weight": "R,S0"}),
        case(Padded, False, "tp=2", "SGD", pins={"history.weight": "S0,R"}),
        case(Padded, False, "pp=2", "SGD", micro_batch=4),
        case(Padded, True, "shard=2", "Adagrad", micro_batch=2),
        case(Padded, True, "tp=2", "SparseAdam", pins={"user.weight": "S0,R"}),
        case(Padded, True, "pp=2", "SGD", micro_batch=4),
    ]
    on_ranks(train, 2, cases)


@pytest.mark.parametrize(("kind", "sparse"), [(Ragged, True), (Ragged, False), (Padded, True)])
def test_a_recommenders_peak_is_the_predicted_one(kind, sparse):
    model = recommender(kind, sparse, rows=20_011, width=64)
    graph = shardplan.capture(model, model.batch(0, 512))
    for recipe, options in {"shard=2": {}, "tp=2": {}, "pp=2": {"micro_batch": 2048}}.items():
        report = dry_run(recipe_plan(graph, recipe, precision="fp32", batch=4096, **options))
        assert report["peak_bytes"] == pytest.approx(report["predicted_peak_bytes"], rel=0.03), recipe


@pytest.mark.parametrize("sparse", [True, False])
def test_no_gpu_gathers_a_table(sparse):
    with torch.device("meta"):
        model = example.Recommender([40_000_000, 30_000], 128, 64, sparse=sparse)
    graph = shardplan.capture(model, example.batch([40_000_000, 30_000], 16, 4))
    plan = shardplan.estimate(graph, cluster="h100:8", recipe="shard=8", batch=1024, optimizer="sgd")
    share = 40_030_000 * 128 * 4 / 8
    assert plan.memory.peak_bytes == pytest.approx(share * (1 if sparse else 2), rel=0.02)
