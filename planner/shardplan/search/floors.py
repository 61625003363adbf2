"""Cheap bounds that rule settings out before their tables are built: all work and all memory split evenly."""

from dataclasses import dataclass

from shardplan.graph import work
from shardplan.plans.prices import Prices
from shardplan.search import holdings as held
from shardplan.strategies.strategy import IDLE, derive


@dataclass(frozen=True, slots=True)
class Floor:
    seconds: float
    nbytes: float


def floor(prices: Prices) -> Floor:
    program, setting, structure = prices.program, prices.setting, prices.workload.structure
    devices, launch = setting.mesh.devices, prices.device.launch_seconds
    whole = {}
    for site, index in enumerate(structure.sites):
        strategy = derive(prices.factoring(index), (IDLE,) * len(setting.roles), setting.mesh.shape)
        assert strategy is not None
        whole[site] = prices.operator(index, strategy)

    def split(seconds: float) -> float:
        return launch + (seconds - launch) / devices if seconds else 0.0

    seconds = 0.0
    for index in program.operators:
        cost = whole[structure.site_of[index]]
        seconds += split(cost.forward_seconds) * (
            1 + (index in setting.replayed) - (index in setting.replays.spared)
        ) + split(cost.backward_seconds)
    saved = 0.0
    for (key, what), counts in held.holdings(prices).counts.items():
        if isinstance(key, int) and what in (held.OUTPUT, held.STASH):
            saved += counts[0] * (whole[key].output_bytes if what == held.OUTPUT else whole[key].stash_bytes)
        elif isinstance(key, tuple) and what == held.OPERAND:
            saved += counts[0] * work.result_bytes(prices.call(structure.sites[key[0]]))
    state = prices.workload.state_bytes - (setting.passes == 1) * prices.workload.gradient_bytes
    return Floor(seconds * setting.passes, (state + saved) / devices)
