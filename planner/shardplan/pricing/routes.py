"""A sharding with the steps of every edge worked out, once for each pair of decision nodes."""

from dataclasses import dataclass
from functools import cached_property

from shardplan.graph.analysis.fanout import FAN_OUT
from shardplan.pricing.outline import outline_of
from shardplan.pricing.parameter_moves import Movement, movement
from shardplan.pricing.prices import OperatorCost, Prices
from shardplan.resharding import Layout, Step
from shardplan.sharding.config import ParallelConfig, Sharding
from shardplan.sharding.workload import Workload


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

    def __init__(self, prices: Prices, sharding: Sharding) -> None:
        self.prices, self.sharding, self.config = prices, sharding, prices.config
        self.analysis, self.structure = prices.analysis, prices.workload.structure
        self.outline = outline_of(self.config)
        self.needed_in_backward = self.outline.needed_in_backward
        self._costs: dict[int, OperatorCost] = {}
        self._movements: dict[int, Movement] = {}
        self._routes: dict[int, list[Route]] = {}
        self._steps: dict[tuple[int, int, int], tuple[tuple[Step, ...], tuple[Step, ...]]] = {}

    @cached_property
    def of(self) -> dict[int, list[Route]]:
        """For every node but the parameters."""
        return {i: self.into(i) for i in range(len(self.analysis.nodes)) if not self.analysis.is_parameter(i)}

    @cached_property
    def costs(self) -> dict[int, OperatorCost]:
        return {i: self.cost(i) for i in range(len(self.analysis.nodes)) if not self.analysis.is_parameter(i)}

    @cached_property
    def movements(self) -> dict[int, Movement]:
        """For the parameters that are used."""
        return {i: self.movement(i) for i in self.analysis.parameters if self.analysis.readers[i]}

    def cost(self, index: int) -> OperatorCost:
        decision = self.structure.decision_of[index]
        if decision not in self._costs:
            self._costs[decision] = self.prices.operator(index, self.sharding.strategy(index))
        return self._costs[decision]

    def movement(self, index: int) -> Movement:
        decision = self.structure.decision_of[index]
        if decision not in self._movements:
            self._movements[decision] = movement(self.prices, self.sharding, index)
        return self._movements[decision]

    def into(self, index: int) -> list[Route]:
        if index not in self._routes:
            self._routes[index] = found = []
            for slot, source in self.analysis.edges(index):
                forward, backward = self._paths(index, slot)
                again = bool(forward) and self._regathers(index, slot) and self._is_read_back(index, slot)
                found.append(Route(slot, source, forward, backward, again and not self._is_remade(source)))
        return self._routes[index]

    def _paths(self, index: int, slot: int) -> tuple[tuple[Step, ...], tuple[Step, ...]]:
        source, decision_of = self.analysis.operands[index][slot], self.structure.decision_of
        assert source is not None
        key = decision_of[source], decision_of[index], slot
        if key not in self._steps:
            forward: tuple[Step, ...] = ()
            backward: tuple[Step, ...] = ()
            if not self.analysis.is_parameter(source):
                maker, reader = self.sharding.strategy(source), self.sharding.strategy(index)
                forward = self._between(source, maker.output, reader.input(slot))
                if self.analysis.facts[index].operand_gradients[slot]:
                    backward = self._between(source, reader.input_gradient(slot), maker.output_gradient)
            self._steps[key] = forward, backward
        return self._steps[key]

    def _between(self, index: int, source: Layout, target: Layout) -> tuple[Step, ...]:
        workload = self.prices.workload
        if source == target or (is_stored_as_read(workload, index) and same_share(source, target)):
            return ()
        return self.prices.paths(index).steps(source, target)

    def _regathers(self, index: int, slot: int) -> bool:
        steps, profile = self._paths(index, slot)[0], self.prices.workload.profile
        by_profile = profile.regathers and all(step.kind == "all_gather" for step in steps)
        is_asked = by_profile or self.sharding.strategy(index).regather
        return is_asked and may_regather(self.config, index, slot)

    def _is_read_back(self, index: int, slot: int) -> bool:
        """Whether backward reads this operand, or a view of it. A recomputed block keeps its inputs."""
        analysis = self.analysis
        if slot in analysis.facts[index].saved:
            return True
        return analysis.rows[index].kernel == "view" and any(
            reader in self.config.replayed
            or (not self._paths(reader, at)[0] and self._is_read_back(reader, at))
            for reader, at in analysis.readers[index]
        )

    def _is_remade(self, index: int) -> bool:
        """Whether this is a view of an operand that is not kept, from which nothing can be gathered again.

        A fan-out that is told to regather counts as such even where it gathers nothing, so that what its readers keep
        depends on their strategies and its own alone, as the solver's objective needs.
        """
        if self.analysis.rows[index].kernel != "view":
            return False
        slot, source = self.analysis.edges(index)[0]
        if self._paths(index, slot)[0]:
            return self._regathers(index, slot) and not self._is_remade(source)
        return self.sharding.strategy(index).regather or self._is_remade(source)


def is_stored_as_read(workload: Workload, index: int) -> bool:
    """In flat buffers a fused weight is stored by heads, so its pieces are split as their readers want them."""
    analysis = workload.analysis
    return (
        workload.profile.flat_buffers
        and analysis.facts[index].is_weight
        and not analysis.is_parameter(index)
        and analysis.rows[index].kernel == "view"
        and analysis.nodes[index].op != FAN_OUT  # a tied weight is stored in one way for all its readers
    )


def same_share(first: Layout, second: Layout) -> bool:
    """Whether they differ at most in the dimensions that their axes split."""
    return (first.sharded, first.pending) == (second.sharded, second.pending)


def may_regather(config: ParallelConfig, index: int, slot: int) -> bool:
    """Only activations that a product or attention keeps are worth gathering again, and not in a replay."""
    analysis = config.workload.analysis
    source = analysis.operands[index][slot]
    if source is None or index in config.recomputed:
        return False
    if analysis.facts[source].is_table or analysis.facts[source].is_weight:
        return False
    readers = analysis.readers[index] if analysis.nodes[index].op == FAN_OUT else [(index, slot)]
    return any(
        analysis.rows[reader].kernel in ("matmul", "attention")
        and at in analysis.facts[reader].saved
        and reader not in config.recomputed
        for reader, at in readers
    )
