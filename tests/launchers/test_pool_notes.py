"""An export from a mixed cluster says on which device its memory is needed."""

import re

import shardplan
from shardplan.inputs.units import format_bytes
from tests.models import cluster, llama


def test_each_figure_comes_with_the_limit_of_its_own_stage():
    def estimate(*memories):
        pools = [cluster(1, memory=each) for each in memories]
        mixed = {"pools": pools, "network": {"bandwidth": "10 GB/s"}}
        options = {"batch": 32, "seq": 1024, "micro_batch": 4, "recompute": "none", "schedule": "dualpipe-v"}
        return shardplan.estimate(llama(8), cluster=mixed, recipe="pp=2", **options)

    peaks = [stage.peak_bytes for stage in estimate("16 GiB", "16 GiB").pipeline.stages]
    limits = int(1.02 * peaks[0]), int(1.01 * peaks[1])
    plan = estimate(*limits)
    searched = plan.model_copy(update={"options": plan.options | {"schedule": "auto"}})
    note = shardplan.export(searched, "megatron").notes[0]
    assert re.findall(r"GiB of (\S+ GiB)", note) == list(map(format_bytes, limits))
