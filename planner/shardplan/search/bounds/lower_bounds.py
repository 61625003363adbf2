"""Cheap bounds that rule settings out before their tables are built: all work and all memory split evenly."""

from dataclasses import dataclass, replace

import numpy as np

from shardplan.cluster import Mesh
from shardplan.pricing.mesh_tables import Tables
from shardplan.pricing.prices import OperatorCost, Prices
from shardplan.search.candidates.families import Family
from shardplan.search.objective.census import Census, census_of
from shardplan.search.objective.space import expert_factor, role_uses
from shardplan.sharding.recompute import Recompute
from shardplan.sharding.roles import AxisRole
from shardplan.sharding.strategy import IDLE, derive, strategies
from shardplan.solver.problem import Floats


@dataclass(frozen=True, slots=True)
class Floor:
    """For each recompute of one micro-batch."""

    seconds: Floats
    """Of the device's own work. For a pipeline it is also by stage, until the bounds take the largest."""
    host_seconds: Floats
    """Issuing kernels takes as long for a small micro-batch as for a large one."""
    nbytes: Floats


def floor_of(family: Family, row: int) -> Floor:
    """It depends on the family only through its number of data ranks."""
    kept: dict[tuple[int, int], Floor] = family.workload.memo(("floors", family.mesh.cluster))
    if (key := (family.data_ranks, row)) not in kept:
        kept[key] = _floor(family, row)
    return kept[key]


def _floor(family: Family, row: int) -> Floor:
    workload, ranks, devices = family.workload, family.data_ranks, family.mesh.devices
    mesh = Mesh((ranks, devices // ranks), family.mesh.cluster)
    config = replace(family.config(row, 0), mesh=mesh, roles=(AxisRole.DATA, AxisRole.MODEL), recipe=None)
    prices = Prices(config, Tables(mesh))
    census = census_of(prices)
    replays, holds = workload.once("counts by recompute", lambda: _by_column(census, family.columns))
    shares = np.array([least_share(prices, index) for index in workload.structure.decisions])
    forward, backward, forward_host, backward_host = shares[:, :4].T
    state = workload.state_bytes - (config.passes == 1) * workload.gradient_bytes
    return Floor(
        config.passes * (replays @ forward + census.copies @ (forward + backward)),
        config.passes * (replays @ forward_host + census.copies @ (forward_host + backward_host)),
        state / devices + (shares[:, 4:].ravel() @ holds).max(axis=1, initial=0),
    )


def _by_column(census: Census, columns: list[Recompute]) -> tuple[Floats, Floats]:
    """The replays and the holdings of each decision node."""
    replays, holds = [], []
    for recompute in columns:
        counts = census.counts(recompute)
        replays.append(counts.replays)
        holds.append(census.held_by_decision(counts.decision_held, counts.edge_held))
    return np.array(replays), np.array(holds).reshape(len(columns), -1, census.moments)


def least_share(prices: Prices, index: int) -> tuple[float, ...]:
    """A device's least part of one node: four times, and then the bytes of each holding."""
    if prices.analysis.is_parameter(index):
        return (0.0,) * 7
    factoring, shape = prices.factoring(index), prices.config.mesh.shape
    whole = derive(factoring, (IDLE, IDLE), shape)
    assert whole is not None
    uses = role_uses(prices, index, AxisRole.DATA) if shape[0] > 1 else [IDLE]
    split = [prices.operator(index, each) for each in strategies(factoring, [uses, [IDLE]], shape)]
    unsplit, devices = prices.operator(index, whole), shape[0] * shape[1]
    costs, parts = (split, shape[1]) if split else ([unsplit], devices)
    seconds = min(cost.forward_seconds for cost in costs), min(cost.backward_seconds for cost in costs)
    if prices.analysis.rows[index].is_routed:
        seconds, parts = experts_at_best(prices, index), devices
    elif expert_factor(prices, index):  # any part of the data ranks may share out the experts' weights
        seconds = 0.0, 0.0
    return (
        seconds[0] / parts,
        seconds[1] / parts,
        min(cost.forward_host_seconds for cost in costs),
        min(cost.backward_host_seconds for cost in costs),
        unsplit.output_bytes / devices * (not prices.analysis.nodes[index].is_source),
        unsplit.stash_bytes / devices,
        _working_bytes(unsplit) / devices,
    )


def experts_at_best(prices: Prices, index: int) -> tuple[float, float]:
    """A pass's forward and backward on one device, were each expert as busy as with the whole batch."""
    workload, config = prices.workload, prices.config
    kept: dict[int, OperatorCost] = workload.memo(("experts at best", prices.device))
    sizes = workload.sizes(workload.batch)
    if index not in kept:
        whole = Prices(replace(config, symbols=tuple(sizes.items())), prices.tables)
        strategy = derive(whole.factoring(index), (IDLE,) * len(config.roles), config.mesh.shape)
        assert strategy is not None
        kept[index] = whole.operator(index, strategy)
    share = config.sizes.get("batch", 1) / sizes.get("batch", 1)
    return kept[index].forward_seconds * share, kept[index].backward_seconds * share


def _working_bytes(cost: OperatorCost) -> int:
    """Without the workspace, which some splits do not need."""
    return cost.output_bytes + sum(filter(None, cost.gradient_bytes))
