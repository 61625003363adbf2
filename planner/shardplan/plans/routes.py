"""An assignment with the steps of every edge worked out, once for each pair of sites."""

from dataclasses import dataclass
from functools import cached_property

from shardplan.plans.outline import outline_of
from shardplan.plans.prices import OperatorCost, Prices
from shardplan.plans.setting import Assignment, Setting
from shardplan.plans.weights import Movement, movement
from shardplan.plans.workload import Workload
from shardplan.resharding import Layout, Step
from shardplan.strategies.fanout import FAN_OUT


@dataclass(frozen=True, slots=True)
class Route:
    """One operand's way to its reader, and its gradient's way back. A parameter's are in its Movement."""

    slot: int
    source: int
    forward: tuple[Step, ...]
    backward: tuple[Step, ...]
    regathered: bool


class Routes:
    """Nothing is worked out before it is asked for, so a deep model's middle blocks may cost nothing."""

    def __init__(self, prices: Prices, assignment: Assignment) -> None:
        self.prices, self.assignment, self.setting = prices, assignment, prices.setting
        self.program, self.structure = prices.program, prices.workload.structure
        self.outline = outline_of(self.setting)
        self.backward_units, self.needed_in_backward = (
            self.outline.backward_units,
            self.outline.needed_in_backward,
        )
        self._costs: dict[int, OperatorCost] = {}
        self._movements: dict[int, Movement] = {}
        self._routes: dict[int, list[Route]] = {}
        self._steps: dict[tuple[int, int, int], tuple[tuple[Step, ...], tuple[Step, ...]]] = {}

    @cached_property
    def of(self) -> dict[int, list[Route]]:
        """For every node but the parameters."""
        return {i: self.into(i) for i in range(len(self.program.nodes)) if not self.program.is_parameter(i)}

    @cached_property
    def costs(self) -> dict[int, OperatorCost]:
        return {i: self.cost(i) for i in range(len(self.program.nodes)) if not self.program.is_parameter(i)}

    @cached_property
    def movements(self) -> dict[int, Movement]:
        """For the parameters that are used."""
        return {i: self.movement(i) for i in self.program.parameters if self.program.readers[i]}

    def cost(self, index: int) -> OperatorCost:
        site = self.structure.site_of[index]
        if site not in self._costs:
            self._costs[site] = self.prices.operator(index, self.assignment.strategy(index))
        return self._costs[site]

    def movement(self, index: int) -> Movement:
        site = self.structure.site_of[index]
        if site not in self._movements:
            self._movements[site] = movement(self.prices, self.assignment, index)
        return self._movements[site]

    def into(self, index: int) -> list[Route]:
        if index not in self._routes:
            self._routes[index] = found = []
            for slot, source in self.program.edges(index):
                forward, backward = self._paths(index, slot)
                again = bool(forward) and self._regathers(index, slot) and self._is_read_back(index, slot)
                found.append(Route(slot, source, forward, backward, again and not self._is_remade(source)))
        return self._routes[index]

    def _paths(self, index: int, slot: int) -> tuple[tuple[Step, ...], tuple[Step, ...]]:
        source, site_of = self.program.operands[index][slot], self.structure.site_of
        assert source is not None
        key = site_of[source], site_of[index], slot
        if key not in self._steps:
            self._steps[key] = (), ()
            if not self.program.is_parameter(source):
                maker, reader = self.assignment.strategy(source), self.assignment.strategy(index)
                flows = self.program.facts[index].operand_gradients[slot]
                self._steps[key] = (
                    self._between(source, maker.output, reader.input(slot)),
                    self._between(source, reader.input_gradient(slot), maker.output_gradient)
                    if flows
                    else (),
                )
        return self._steps[key]

    def _between(self, index: int, source: Layout, target: Layout) -> tuple[Step, ...]:
        if source == target or (
            is_stored_as_read(self.prices.workload, index) and same_share(source, target)
        ):
            return ()
        return self.prices.paths(index).steps(source, target)

    def _regathers(self, index: int, slot: int) -> bool:
        by_habit = self.prices.workload.habits.regathers and all(
            step.kind == "all_gather" for step in self._paths(index, slot)[0]
        )
        return (by_habit or self.assignment.strategy(index).regather) and may_regather(
            self.setting, index, slot
        )

    def _is_read_back(self, index: int, slot: int) -> bool:
        """Whether backward reads this operand, or a view of it. A recomputed block keeps its inputs."""
        program = self.program
        if slot in program.facts[index].saved:
            return True
        return program.rows[index].kernel == "view" and any(
            reader in self.setting.replayed
            or (not self._paths(reader, at)[0] and self._is_read_back(reader, at))
            for reader, at in program.readers[index]
        )

    def _is_remade(self, index: int) -> bool:
        """Whether this is a view of an operand that is not kept, from which nothing can be gathered again."""
        if self.program.rows[index].kernel != "view":
            return False
        slot, source = self.program.edges(index)[0]
        if self._paths(index, slot)[0]:
            return self._regathers(index, slot) and not self._is_remade(source)
        return self._is_remade(source)


def is_stored_as_read(workload: Workload, index: int) -> bool:
    """In flat buffers a fused weight is stored by heads, so its pieces are split as their readers want them."""
    program = workload.program
    return (
        workload.habits.flat_buffers
        and program.facts[index].is_weight
        and not program.is_parameter(index)
        and program.rows[index].kernel == "view"
        and program.nodes[index].op != FAN_OUT  # a tied weight is stored in one way for all its readers
    )


def same_share(first: Layout, second: Layout) -> bool:
    """Whether they differ at most in the dimensions that their axes split."""
    return (first.sharded, first.pending) == (second.sharded, second.pending)


def may_regather(setting: Setting, index: int, slot: int) -> bool:
    """Only activations that a product or attention keeps are worth gathering again, and not in a replay."""
    program = setting.workload.program
    source = program.operands[index][slot]
    if (
        source is None
        or index in setting.recomputed
        or program.facts[source].is_table
        or program.facts[source].is_weight
    ):
        return False
    readers = program.readers[index] if program.nodes[index].op == FAN_OUT else [(index, slot)]
    return any(
        program.rows[reader].kernel in ("matmul", "attention")
        and at in program.facts[reader].saved
        and reader not in setting.recomputed
        for reader, at in readers
    )
