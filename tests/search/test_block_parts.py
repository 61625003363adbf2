"""Cuts inside blocks: where the parts lie, what the search gains, and that such a plan is read back."""

from functools import cache

import pytest
import torch
from torch import nn
from torch.nn import functional

import shardplan
from shardplan.api import find_model, graph_of
from shardplan.cluster import Mesh, load_cluster
from shardplan.plans.reading import Reading
from shardplan.plans.writing import write_plan
from shardplan.pricing.chunking import holding_stages
from shardplan.search.candidates.families import Family
from shardplan.search.candidates.pipelines import free_pipelines
from shardplan.search.progress import silent
from shardplan.search.refitting import refit
from shardplan.search.searcher import GAP, Searcher
from shardplan.search.stages.finer_cuts import parted, with_finer_cuts
from shardplan.search.stages.move_cuts import recut, with_moved_cuts
from shardplan.sharding.options import Options
from shardplan.sharding.pipeline import Pipeline
from shardplan.sharding.roles import AxisRole
from shardplan.sharding.sample import Sample
from shardplan.sharding.workload import make_workload
from shardplan.simulator.simulation import simulate_routes
from shardplan.validation.scaling import scaled
from tests.models import cluster, llama, llama_config

PAIR = cluster(2)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(functional.gelu(self.up(x)))


class WideTop(nn.Module):
    """Layers before and after a narrow trunk."""

    def __init__(self, narrow=8, wide=64):
        super().__init__()
        self.embed, self.stem = nn.Embedding(10, narrow), nn.Linear(narrow, narrow)
        self.blocks = nn.Sequential(Residual(narrow), Residual(narrow))
        self.widen, self.middle = nn.Linear(narrow, wide), nn.Linear(wide, wide)
        self.head = nn.Linear(wide, wide + 3)

    def forward(self, tokens, labels):
        x = self.blocks(self.stem(self.embed(tokens)).tanh())
        return functional.cross_entropy(self.head(self.middle(self.widen(x).relu()).tanh()), labels)


def wide_top_inputs(batch=8):
    tokens = torch.randint(10, (2, batch), generator=torch.Generator().manual_seed(0))
    return {"tokens": tokens[0].clone(), "labels": tokens[1].clone()}


@cache
def wide_top(wide=64):
    with torch.device("meta"):
        model = WideTop(wide=wide)
    return shardplan.capture(model, {name: each.to("meta") for name, each in wide_top_inputs().items()})


def first_weights(graph):
    workload = parted(make_workload(graph, Options()))
    nodes, facts = workload.analysis.nodes, workload.analysis.facts
    return [
        next(nodes[i].module for i in part if any(facts[i].weight_operands))
        for part in workload.structure.blocks
    ]


def test_a_decoders_blocks_part_after_attention_where_one_tensor_crosses():
    names = [name.removeprefix("model.layers.") for name in first_weights(llama())]
    assert names == [f"{n}.{norm}_layernorm" for n in range(3) for norm in ("input", "post_attention")]
    assert {len(each) for each in parted(make_workload(llama(), Options())).seams.crossing} == {1}


def test_the_layers_around_the_blocks_are_parts_too():
    trunk = [f"blocks.{n}.{name}" for n in range(2) for name in ("up", "down")]
    assert first_weights(wide_top()) == ["embed", *trunk, "widen", "middle"]


def test_a_cut_inside_a_block_beats_every_cut_between_blocks_and_is_read_back():
    options = {
        "batch": 32,
        "seq": 1024,
        "stages": 2,
        "interleave": 1,
        "schedule": "1f1b",
        "recompute": "none",
    }
    graph = graph_of(llama_config() | {"vocab_size": 32_768})  # a head that weighs two blocks
    plan = shardplan.plan(graph, cluster=PAIR, **options)
    assert "block-parts" in plan.requires
    assert plan.stages[1].chunks[0].parts.begins_at == "model.layers.2.post_attention_layernorm"
    assert [stage.chunks[0].blocks for stage in plan.stages] == [(0, 3), (3, 3)]

    workload = make_workload(graph, Options.read(options))
    whole = Searcher(60, silent).fastest(free_pipelines(workload, load_cluster(PAIR), None, 2), "")
    assert plan.step_seconds < 0.95 * min(
        recut(whole, Pipeline(2, (cut,), 3)).step_seconds for cut in (1, 2, 3)
    )

    reading = Reading(shardplan.Plan.from_dict(plan.to_dict()))
    reading.check()
    again = write_plan(simulate_routes(reading.routes()), plan.id, [], plan.solver)
    assert again.stages == plan.stages and again.step_seconds == pytest.approx(plan.step_seconds)

    padded = find_model(llama_config() | {"vocab_size": 32_768}).graph(None, Sample(padded=True))
    refitted = refit(reading, padded, {name: reading.storage(name) for name in plan.parameters})
    assert len(padded.nodes) != len(graph.nodes)
    assert [stage.chunks for stage in refitted.stages] == [stage.chunks for stage in plan.stages]
    Reading(scaled(plan, reading, 2, may_shrink_model=True).plan).check()

    damaged = plan.to_dict()
    damaged["stages"][1]["chunks"][0]["parts"]["span"] = [5, 7]
    with pytest.raises(shardplan.InputError, match="damaged"):
        Reading(shardplan.Plan.from_dict(damaged))


def test_a_pipeline_that_lost_wins_once_it_is_cut_among_the_layers_after_the_blocks():
    workload = make_workload(wide_top(16_384), Options.read({"batch": 8192, "precision": "fp32"}))
    hardware, searcher = load_cluster(cluster(2, bandwidths=("10 GB/s",))), Searcher(60, silent)
    data_parallel = Family(workload, Mesh((2,), hardware), (AxisRole.DATA,))
    searcher.expect(families := [data_parallel, *free_pipelines(workload, hardware, None, 2)])
    best = searcher.fastest(families, "")
    assert best.family == data_parallel
    finer = with_finer_cuts(searcher, best)
    holders = holding_stages(finer.config)
    assert finer.step_seconds < 0.9 * best.step_seconds and holders["middle.weight"] != holders["head.weight"]


@pytest.mark.parametrize("start", [1, 6])
def test_moving_cuts_finds_the_best_of_all(start):
    workload = parted(
        make_workload(llama(), Options.read({"batch": 8, "seq": 512, "stages": 2, "interleave": 1}))
    )
    searcher = Searcher(60, silent)
    found = searcher.fastest(free_pipelines(workload, load_cluster(PAIR), None, 2), "")
    every = {cut: recut(found, Pipeline(2, (cut,), 6)) for cut in range(1, 7)}
    least = min(each.step_seconds for each in every.values())
    assert (
        with_moved_cuts(searcher, every[start]).step_seconds <= least * (1 + GAP) < every[start].step_seconds
    )
