import itertools
import math
import random
import re
from collections import namedtuple

import pytest
import torch

import shardplan
from shardplan import NoFitError
from shardplan.cluster import Mesh, load_cluster
from shardplan.search.bounds.communication_bounds import communication_bound
from shardplan.search.bounds.lower_bounds import compute_bound
from shardplan.search.candidates.families import free_families
from shardplan.search.objective.formulation import TIE_BREAK, TIME_ROWS, formulate
from shardplan.search.progress import silent
from shardplan.search.searcher import Searcher
from shardplan.sharding.options import Options
from shardplan.sharding.workload import make_workload
from shardplan.simulator.simulation import simulate
from shardplan.solver import solve
from tests import zoo
from tests.models import cluster, llama, mlp
from tests.search.test_objective import as_recorded

Least = namedtuple("Least", ["seconds", "host_seconds", "nbytes"])


def formulations(graph, hardware, shape, fold=True, rng=None, **options):
    """With `rng`, two settings of each family; else its first and last recompute at each micro-batch."""
    workload, searcher = make_workload(graph, Options.read(options), fold=fold), Searcher(60, silent)
    for family in free_families(workload, Mesh(shape, load_cluster(hardware))):
        rows, columns = range(len(family.micro_batches)), range(len(family.recompute_options))
        cells = (
            [(rng.choice(rows), rng.choice(columns)), (0, 0)]
            if rng
            else itertools.product(rows, {0, columns[-1]})
        )
        for row, column in cells:
            bound = compute_bound(family, row)
            least = Least(
                bound.seconds[column, 0] + communication_bound(family),
                bound.host_seconds[column],
                bound.nbytes[column],
            )
            yield formulate(searcher.prices(family.config(row, column))), least


def big_weights(plan):
    return [p for name, p in plan.parameters.items() if "mlp" in name or "fc" in name]


@pytest.mark.parametrize("graph", [lambda: mlp(64, 256, 65536), lambda: llama(3, 256)])
def test_a_small_model_with_a_large_batch_is_data_parallel(graph):
    plan = shardplan.plan(
        graph(), "h100:2x4", **({"batch": 512, "seq": 1024} if "seq" in graph().symbols else {})
    )
    assert plan.mesh.data_axes == list(range(len(plan.mesh.shape)))
    assert all(p.compute_layout == "R,R" for p in big_weights(plan))


def test_weights_are_sharded_when_memory_is_short():
    options = {"batch": 64, "seq": 128, "micro_batch": 1}
    hardware = cluster(8, bandwidths=("5 GB/s",))
    roomy = shardplan.plan(llama(), hardware, **options)
    tight = shardplan.plan(llama(), hardware, memory_limit="300 MiB", **options)
    assert tight.memory.peak_bytes <= 300 << 20 < roomy.memory.peak_bytes
    assert all("S" in p.layout for p in big_weights(tight))
    assert not next(b for b in tight.baselines if b.name == "DDP").fits


@pytest.mark.parametrize("batch", [1, 2])
def test_a_batch_smaller_than_the_cluster_splits_features_or_the_sequence(batch):
    plan = shardplan.plan(llama(), cluster(8), batch=batch, seq=4096)
    alone = shardplan.plan(llama(), cluster(1), batch=batch, seq=4096)
    assert re.search("tensor|sequence|context", plan.summary.lower())
    assert plan.time.compute_seconds < alone.time.compute_seconds / 6
    assert alone.summary == "One device"


@pytest.mark.parametrize("seed", range(5))
def test_no_plan_is_slower_than_a_baseline_that_fits_or_faster_than_its_bound(seed):
    rng = random.Random(seed)
    hardware = cluster(
        *rng.choice([(4,), (6,), (2, 2), (2, 4)]), memory=rng.choice(["700 MiB", "1 GiB", "16 GiB"])
    )
    plan = shardplan.plan(llama(), hardware, batch=rng.choice([3, 8, 24]), seq=rng.choice([64, 500, 1024]))
    assert plan.fits
    assert plan.memory.peak_bytes <= plan.memory.limit_bytes
    assert [b.name for b in plan.baselines[:4]] == ["DDP", "FSDP", "HSDP", "FSDP+TP+SP"]
    assert all(plan.step_seconds <= b.step_seconds for b in plan.baselines if b.fits)
    assert 0 < plan.solver.bound_seconds <= plan.step_seconds


