"""Every figure that a user sees comes from here."""

from collections import Counter
from dataclasses import dataclass

from shardplan.graph.ops.experts_op import backward_flops
from shardplan.pricing.chunking import priced_chunks
from shardplan.pricing.prices import Prices
from shardplan.pricing.routes import Routes
from shardplan.sharding.config import ParallelConfig, Sharding
from shardplan.simulator.memory import Peak, peak_memory
from shardplan.simulator.stage_memory import stage_peaks
from shardplan.simulator.stage_time import time_stages
from shardplan.simulator.time import Timing, time_step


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
    def config(self) -> ParallelConfig:
        return self.routes.config

    @property
    def step_seconds(self) -> float:
        return self.timing.step_seconds

    @property
    def fits(self) -> bool:
        return self.peak.nbytes <= self.config.tensor_limit_bytes

    @property
    def model_flops(self) -> float:
        """A step's work as MFU counts it: each product and its gradients, with causal attention not halved."""
        analysis, prices, config = self.routes.analysis, self.routes.prices, self.config
        total = 0.0
        for decision, count in Counter(
            config.workload.structure.decision_of[analysis.operators[0] :]
        ).items():
            index = config.workload.structure.decisions[decision]
            row, facts = analysis.rows[index], analysis.facts[index]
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
        return total * config.workload.batch / config.sizes.get("batch", analysis.example_batch)


def simulate(prices: Prices, sharding: Sharding) -> Simulation:
    return simulate_routes(Routes(prices, sharding))


def simulate_routes(routes: Routes) -> Simulation:
    if routes.config.pipeline is None:
        return Simulation(routes, [time_step(routes)], [peak_memory(routes)])
    chunks = priced_chunks(routes)
    return Simulation(routes, time_stages(routes, chunks).timings, stage_peaks(routes, chunks))


def step_seconds_of(routes: Routes) -> float:
    """Quicker, where memory is of no interest."""
    timing = (
        time_stages(routes, priced_chunks(routes)).timings[0] if routes.config.pipeline else time_step(routes)
    )
    return timing.step_seconds
