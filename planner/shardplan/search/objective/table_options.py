"""The options of a table that is never gathered, and of its lookups: any axis may split its rows or its columns."""

import itertools

from shardplan.graph.ops.bag_op import BAG_LOOKUP, COLUMNS, ROWS, TABLE, is_sparse_lookup
from shardplan.pricing.prices import Prices
from shardplan.resharding import Layout
from shardplan.sharding.roles import DATA_ROLES, AxisRole
from shardplan.sharding.storage import Storage
from shardplan.sharding.strategy import IDLE, Strategy, factor_uses, idle_uses, strategies

_REPLICATING = (AxisRole.REPLICATE, AxisRole.REPLICATE_EP)
_FREE = (AxisRole.DATA, AxisRole.MODEL)


def table_uses(prices: Prices, index: int, role: AxisRole) -> list[str]:
    """A sparse gradient is never summed over ranks: a replica of its table looks up the whole batch."""
    node, facts, factoring = (
        prices.analysis.nodes[index],
        prices.analysis.facts[index],
        prices.factoring(index),
    )
    factors = factor_uses(factoring)
    if node.kind != BAG_LOOKUP:
        return factors + idle_uses(facts.needs_gradient)
    splits = [factor for factor in factors if factor in (ROWS, COLUMNS)]
    batch = [factor for factor in facts.batch_factors(factoring) if factor in factors]
    whole = batch if batch and role in DATA_ROLES and not is_sparse_lookup(node) else [IDLE]
    if role in _REPLICATING:
        return whole
    is_pinned = (
        prices.analysis.nodes[prices.analysis.roots[prices.analysis.sources[index][TABLE]]].name
        in prices.workload.pins
    )
    return splits + whole if role in _FREE or is_pinned or not splits else splits


def table_strategies(prices: Prices, index: int) -> list[Strategy]:
    """Axes idle where the table is too small to split."""
    config, factoring = prices.config, prices.factoring(index)
    live = zip(config.roles, config.mesh.shape, strict=True)
    wanted = [table_uses(prices, index, role) if size > 1 else [IDLE] for role, size in live]
    relaxed = [list(dict.fromkeys([*uses, IDLE])) for uses in wanted]
    return list(strategies(factoring, wanted, config.mesh.shape)) or list(
        strategies(factoring, relaxed, config.mesh.shape)
    )


def table_storages(prices: Prices, index: int) -> list[Storage]:
    """The layouts that all its lookups can take. Empty for any other parameter, and for a pinned one."""
    workload, analysis, recipe = prices.workload, prices.analysis, prices.config.recipe
    if index not in workload.table_nodes or analysis.nodes[index].name in workload.pins:
        return []
    readers = [reader for reader, _ in analysis.readers[index]]
    lookups = [*readers, *(lookup for reader in readers for lookup, _ in analysis.readers[reader])]
    taken: list[list[Layout]] = [
        [strategy.input(TABLE) for strategy in table_strategies(prices, lookup)]
        for lookup in lookups
        if analysis.nodes[lookup].kind == BAG_LOOKUP
        and analysis.roots[analysis.sources[lookup][TABLE]] == index
    ]
    layouts = dict.fromkeys(each for each in itertools.chain(*taken) if all(each in own for own in taken))
    return [Storage(layout, recipe.zero if recipe else 3) for layout in layouts]
