"""The simulator's short cuts through repeated blocks, against replaying every operator."""

import random
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest

from shardplan.api import graph_of
from shardplan.cluster import Mesh, load_cluster
from shardplan.pricing.mesh_tables import Tables
from shardplan.pricing.prices import Prices
from shardplan.pricing.routes import Routes
from shardplan.search.objective.space import decision_options
from shardplan.sharding.config import DATA, MODEL, ParallelConfig, Sharding
from shardplan.sharding.options import Options
from shardplan.sharding.recompute import Recompute
from shardplan.sharding.workload import make_workload
from shardplan.simulator.memory import peak_memory
from shardplan.simulator.time import time_step
from tests.models import llama_config

CONFIGS = {
    "llama": llama_config(12, 256),
    "gemma2": llama_config(14, 256) | {"model_type": "gemma2", "head_dim": 16, "sliding_window": 16},
    "t5": {"model_type": "t5", "d_model": 1024, "d_ff": 2048, "num_layers": 8, "vocab_size": 512},
}
WAYS = [{}, {"launcher": "megatron"}, {"compile": True, "fused_loss": True, "precision": "fp8"}]


@cache
def graph(name):
    wide = {"intermediate_size": 8192} if name != "t5" else {}  # so that each block is a unit
    return graph_of(CONFIGS[name] | wide)


def random_routes(name, options, seed):
    rng, mesh = random.Random(seed), Mesh((2, 2), load_cluster("h100:2x2"))
    workload = make_workload(graph(name), Options.read({"batch": 8, "seq": 512} | options))
    blocks, tables = len(workload.structure.blocks), Tables(mesh)
    for recompute in (Recompute(), Recompute(blocks), Recompute(blocks, True), Recompute(blocks - 3)):
        passes = rng.choice([1, 2])
        prices = Prices(
            ParallelConfig(workload, mesh, (DATA, MODEL), None, 4 // passes, passes, recompute), tables
        )
        yield Routes(prices, Sharding(prices.config, [rng.choice(o) for o in decision_options(prices)]))


@pytest.mark.parametrize(("name", "options"), [*(("llama", way) for way in WAYS), ("gemma2", {}), ("t5", {})])
def test_skipping_like_blocks_changes_no_figure(name, options):
    for routes in random_routes(name, options, 0):
        assert routes.outline.gaps or routes.config.recompute.blocks
        peak, timing = peak_memory(routes), time_step(routes)
        assert peak.nbytes == peak_memory(routes, []).nbytes
        routes.outline = replace(routes.outline, kinds=list(range(len(routes.structure.groups))))
        whole = time_step(routes, spans := [])
        assert timing.step_seconds == pytest.approx(whole.step_seconds, rel=1e-9)
        assert {k: t.nbytes for k, t in timing.traffic.items()} == {
            k: t.nbytes for k, t in whole.traffic.items()
        }
        lanes = Counter()
        for span in spans:
            lanes[span.lane] += span.seconds * span.repeats
        for lane in ("compute", "blocking", "exposed", "host", "optimizer"):
            assert lanes[lane] == pytest.approx(getattr(timing, f"{lane}_seconds"), rel=1e-9)
        background = sum(t.seconds for key, t in timing.traffic.items() if key[1] < 0)
        assert lanes["background"] >= background * (1 - 1e-9)
