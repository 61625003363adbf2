"""Ring attention on real ranks against plain PyTorch, and its memory against the dry run."""

import itertools
from dataclasses import replace

import pytest
import torch

import shardplan
from shardplan.graph.nodes import Node
from shardplan.plans.reading import Reading
from shardplan.sharding.strategy import RING
from shardplan.simulator.trace import trace
from shardplan.validation.full_size import dry_run
from shardplan.validation.traffic import traffic
from tests import zoo
from tests.models import llama
from tests.ranks import on_ranks
from tests.training import forked
from tests.training.oracle import assert_gradients_match, assert_step_matches, fused
from tests.training.rings import Attending, ring_plan
from tests.training.test_rules import run_strategies, weighed


def operator_case(queries, keys, **attrs):
    operands = [torch.randn(shape, dtype=torch.float64) for shape in (queries, keys, keys)]
    node = Node("y", "shardplan.scaled_dot_product_attention", ("q", "k", "v"), queries, "float64", attrs)
    return *weighed(node, operands), None


def test_every_strategy_of_attention_that_a_ring_can_run():
    """Three samples leave one of four ranks with none. The last case is attention to another sequence."""
    torch.manual_seed(0)
    cases = [
        operator_case((3, 4, 16, 8), (3, 2, 16, 8), is_causal=True, scale=0.7),
        operator_case((2, 3, 8, 8), (2, 3, 12, 8)),
    ]
    assert min(on_ranks(run_strategies, 4, cases, "even")) > 30


def run_exactly(cases):
    for model, inputs, plan, tolerance in cases:
        sharded, _ = assert_step_matches(model, plan, inputs, tolerance)
        with sharded._runner.groups.recording() as log:
            shardplan.accumulate(sharded, inputs)
        engine = sharded._runner.live.engine
        (row,) = (
            r for r in traffic(engine.reading.routes(), log, engine.groups.stage) if r["kind"] == "permute"
        )
        assert row["bytes"] == row["predicted_bytes"] and row["calls"] >= 4, row


def unpadded(seq):
    tokens = torch.randint(3, zoo.VOCAB, (2, seq), generator=torch.Generator().manual_seed(seq))
    return {"input_ids": tokens, "labels": tokens}


def run_llama(model, cases):
    run_exactly([(model, unpadded(16), plan, 2e-4) for plan in cases])
    # Fourteen tokens do not split into eight halves, and a ring takes no padding mask.
    for inputs in (unpadded(14), zoo.inputs("llama", batch=2, seq=16)):
        sharded, plain = shardplan.parallelize(fused(model), cases[0]), fused(model)
        plain(**inputs).loss.backward()
        shardplan.accumulate(sharded, inputs)
        assert_gradients_match(sharded, plain)
        routes = sharded._runner.live.engine.reading.routes({"batch": 2, "seq": inputs["labels"].shape[1]})
        uses = {
            routes.sharding.strategy(i).uses
            for i in routes.of
            if routes.analysis.rows[i].kernel == "attention"
        }
        assert uses and not any(RING in each or set(each) == {"-"} for each in uses), uses


def test_a_decoder_beside_other_techniques_and_at_sizes_that_need_gathering():
    model = zoo.model("llama")
    graph = shardplan.capture(model, unpadded(16))
    plans = [
        ring_plan(graph, recipe, precision="fp32", recompute=recompute)
        for recipe, recompute in [
            ("cp=4", "none"),
            ("shard=2,cp=2", "selective"),
            ("cp=2,tp=2,sp=1", "full"),
            ("pp=2,cp=2", "none"),
        ]
    ]
    assert all("ring" in plan.requires and "(ring attention)" in plan.summary for plan in plans)
    on_ranks(run_llama, 4, model, plans)


def test_an_odd_ring_and_half_precision():
    cases, inputs = [], {"x": torch.randn(2, 12, 16)}
    for causal, precision in itertools.product((True, False), ("fp32", "bf16-mixed")):
        model = Attending(16, 4, 2, 8, causal)
        plan = ring_plan(shardplan.capture(model, inputs), "cp=3", precision=precision, recompute="none")
        cases.append((model, inputs, plan, 2e-4 if precision == "fp32" else 0.05))
    on_ranks(run_exactly, 3, cases)


@pytest.mark.parametrize(
    ("members", "causal", "key_heads", "precision"),
    [
        (2, True, 2, "bf16-mixed"),
        (3, True, 8, "fp32"),
        (4, True, 8, "bf16-mixed"),
        (4, False, 4, "bf16-mixed"),
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_the_rings_peak_is_the_dry_runs(members, causal, key_heads, precision, inference):
    """Attention takes nearly all the memory here."""
    graph = shardplan.capture(Attending(8, 8, key_heads, 64, causal), {"x": torch.randn(2, 24, 8)})
    graph = replace(graph, symbols={**graph.symbols, "seq": 6144})
    options = {"inference": True} if inference else {"recompute": "none"}
    plan = ring_plan(graph, f"cp={members}", precision=precision, **options)
    routes = Reading(plan).routes()
    fullest = max(trace(routes).memory[0], key=lambda at: sum(at.held))
    assert routes.analysis.rows[fullest.node].kernel == "attention"
    assert dry_run(plan)["peak_bytes"] == pytest.approx(plan.memory.peak_bytes, rel=0.03)


def test_a_large_ring_is_validated_as_a_small_ring():
    plan = ring_plan(llama(2, 256), "cp=8", batch=1, seq=8192, precision="fp32", recompute="none")
    report = forked.validate(plan, ranks=2)
    (row,) = (row for row in report["collectives"] if row["kind"] == "permute")
    assert report["ok"] and report["scaled"] and row["bytes"] == row["predicted_bytes"], report
    assert row["calls"] == 2 * (3 + 4)  # gathering would swap twice each way in a layer
