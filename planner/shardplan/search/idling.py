"""A plan whose devices mostly repeat each other's products is a plan for a smaller cluster."""

from shardplan.sharding.roles import AxisRole
from shardplan.simulator.simulation import Simulation


def leaves_an_axis_idle(simulation: Simulation) -> bool:
    prices, sharding = simulation.routes.prices, simulation.routes.sharding
    analysis, structure = prices.analysis, prices.workload.structure
    flops = {
        index: structure.copies[decision] * float(analysis.rows[index].flops(prices.call(index)))
        for decision, index in enumerate(structure.decisions)
        if not analysis.nodes[index].is_source
    }

    def repeated(axis: int) -> float:
        return sum(n for i, n in flops.items() if sharding.strategy(i).split(axis) is None)

    axes = [axis for axis, role in enumerate(prices.config.roles) if role is AxisRole.MODEL]
    return any(2 * repeated(axis) >= sum(flops.values()) > 0 for axis in axes)
