"""A plan whose devices mostly repeat each other's products is a plan for a smaller cluster."""

from shardplan.plans.setting import MODEL
from shardplan.plans.simulator import Simulation


def leaves_an_axis_idle(simulation: Simulation) -> bool:
    prices, assignment = simulation.routes.prices, simulation.routes.assignment
    program, structure = prices.program, prices.workload.structure
    flops = {
        index: structure.copies[site] * float(program.rows[index].flops(prices.call(index)))
        for site, index in enumerate(structure.sites)
        if not program.nodes[index].is_source
    }

    def repeated(axis: int) -> float:
        return sum(n for i, n in flops.items() if assignment.strategy(i).split(axis) is None)

    axes = [axis for axis, role in enumerate(prices.setting.roles) if role == MODEL]
    return any(2 * repeated(axis) >= sum(flops.values()) > 0 for axis in axes)
