"""Plans made in unusual ways, and the comparison with plain PyTorch that the ranks run."""

import copy
import random
from dataclasses import replace

import torch

import shardplan
from shardplan.cluster import Mesh, load_cluster
from shardplan.plans.findings import SolverReport
from shardplan.plans.writing import write_plan
from shardplan.runtime.comm.together import gathered
from shardplan.search.candidates.families import free_families
from shardplan.search.candidates.pipelines import free_pipelines
from shardplan.search.candidates.recipes import recipe_families
from shardplan.search.objective.space import decision_options
from shardplan.search.progress import silent
from shardplan.search.searcher import Searcher
from shardplan.sharding.config import Sharding
from shardplan.sharding.options import Options
from shardplan.sharding.recipe import Recipe, parse_recipe
from shardplan.sharding.workload import make_workload
from shardplan.simulator.simulation import simulate
from shardplan.validation.traffic import program_collectives, traffic

NO_SOLVER = SolverReport(gap=0, bound_seconds=0, seconds=0, candidates=0, timed_out=False)


def random_plan(graph, mesh, seed, *, busy=False, **options):
    """Any setting, and at each site any option: what the solver may pick, however rarely."""
    rng, hardware = random.Random(seed), load_cluster(f"cpu:{torch.Size(mesh).numel()}")
    workload = make_workload(graph, Options.read({"precision": "fp32"} | options), fold=False)
    stages, whole = options.get("stages"), Mesh(mesh, hardware)
    families = free_pipelines(workload, hardware, whole, stages) if stages else free_families(workload, whole)
    settings = [s for family in families for s in family.settings() if s.passes <= 2]
    roles = sorted({config.roles for config in settings})
    config = rng.choice([s for s in settings if s.roles == roles[::-1][seed % len(roles)]])
    config = replace(config, busy=busy)
    prices = Searcher(1, silent).prices(config)
    choices = [rng.choice(options) for options in decision_options(prices)]
    return write_plan(simulate(prices, Sharding(config, choices)), f"random {seed}", [], NO_SOLVER)


def loss_of(result):
    return getattr(result, "loss", result)


def whole_tensors(model, of=torch.Tensor.detach):
    """From all stages: each parameter, or what `of` takes from it."""
    own = {
        name: tensor.full_tensor() for name, p in model.named_parameters() if (tensor := of(p)) is not None
    }
    return {name: tensor for stage in gathered(own) for name, tensor in stage.items()}


def assert_gradients_match(sharded, plain, tolerance=2e-4, label=""):
    scale = max(float(p.grad.abs().max()) for p in plain.parameters() if p.grad is not None)
    wanted, held = dict(plain.named_parameters()), dict(sharded.named_parameters())
    assert list(held) == list(wanted) or len(sharded._runner.plan.stages) > 1
    for name, got in held.items():
        want = wanted[name]
        assert (got.grad is None) == (want.grad is None), f"{label}: {name}"
        if want.grad is not None:
            floor = tolerance * (float(want.grad.abs().max()) + 0.01 * scale)
            torch.testing.assert_close(
                got.grad.full_tensor(),
                want.grad,
                atol=floor,
                rtol=0,
                msg=lambda m, n=name: f"{label}: {n}: {m}",
            )


def fused(model):
    """A copy with fused attention, which differs from eager attention where padding hides all keys."""
    model = copy.deepcopy(model)
    if getattr(model, "_supports_sdpa", False) and not getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("sdpa")
    return model


def assert_step_matches(model, plan, inputs, tolerance=2e-4):
    """One step under the plan matches the unsharded model, and runs the predicted collectives."""
    plain, sharded = copy.deepcopy(model), shardplan.parallelize(fused(model), plan)
    label = f"{plan.id}, {plan.summary}, {plan.passes} passes, recompute {plan.recompute}"
    expected = loss_of(plain(**inputs))
    expected.backward()
    with sharded._runner.groups.recording() as log:
        loss = shardplan.accumulate(sharded, inputs)
    engine = sharded._runner.live.engine
    # Gathering what Python keeps, such as a running average, follows the step and is not in its program.
    program = program_collectives(engine.reading.routes(), engine.groups.stage)
    ran = log[: len(program)] if engine.graph.kept else log
    assert [(c.kind, c.axes) for c in ran] == [(c.kind, c.axes) for c in program], label
    for row in traffic(engine.reading.routes(), ran, engine.groups.stage):
        assert row["bytes"] <= row["predicted_bytes"], f"{label}: {row}"
    torch.testing.assert_close(
        loss,
        expected.detach(),
        atol=0,
        rtol=tolerance,
        msg=lambda m: f"{label}: {m}",
    )
    assert_gradients_match(sharded, plain, tolerance, label)
    for got, want in zip(sharded.buffers(), plain.buffers(), strict=True):
        torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance)
    return sharded, plain


def recipe_plan(graph, recipe, **options):
    """As `estimate`, without the time that its baselines take."""
    degrees = parse_recipe(recipe)
    options = ({"stages": degrees["pp"]} if "pp" in degrees else {}) | options
    workload, recipe = make_workload(graph, Options.read(options)), Recipe(**degrees)
    (family,) = recipe_families(workload, load_cluster(f"cpu:{recipe.devices}"), recipe, None, as_given=True)
    return write_plan(Searcher(5, silent).fastest([family], "").simulation, str(recipe), [], NO_SOLVER)


def unasked(plan):
    """As if the search had chosen its stages."""
    return shardplan.Plan.from_dict(plan.to_dict() | {"options": {"precision": "fp32"}})
