"""When each parameter's copy is needed, and the steps by which it and its gradient move."""

from dataclasses import dataclass

from shardplan.plans.prices import Prices
from shardplan.plans.setting import Assignment, Setting
from shardplan.resharding import Step


def backward_units(setting: Setting) -> dict[int, int]:
    """For each parameter that backward reads, the last unit that does: the first to be reached."""
    program, unit_of = setting.workload.program, setting.workload.structure.unit_of
    needed: dict[int, int] = {}
    for index in program.operators:
        for slot, source in program.edges(index):
            root = program.roots[source]
            if program.is_parameter(root) and (
                index in setting.replayed or slot in program.facts[index].saved
            ):
                needed[root] = unit_of[index]
    return needed


@dataclass(frozen=True, slots=True)
class Movement:
    """How one used parameter moves. Bytes are the fullest device's."""

    zero: int
    gather: tuple[Step, ...]
    """From the master's layout to its reader's, in the computing type."""
    each_pass: tuple[Step, ...]
    """The gradient, to where a step's passes add up, in the master's type."""
    each_step: tuple[Step, ...]
    """From there to the master's layout."""
    copy_bytes: int
    """0 if the reader takes the master itself."""
    shard_bytes: int
    """The master's shard, in the computing type."""
    converts: bool
    gradient_bytes: int
    """As it arises, once converted to the master's type."""
    accumulator_bytes: int
    master_gradient_bytes: int
    cast_seconds: float
    gradient_seconds: float
    """Converting the gradient of one pass, and adding it to the others."""


def movement(prices: Prices, assignment: Assignment, index: int) -> Movement:
    program, storage = prices.program, assignment.storage(index)
    reader, slot = program.readers[index][0]
    strategy = assignment.strategy(reader)
    master = prices.workload.master_itemsize(index)
    gather = prices.paths(index).steps(storage.layout, strategy.input(slot))
    shard, cast = prices.elements(index, storage.layout), prices.cast_bytes(index)
    copy_bytes = (
        prices.elements(index, strategy.input(slot)) * prices.itemsize(index) if gather or cast else 0
    )
    shard_bytes, cast_seconds = shard * prices.itemsize(index), prices.streaming_seconds(shard * cast)
    if not program.facts[index].needs_gradient:
        return Movement(
            storage.zero, gather, (), (), copy_bytes, shard_bytes, cast > 0, 0, 0, 0, cast_seconds, 0
        )
    gradient = strategy.input_gradient(slot)
    accumulator = storage.accumulator(gradient)
    paths = prices.tables.paths(prices.call(index).shape, master)
    arising, adding = prices.elements(index, gradient), prices.elements(index, accumulator)
    added = 3 * master * adding * (1 - 1 / prices.setting.passes)
    return Movement(
        storage.zero,
        gather,
        paths.steps(gradient, accumulator),
        paths.steps(accumulator, storage.layout),
        copy_bytes,
        shard_bytes,
        cast > 0,
        arising * master,
        adding * master,
        shard * master,
        cast_seconds,
        prices.streaming_seconds(arising * cast + added),
    )
