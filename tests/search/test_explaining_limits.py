"""What `explain` says of memory, where single tensors are recomputed or the stages' devices differ."""

import re

import pytest

import shardplan
from shardplan.inputs.units import parse_bytes
from shardplan.reports.explain import explain
from tests.models import cluster, llama


def test_another_layout_of_a_small_weight_moves_the_peak_little():
    options = {"cluster": cluster(2), "batch": 8, "seq": 1024, "micro_batch": 4, "stages": 1}
    roomy = shardplan.plan(llama(), **options)
    plan = shardplan.plan(llama(), memory_limit=int(0.72 * roomy.memory.peak_bytes), **options)
    assert plan.saved_tensors
    others = explain(plan, "layers.1.input_layernorm.weight").decisions[0].others
    assert others and all(other.fits for other in others)
    assert [other.peak_bytes for other in others] == pytest.approx(
        [plan.memory.peak_bytes] * len(others), rel=1e-3
    )


def test_what_a_layout_lacks_is_counted_on_the_device_of_its_stage():
    def estimate(*memories):
        pools = [cluster(2, memory=each) for each in memories]
        mixed = {"pools": pools, "network": {"bandwidth": "10 GB/s"}}
        options = {"batch": 16, "seq": 1024, "micro_batch": 1, "recompute": "none", "memory_limit": "1 TiB"}
        return shardplan.estimate(llama(4), cluster=mixed, recipe="pp=2,shard=2", **options)

    first, last = (stage.peak_bytes for stage in estimate("16 GiB", "16 GiB").pipeline.stages)
    plan = estimate(first + 1024, (first + last) // 2)
    assert plan.fits and plan.memory.peak_bytes == first > last
    decision = explain(plan, "layers.0.mlp.up_proj.weight").decisions[0]
    other = next(other for other in decision.others if not other.fits)
    said = parse_bytes(re.search("lacks (.*) a device", decision.reason)[1], "it")
    assert abs(said / (other.peak_bytes - plan.memory.limit_bytes) - 1) < 0.01
