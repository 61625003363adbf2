"""Trains models composed of habits for three steps, in plain PyTorch and under a plan, and compares all they show."""

import functools
import random
import traceback
import warnings
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

import shardplan
from shardplan.runtime.comm.together import gathered
from tests.training.live import habits
from tests.training.live.habits import HABITS, Composed
from tests.training.oracle import recipe_plan, whole_tensors

RECIPES = ("shard=2", "tp=2", "pp=2")
OBSERVED = ("count", "log", "norms", "seen", "table")


@dataclass(frozen=True)
class Case:
    placed: tuple
    recipe: str
    accumulates: bool = True
    micro_batch: int = 2
    recompute: str = "none"
    is_planned: bool = True
    """Whether the plan is made from the model with its habits, or from the one without."""


def random_case(seed):
    rng = random.Random(seed)
    places = [*range(habits.DEPTH), *range(habits.DEPTH), None]
    placed = tuple((name, rng.choice(places)) for name in rng.sample(sorted(HABITS), rng.randint(1, 4)))
    recipe = rng.choice([*RECIPES, "replicate=2", "tp=2,sp=1", "shard=2,zero=1"])
    return Case(
        placed,
        recipe,
        rng.random() < 0.5,
        rng.choice([2, 4]),
        rng.choice(["none", "full"]),
        rng.random() < 0.7,
    )


@functools.cache
def _bare_graph():
    return shardplan.capture(Composed(()), habits.inputs(0))


def plan_for(case):
    habits.reset()
    graph = shardplan.capture(Composed(case.placed), habits.inputs(0)) if case.is_planned else _bare_graph()
    options = {"precision": "fp32", "recompute": case.recompute}
    options |= {"stages": 2} if "pp" in case.recipe else {}
    # Passes that are asked for hold for batch norm, as documented, so those are not asked for.
    has_norm = case.is_planned and any(name == "batch norm" for name, _ in case.placed)
    if "batch" in graph.symbols and not has_norm:
        options["micro_batch"] = case.micro_batch
    return recipe_plan(graph, case.recipe, **options)


def train(case, plan):
    """What a loop can see after each step, and whether the last was eager."""
    model, seen = Composed(case.placed), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.1)
    placed = [(HABITS[name], model.decision(number)) for name, number in case.placed]
    if plan:
        shardplan.parallelize(model, plan)
    habits.reset()
    for habit, decision in placed:
        habit.parallelized(decision)
    for step in range(3):
        for habit, decision in placed:
            habit.each_step(decision, step)
        shown = {}
        if plan and case.accumulates and not any(habit.needs_outputs for habit, _ in placed):
            loss = shardplan.accumulate(model, habits.inputs(step))
        else:
            out = model(**habits.inputs(step))
            loss = out["loss"] + sum(habit.loss(decision, out) for habit, decision in placed)
            loss.backward()
            shown = {} if case.accumulates else {name: value.detach() + 0 for name, value in out.items()}
        shown |= {"loss": loss.detach(), "global": habits.STEPS, "draws": (random.random(), np.random.rand())}
        shown["gradients"] = _tensors(model, plan, lambda p: p.grad)
        optimizer.step()
        optimizer.zero_grad()
        shown["weights"] = _tensors(model, plan, torch.Tensor.detach)
        shown["buffers"] = {name: buffer.detach().clone() for name, buffer in model.named_buffers()}
        for number, (_, decision) in enumerate(placed):
            shown |= {
                f"{key} {number}": _copied(vars(decision)[key]) for key in OBSERVED if key in vars(decision)
            }
        seen.append(shown)
    return seen, bool(plan) and model._runner.live.engine is None


def _copied(value):
    return list(value) if isinstance(value, list) else value


def _tensors(model, plan, of):
    if plan:
        return whole_tensors(model, of)
    return {name: of(p).clone() for name, p in model.named_parameters() if of(p) is not None}


def outcome(case):
    """On all ranks: `right`, or `wrong`, `refused` or `crashed` with the details."""
    with warnings.catch_warnings(action="ignore"):
        expected, _ = train(case, None)
        try:
            plans = [_or_error(plan_for, case) if dist.get_rank() == 0 else None]
            dist.broadcast_object_list(plans)
            if isinstance(plans[0], Exception):
                raise plans[0]
            got, was_eager = train(case, plans[0])
        except shardplan.ShardplanError:
            return f"refused: {traceback.format_exc()}"
        except Exception:
            return f"crashed: {traceback.format_exc()}"
    try:
        torch.testing.assert_close(got, expected, atol=2e-5, rtol=2e-4)
    except AssertionError as error:
        verdict = f"wrong: {error}"
    else:
        verdict = "right, eagerly" if was_eager else "right"
    return max(gathered(verdict))


def _or_error(function, *args):
    try:
        return function(*args)
    except Exception as error:
        error.add_note(traceback.format_exc())
        return error


def outcomes(cases):
    with torch._dynamo.config.patch(fake_tensor_cache_enabled=False):  # it only slows such small models
        return [outcome(case) for case in cases]