def test_a_baseline_is_what_estimate_gives_for_its_recipe():
    options = {"batch": 8, "seq": 256}
    plan = shardplan.plan(llama(), cluster(2, 2), **options)
    for baseline in plan.baselines:
        ways = {"schedule": baseline.schedule, "fused_loss": "fused-loss" in plan.requires}
        estimate = shardplan.estimate(llama(), cluster(2, 2), recipe=baseline.recipe, **options | ways)
        assert estimate.step_seconds == pytest.approx(baseline.step_seconds)
        assert estimate.recipe == baseline.recipe


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "resnet"])
def test_the_solvers_time_and_the_bounds_never_exceed_the_simulators(name):
    graph, rng = shardplan.capture(zoo.model(name), zoo.inputs(name)), random.Random(0)
    for formulation, bound in formulations(graph, "h100:2x2", (2, 2), rng=rng):
        for _ in range(2):
            choice = as_recorded(
                formulation, [rng.randrange(len(options)) for options in formulation.options]
            )
            simulation = simulate(formulation.prices, formulation.sharding(choice))
            solver_seconds = formulation.problem.cost(choice) / (1 + TIE_BREAK)
            assert bound.seconds * 0.99 <= solver_seconds <= simulation.step_seconds * (1 + 1e-9)
            assert bound.host_seconds <= simulation.step_seconds * (1 + 1e-9)
            assert bound.nbytes <= simulation.peak.nbytes


def test_the_solvers_memory_is_close_below_the_simulators_for_the_plans_it_picks():
    """It leaves out the buffers of a reduction's later collectives, which are large in so small a model."""
    for formulation, _ in formulations(
        llama(), cluster(2, 2), (2, 2), rng=random.Random(1), batch=4, seq=1024
    ):
        choice = solve(formulation.problem, gap=0.05).choice
        simulation = simulate(formulation.prices, formulation.sharding(choice))
        peak = simulation.peak.nbytes
        assert 0.75 * peak < formulation.problem.totals(choice)[TIME_ROWS:].max() <= peak * (1 + 1e-9)


@pytest.mark.parametrize("limit", ["16 GiB", "95 MiB"])
def test_the_solver_equals_brute_force_on_a_real_graph(limit):
    for formulation, _ in formulations(mlp(batch=2), cluster(2), (2,), memory_limit=limit, micro_batch=2):
        problem = formulation.problem
        best = min(map(problem.cost, itertools.product(*(range(len(node)) for node in problem.nodes))))
        assert best < math.inf
        assert solve(formulation.problem).cost == pytest.approx(best, rel=1e-6)


@pytest.mark.parametrize(("batch", "seq"), [(2, 2048), (4, 64)])
def test_folded_and_unfolded_solves_agree_on_three_layers(batch, seq):
    def best(fold):
        found = list(
            formulations(
                llama(3),
                cluster(2, 4),
                (2, 4),
                fold,
                batch=batch,
                seq=seq,
                micro_batch=batch // 2,
                recompute="none",
            )
        )
        return min(solve(f.problem, gap=1e-3).cost for f, _ in found if f.prices.config.data_axes), len(
            found[0][0].options
        )

    (folded, few), (unfolded, many) = best(True), best(False)
    assert many > 2 * few
    assert unfolded == pytest.approx(folded, rel=0.01)


def test_a_pin_holds_for_just_the_parameters_that_it_matches():
    plan = shardplan.plan(
        llama(), cluster(2, 2), batch=8, seq=128, pins={"*.layers.1.mlp.up_proj.weight": "R,S10"}
    )
    layouts = [plan.parameters[f"model.layers.{layer}.mlp.up_proj.weight"].layout for layer in range(3)]
    assert layouts[1] == "R,S10"
    assert layouts[0] == layouts[2] != "R,S10"


def test_a_partial_recipe_fixes_only_its_keys():
    plan = shardplan.plan(llama(), cluster(2, 4), batch=8, seq=128, recipe="tp=2")
    assert plan.recipe["tp"] == 2
    assert math.prod(plan.recipe.get(key, 1) for key in ("replicate", "shard", "cp", "ulysses", "pp")) == 4


def test_a_model_that_mixes_samples_is_never_split_into_passes_unasked():
    graph = shardplan.capture(zoo.model("resnet"), zoo.inputs("resnet"))
    with pytest.raises(NoFitError):
        shardplan.plan(graph, cluster(2, memory="2 MiB"), batch=4096)
    asked = shardplan.plan(graph, cluster(2, memory="2 MiB"), batch=4096, micro_batch=2)
    assert any("batch_norm" in warning and "mixes samples" in warning for warning in asked.warnings)


def test_a_tied_weight_is_stored_once_and_answers_to_both_names():
    model = zoo.model("gpt2")
    plan = shardplan.plan(
        shardplan.capture(model, zoo.inputs("gpt2")), "cpu:1", pins={"lm_head.weight": "S0,R"}
    )
    assert list(plan.parameters) == [name for name, _ in model.named_parameters()]
    assert plan.parameters["transformer.wte.weight"].layout == "S0,R"
    assert plan.memory.breakdown["optimizer"] == 8 * sum(map(torch.numel, model.parameters()))


