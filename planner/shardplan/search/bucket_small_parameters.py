"""Reshards small parameters so that they share their bucket's collectives.

The solver charges a parameter only its share of a bucket's latency, so to it every way to hold a norm's
weight is almost free. The simulator charges each extra collective in full. This picks the way with fewest.
"""

from collections.abc import Sequence
from typing import cast

from shardplan.pricing.parameter_moves import movement
from shardplan.search.objective.formulation import Formulation
from shardplan.sharding.config import Sharding
from shardplan.sharding.storage import Storage
from shardplan.simulator.simulation import Simulation, simulate
from shardplan.step.bucketing import collectives_of

SMALL_SHARE = 0.01


def simulated(
    formulation: Formulation,
    choice: Sequence[int],
    limit: float,
    untouched: Sequence[int] = (),
    *,
    hasty: bool = False,
) -> Simulation:
    """The solver's choice with and without bucketing: the faster of those within `limit`, or else the leaner.

    If `hasty`, only the bucketed one is simulated.
    """
    plain, bucketed = formulation.sharding(choice), _bucketed(formulation, choice)
    mixed = [plain.choices[n] if n in untouched else each for n, each in enumerate(bucketed.choices)]
    runs = [simulate(formulation.prices, Sharding(plain.config, mixed))]
    if not hasty and mixed != plain.choices:
        runs.append(simulate(formulation.prices, plain))
    return min(runs, key=lambda run: (max(run.charged_bytes, limit), run.step_seconds))


def _bucketed(formulation: Formulation, choice: Sequence[int]) -> Sharding:
    prices, sharding = formulation.prices, formulation.sharding(_plainest(formulation, choice))
    workload, structure = prices.workload, prices.workload.structure
    choices = list(sharding.choices)

    def collectives(index: int) -> set[tuple[int, int, str, tuple[int, ...]]]:
        move = movement(prices, Sharding(prices.config, choices), index)
        paths = move.gather, move.gather * (move.zero == 3), move.each_pass, move.each_pass + move.each_step
        return {
            (phase, number, step.kind, step.axes)
            for phase, path in enumerate(paths)
            for number, step in enumerate(collectives_of(path))
        }

    done: set[int] = set()
    for group in structure.group_parameters:
        fresh = [index for index in group if structure.decision_of[index] not in done]
        done.update(structure.decision_of[index] for index in group)
        small = SMALL_SHARE * sum(map(workload.elements, group))
        large = [index for index in group if workload.elements(index) > small]
        running = set().union(*map(collectives, large)) if fresh else set()
        stages = {sharding.storage(index).zero for index in large}
        for index in fresh:
            decision, ranks = structure.decision_of[index], []
            options = cast(list[Storage], formulation.options[decision])
            if index in large or index in workload.table_nodes or prices.config.recipe is not None:
                continue
            for storage in options:
                choices[decision] = storage
                extra = len(collectives(index) - running)
                ranks.append((extra, storage.zero not in stages, prices.elements(index, storage.layout)))
            choices[decision] = options[ranks.index(min(ranks))]
            running |= collectives(index)
    return Sharding(prices.config, choices)


def _plainest(formulation: Formulation, choice: Sequence[int]) -> list[int]:
    """Many master layouts cost the same. The first of them splits dimension 0, over axes in mesh order."""
    plain, problem = list(choice), formulation.problem
    for edge in problem.edges:
        if isinstance(formulation.options[edge.first][0], Storage):
            amounts = problem.nodes[edge.first] + edge.costs[:, choice[edge.second]]
            no_dearer = (amounts <= amounts[choice[edge.first]] * (1 + 1e-9)).all(axis=1)
            plain[edge.first] = int(no_dearer.argmax())
    return plain
