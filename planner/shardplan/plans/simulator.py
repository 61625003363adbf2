"""Every figure that a user sees comes from here."""

from collections import Counter
from dataclasses import dataclass

from shardplan.graph.experts import backward_flops
from shardplan.plans.chunking import priced_chunks
from shardplan.plans.memory import Peak, peak_memory
from shardplan.plans.prices import Prices
from shardplan.plans.routes import Routes
from shardplan.plans.setting import Assignment, Setting
from shardplan.plans.stage_memory import stage_peaks
from shardplan.plans.stage_time import time_stages
from shardplan.plans.timeline import Timing, time_step


@dataclass(frozen=True)
class Simulation:
    routes: Routes
    timings: list[Timing]
    peaks: list[Peak]
    """One of each for every stage."""

    @property
    def timing(self) -> Timing:
        """Of the busiest stage."""
        return min(self.timings, key=lambda timing: timing.bubble_seconds)

    @property
    def peak(self) -> Peak:
        return max(self.peaks, key=lambda peak: peak.nbytes)

    @property
    def setting(self) -> Setting:
        return self.routes.setting

    @property
    def step_seconds(self) -> float:
        return self.timing.step_seconds

    @property
    def fits(self) -> bool:
        return self.peak.nbytes <= self.setting.tensor_limit_bytes

    @property
    def model_flops(self) -> float:
        """A step's work as MFU counts it: each product and its gradients, with causal attention not halved."""
        program, prices, setting = self.routes.program, self.routes.prices, self.setting
        total = 0.0
        for site, count in Counter(setting.workload.structure.site_of[program.operators[0] :]).items():
            index = setting.workload.structure.sites[site]
            row, facts = program.rows[index], program.facts[index]
            gradients = (
                2 * facts.needs_gradient
                if row.kernel == "attention"
                else min(sum(facts.operand_gradients[: None if row.is_counted else 2]), 2)
            )
            call = prices.call(index)
            back = (
                backward_flops(call, facts.operand_gradients)
                if row.is_routed
                else gradients * row.flops(call)
            )
            total += count * (row.flops(call) + back)
        return total * setting.workload.batch / setting.sizes.get("batch", program.example_batch)


def simulate(prices: Prices, assignment: Assignment) -> Simulation:
    return simulate_routes(Routes(prices, assignment))


def simulate_routes(routes: Routes) -> Simulation:
    if routes.setting.pipeline is None:
        return Simulation(routes, [time_step(routes)], [peak_memory(routes)])
    chunks = priced_chunks(routes)
    return Simulation(routes, time_stages(routes, chunks).timings, stage_peaks(routes, chunks))


def step_seconds_of(routes: Routes) -> float:
    """Quicker, where memory is of no interest."""
    timing = (
        time_stages(routes, priced_chunks(routes)).timings[0]
        if routes.setting.pipeline
        else time_step(routes)
    )
    return timing.step_seconds
