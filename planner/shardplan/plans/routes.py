"""An assignment with the steps of every edge worked out, once for each pair of sites."""

from dataclasses import dataclass, replace

from shardplan.plans.prices import OperatorCost, Prices
from shardplan.plans.setting import Assignment, Setting
from shardplan.plans.weights import Movement, backward_units, movement
from shardplan.resharding import Step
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
    def __init__(self, prices: Prices, assignment: Assignment) -> None:
        self.prices, self.assignment = prices, assignment
        self.setting = setting = prices.setting
        self.program, self.structure = program, structure = prices.program, setting.workload.structure
        self.backward_units = backward_units(setting)
        self.needed_in_backward: list[list[int]] = [[] for _ in structure.units]
        for index, unit in self.backward_units.items():
            self.needed_in_backward[unit].append(index)
        self.costs: dict[int, OperatorCost] = {}
        self.of: dict[int, list[Route]] = {}
        self.movements: dict[int, Movement] = {}
        self._steps: dict[tuple[int, int, int], tuple[tuple[Step, ...], tuple[Step, ...]]] = {}
        by_site: dict[int, Movement] = {}
        for index in range(len(program.nodes)):
            site = structure.site_of[index]
            if not program.is_parameter(index):
                self.costs[index] = prices.operator(index, assignment.strategy(index))
                self.of[index] = [self._route(index, slot, source) for slot, source in program.edges(index)]
            elif program.readers[index]:
                self.movements[index] = by_site[site] = by_site.get(site) or movement(
                    prices, assignment, index
                )
        self._drop_needless_regathers()

    def _drop_needless_regathers(self) -> None:
        """An operand is gathered again only if backward reads it, and never from one that is itself not kept."""
        program, setting = self.program, self.setting
        remade: dict[int, Route] = {}
        needed: set[int] = set()
        for index in program.operators:
            for route in self.of[index]:
                earlier = remade.get(route.source)
                origin = (route if route.regathered and not earlier else None) if route.forward else earlier
                if index in setting.replayed:
                    needed.add(id(earlier))  # a recomputed block keeps its inputs
                elif route.slot in program.facts[index].saved:
                    needed.add(id(origin))
                if origin and program.rows[index].kernel == "view":
                    remade[index] = origin
        for found in self.of.values():
            found[:] = [
                replace(r, regathered=False) if r.regathered and id(r) not in needed else r for r in found
            ]

    def _route(self, index: int, slot: int, source: int) -> Route:
        if self.program.is_parameter(source):
            return Route(slot, source, (), (), False)
        key = self.structure.site_of[source], self.structure.site_of[index], slot
        reader = self.assignment.strategy(index)
        if key not in self._steps:
            maker, paths = self.assignment.strategy(source), self.prices.paths(source)
            flows = self.program.facts[index].operand_gradients[slot]
            back = paths.steps(reader.input_gradient(slot), maker.output_gradient) if flows else ()
            self._steps[key] = paths.steps(maker.output, reader.input(slot)), back
        forward, backward = self._steps[key]
        again = reader.regather and bool(forward) and may_regather(self.prices.setting, index, slot)
        return Route(slot, source, forward, backward, again)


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
