"""The options of each site in one setting. A recipe is this same space, with fewer options."""

from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache

from shardplan.plans.prices import Prices
from shardplan.plans.routes import may_regather
from shardplan.plans.setting import DATA_ROLES, MODEL
from shardplan.strategies.fanout import FAN_OUT, RESULT
from shardplan.strategies.storage import Storage, master_layouts
from shardplan.strategies.strategy import IDLE, Strategy, factor_uses, idle_uses, pending_uses, strategies

Options = list[Strategy] | list[Storage]


def site_options(prices: Prices) -> list[Options]:
    """Sites with equal facts get the same list."""
    program, setting = prices.program, prices.setting
    regathers = MODEL in setting.roles or (setting.recipe is not None and bool(setting.recipe.sp))
    known: dict[Hashable, list[Strategy]] = {}
    options: list[Options] = []
    for index in prices.workload.structure.sites:
        if program.is_parameter(index):
            options.append(_storages(prices, index))
            continue
        again = regathers and any(may_regather(setting, index, slot) for slot, _ in program.edges(index))
        if (key := (id(program.facts[index]), again)) not in known:
            found = _strategies(prices, index)
            known[key] = found + [replace(strategy, regather=True) for strategy in found] if again else found
        options.append(known[key])
    return options


def _strategies(prices: Prices, index: int) -> list[Strategy]:
    setting, factoring = prices.setting, prices.factoring(index)
    idle = idle_uses(prices.program.facts[index].needs_gradient)
    wanted = [
        role_uses(prices, index, role) if size > 1 else [IDLE]
        for role, size in zip(setting.roles, setting.mesh.shape, strict=True)
    ]
    # Where the sizes rule out what a role asks for, its axis idles: first a model axis, then any.
    for relaxed in ((), set(setting.roles) - set(DATA_ROLES), setting.roles):
        options = [
            list(dict.fromkeys(uses + idle * (role in relaxed)))
            for uses, role in zip(wanted, setting.roles, strict=True)
        ]
        if found := list(strategies(factoring, options, setting.mesh.shape)):
            break
    return found


def role_uses(prices: Prices, index: int, role: str) -> list[str]:
    """What an axis with this role may do in this node."""
    program, factoring = prices.program, prices.factoring(index)
    node, facts, row = program.nodes[index], program.facts[index], program.rows[index]
    factors, idle = factor_uses(factoring), idle_uses(facts.needs_gradient)
    batch = [factor for factor in facts.batch_factors(factoring) if factor in factors]
    sequence = [
        factor for factor in facts.sequence_factors(factoring) if factor in factors and factor not in batch
    ]
    features = [factor for factor in factors if factor not in batch and factor not in sequence]
    pending = [] if facts.is_table or facts.is_weight else pending_uses(row, prices.call(index))
    if node.op in (RESULT, "buffer", "constant"):
        return [IDLE]
    if role in DATA_ROLES:
        return batch or ([IDLE] if node.op == "input" else idle + pending)
    if facts.is_table or node.op == "input":
        return [IDLE]
    if role == MODEL and prices.setting.busy:
        # Links this slow reward data parallelism in some layers and tensor parallelism in others.
        splits = [*batch, *sequence, *features]
        return splits if row.kernel in ("matmul", "attention") else [*splits, *idle, *pending]
    if role == MODEL:
        return [*sequence, *features, *idle, *pending]
    if role == "ulysses" and row.kernel == "attention":
        return features
    if role in ("cp", "ulysses"):
        return sequence + idle * (node.op == FAN_OUT) if sequence else idle + pending
    assert prices.setting.recipe is not None
    if row.is_loss and not prices.workload.habits.splits_loss:
        return idle
    if facts.is_adapter:
        return (sequence if prices.setting.recipe.sp else []) + features + idle + pending
    if not any(facts.batch) or not node.shape:
        return features + idle + pending if not row.is_loss else features or idle
    if row.kernel == "attention":
        return features
    if (row.kernel == "matmul" and any(facts.weight_operands)) or node.kind == "embedding":
        in_result = {factor for dim in factoring.result for factor in dim}
        return [factor for factor in features if (factor in in_result) == facts.is_inner]
    if facts.is_inner:
        return features + idle
    split = sequence if prices.setting.recipe.sp else []
    return split + idle if node.op == FAN_OUT else split or [IDLE]


def _storages(prices: Prices, index: int) -> list[Storage]:
    setting, recipe, shape = prices.setting, prices.setting.recipe, prices.call(index).shape
    live = [axis for axis, size in enumerate(setting.mesh.shape) if size > 1]
    pinned = prices.workload.pinned(index, len(setting.mesh.shape))
    if recipe is None:
        accumulates = setting.passes > 1 and prices.program.facts[index].needs_gradient
        stages = (3, 2, 1) if accumulates else (3, 2)
        return (
            [Storage(pinned, zero) for zero in stages]
            if pinned
            else _every_storage(shape, tuple(live), stages)
        )
    unsharded = prices.workload.habits.flat_buffers and recipe.shard == 1 and recipe.zero == 3
    zero = 1 if unsharded else recipe.zero
    if pinned:
        return [Storage(pinned, zero)]
    parallel = master_layouts(shape, [axis for axis in live if setting.roles[axis] == "tp"], None)
    return [Storage(setting.recipe_layout(layout), zero) for layout in parallel]


@lru_cache(maxsize=256)
def _every_storage(shape: tuple[int, ...], axes: tuple[int, ...], stages: tuple[int, ...]) -> list[Storage]:
    return [Storage(layout, zero) for layout in master_layouts(shape, axes) for zero in stages]