def test_when_nothing_fits_the_message_gives_the_memory_and_advice_that_works():
    options = {"batch": 16, "seq": 64}
    with pytest.raises(NoFitError, match=r"optimizer [\d.]+ MiB(.|\n)*alone take") as raised:
        shardplan.plan(llama(), cluster(2, memory="300 MiB"), **options)
    assert "--precision bf16" in str(raised.value)
    assert shardplan.plan(llama(), cluster(2, memory="300 MiB"), precision="bf16", **options).fits
    devices = int(re.search(r"on (\d+) devices", str(raised.value))[1])
    assert shardplan.plan(llama(), cluster(devices, memory="300 MiB"), **options).fits
    assert not shardplan.estimate(llama(), cluster(2, memory="300 MiB"), recipe="shard=2", **options).fits


def test_the_pin_to_blame_is_named_and_the_suggested_limit_is_enough():
    options = {"batch": 8, "seq": 64, "pins": {"*norm*": "R", "*mlp*": "R,R"}}
    with pytest.raises(NoFitError, match=r"pin '\*mlp\*=R,R' is to blame") as raised:
        shardplan.plan(llama(), cluster(8), memory_limit="300MiB", **options)
    assert shardplan.plan(
        llama(),
        cluster(8),
        memory_limit=re.search(r"--memory-limit ([\d.]+\wiB)", str(raised.value))[1],
        **options,
    ).fits


def test_a_search_that_is_cut_short_still_gives_a_plan_and_says_so():
    plan = shardplan.plan(llama(), cluster(2, 4), batch=8, seq=512, time_limit=1e-6)
    assert plan.fits
    assert plan.solver.timed_out
    assert any("time limit" in warning for warning in plan.warnings)


class Custom(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.cube, self.function = torch.nn.Parameter(torch.zeros(64, 64, 64)), function
        self.student, self.teacher = torch.nn.Linear(64, 4096), torch.nn.Linear(64, 4096)
        self.gru, self.lstm = torch.nn.GRU(64, 8, batch_first=True), torch.nn.LSTM(64, 8, batch_first=True)

    def forward(self, x):
        return self.function(self, x).mean()


def custom_plan(function, x, hardware="h100:4", **options):
    return shardplan.plan(shardplan.capture(Custom(function), (x,)), hardware, **options)


def test_a_weight_whose_third_dimension_is_split_has_a_tensor_parallel_baseline():
    plan = custom_plan(lambda m, x: torch.einsum("bi,ijk,bj->bk", x, m.cube, x), torch.zeros(16, 64))
    assert all(baseline.fits for baseline in plan.baselines)


def test_recurrent_layers_plan_and_an_operator_with_no_rule_is_named_and_counted():
    assert custom_plan(lambda m, x: m.gru(x)[0], torch.zeros(16, 3, 64), "cpu:2").fits
    assert any(
        "lstm" in text for text in custom_plan(lambda m, x: m.lstm(x)[0], torch.zeros(16, 3, 64)).warnings
    )
    x = torch.zeros(16, 64)
    plan = custom_plan(
        lambda m, x: torch.nn.functional.bilinear(x, x, m.cube), x, cluster(1), precision="fp32"
    )
    assert plan.warnings[0].startswith("aten.bilinear has no sharding rule")
    assert plan.mfu == pytest.approx(2 * 2 * 16 * 64**3 / 1e14 / plan.step_seconds)


def test_mfu_counts_only_the_gradients_that_are_computed_and_features_are_not_tokens():
    x = torch.zeros(4096, 64, dtype=torch.uint8)
    plan = custom_plan(
        lambda m, x: m.student(x.float()) - m.teacher(x.float()).detach(), x, cluster(1), precision="fp32"
    )
    assert plan.mfu == pytest.approx(3 * 2 * 4096 * 64 * 4096 / 1e14 / plan.step_seconds)
    assert (plan.workload.seq, plan.tokens_per_second) == (None, pytest.approx(4096 / plan.step_seconds))


def test_a_pin_against_the_recipe_and_a_limit_above_the_device_are_not_hidden():
    assert shardplan.estimate(mlp(), cluster(4), recipe="shard=4", pins={"*": "R,R"}).recipe is None
    assert shardplan.estimate(mlp(), cluster(4), recipe="shard=4", pins={"*": "S0,R"}).recipe["shard"] == 4
    assert "above the 16 GiB" in shardplan.plan(mlp(), cluster(1), memory_limit="80GiB").warnings[0]
    assert shardplan.plan(mlp(), "h100:1x2", pins={"fc1.weight": "S1,R"}).mesh.shape == [1, 2]
