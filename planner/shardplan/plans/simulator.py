"""Every figure that a user sees comes from here."""

from collections import Counter
from dataclasses import dataclass

from shardplan.plans.memory import Peak, peak_memory
from shardplan.plans.prices import Prices
from shardplan.plans.routes import Routes
from shardplan.plans.setting import Assignment, Setting
from shardplan.plans.timeline import Timing, time_step


@dataclass(frozen=True)
class Simulation:
    routes: Routes
    timing: Timing
    peak: Peak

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
                2 * facts.needs_gradient if row.kernel == "attention" else sum(facts.operand_gradients[:2])
            )
            total += count * (1 + gradients) * row.flops(prices.call(index))
        return total * setting.workload.batch / setting.sizes.get("batch", program.example_batch)


def simulate(prices: Prices, assignment: Assignment) -> Simulation:
    routes = Routes(prices, assignment)
    return Simulation(routes, time_step(routes), peak_memory(routes))
