"""First weights, saves and exports with stages and experts, from plan to plan, on real ranks."""

import copy

import peft
import pytest
import torch
import transformers

import shardplan
from shardplan import InputError
from tests import zoo
from tests.ranks import on_ranks
from tests.training.oracle import recipe_plan, whole_tensors
from tests.training.saves.test_checkpoints import (
    FP32,
    TIED,
    assert_equal,
    hollow,
    initialised,
    make_optimizer,
    train,
    with_adapters,
)
from tests.training.test_pipelines import DEEP, deep_graph


def parameters_of(model):
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def relay(folder, real, plans):
    """Each plan takes one step from the save of the one before it."""
    losses = []
    for step, plan in enumerate(plans):
        model = shardplan.parallelize(copy.deepcopy(real), plan, check=False)
        optimizer, scheduler = make_optimizer(model)
        if extra := shardplan.load(folder / "run", model, optimizer, missing_ok=True):
            scheduler.load_state_dict(extra)
        losses += train(model, optimizer, scheduler, [step])
        shardplan.save(folder / "run", model, optimizer, extra=scheduler.state_dict())
    shardplan.save_weights(folder / "export", model, file_size="30 kB")
    return losses


def assert_relay_matches(folder, real, losses):
    assert losses == pytest.approx(train(real, *make_optimizer(real), range(len(losses))), abs=2e-5)
    exported = transformers.AutoModelForCausalLM.from_pretrained(folder / "export")
    torch.testing.assert_close(parameters_of(exported), parameters_of(real), atol=1e-4, rtol=1e-3)


def staged_run(folder, real, plans, lora):
    for plan in plans[:2]:
        read = shardplan.parallelize(hollow(**DEEP), plan, weights=folder / "first")
        assert_equal(whole_tensors(read), parameters_of(real))
    seeded = shardplan.parallelize(hollow(**DEEP), plans[0], seed=5)
    assert seeded.model.layers[0].mlp.up_proj.weight.shape == (48, 32)
    with pytest.raises(InputError, match="optimizers of stages 0 and 1 differ"):
        odd = torch.optim.SGD(seeded.parameters(), lr=0.1 + seeded.model.norm.weight.is_meta)
        shardplan.save(folder / "odd", seeded, odd)

    def adapted(plan):
        return shardplan.parallelize(
            with_adapters(hollow(**DEEP)), plan, weights=folder / "first", seed=1, check=False
        )

    tuned = adapted(lora[0])
    first = copy.deepcopy(whole_tensors(tuned))
    tuning = train(tuned, *make_optimizer(tuned), range(2))
    shardplan.save(folder / "tuning", tuned, frozen=False)
    shardplan.save_weights(folder / "adapter", tuned)
    shardplan.load(folder / "tuning", resumed := adapted(lora[1]))
    assert_equal(whole_tensors(resumed), whole_tensors(tuned))
    return whole_tensors(seeded), first, tuning, relay(folder, real, plans)


def test_a_run_moves_between_plans_with_and_without_stages(tmp_path):
    real = zoo.model("llama", **TIED, **DEEP)
    real.save_pretrained(tmp_path / "first")
    graph = deep_graph("llama")
    two, four, none = (
        recipe_plan(graph, recipe, micro_batch=2, **FP32) for recipe in ("pp=2,shard=2", "pp=4", "shard=4")
    )
    settings = {"r": 4, "target_modules": "all-linear", "modules_to_save": ["norm"]}
    lora = [recipe_plan(graph, r, micro_batch=2, lora=settings, **FP32) for r in ("pp=2,tp=2", "pp=4")]
    plans = [two, four, none, two, none, four, two]
    seeded, first, tuning, losses = on_ranks(staged_run, 4, tmp_path, real, plans, lora)[0]

    expected = initialised(hollow(**DEEP), seed=5)
    assert_equal(seeded, {name: expected[name] for name, _ in real.named_parameters()})
    plain = with_adapters(copy.deepcopy(real))
    plain.load_state_dict(first, strict=False)
    assert tuning == pytest.approx(train(plain, *make_optimizer(plain), range(2)), abs=2e-5)
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(real), tmp_path / "adapter")
    torch.testing.assert_close(parameters_of(loaded), parameters_of(plain), atol=1e-4, rtol=1e-3)
    assert_relay_matches(tmp_path, real, losses)


def test_a_run_moves_between_plans_with_and_without_expert_parallelism(tmp_path):
    real, graph = zoo.model("mixtral"), zoo.graph("mixtral", 8)
    plans = [
        recipe_plan(graph, r, micro_batch=2, **FP32)
        for r in (
            "shard=4,ep=4",
            "pp=2,shard=2,ep=2",
            "shard=4",
        )
    ]
    assert_relay_matches(tmp_path, real, on_ranks(relay, 4, tmp_path, real, plans)[0])
