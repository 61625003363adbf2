"""Lets small parameters travel with the large ones.

The solver charges a parameter only its share of a bucket's latency, so to it every way to hold a norm's
weight is almost free. The simulator charges each extra collective in full. This picks the way with fewest.
"""

from collections.abc import Sequence
from typing import cast

from shardplan.plans.setting import Assignment
from shardplan.plans.simulator import Simulation, simulate
from shardplan.plans.timeline import buckets
from shardplan.plans.weights import movement
from shardplan.search.formulation import Formulation
from shardplan.strategies.storage import Storage

SMALL_SHARE = 0.01


def simulated(
    formulation: Formulation,
    choice: Sequence[int],
    limit: float,
    untouched: Sequence[int] = (),
    *,
    hasty: bool = False,
) -> Simulation:
    """The solver's choice or its tidied form: the faster of those within `limit`, or else the leaner.

    If `hasty`, the tidied form alone.
    """
    plain, tidy = formulation.assignment(choice), _tidied(formulation, choice)
    mixed = [plain.choices[site] if site in untouched else each for site, each in enumerate(tidy.choices)]
    forms = [Assignment(plain.setting, mixed), plain]
    runs = [
        simulate(formulation.prices, form)
        for form in forms[: 1 + (not hasty and forms[0].choices != forms[1].choices)]
    ]
    return min(runs, key=lambda run: (max(run.peak.nbytes, limit), run.step_seconds))


def _tidied(formulation: Formulation, choice: Sequence[int]) -> Assignment:
    prices, assignment = formulation.prices, formulation.assignment(_plainest(formulation, choice))
    workload, structure = prices.workload, prices.workload.structure
    choices = list(assignment.choices)

    def collectives(index: int) -> set[tuple[int, int, str, tuple[int, ...]]]:
        move = movement(prices, Assignment(prices.setting, choices), index)
        paths = move.gather, move.gather * (move.zero == 3), move.each_pass, move.each_pass + move.each_step
        return {(phase, *key) for phase, path in enumerate(paths) for key in buckets([path])}

    done: set[int] = set()
    for unit in structure.unit_parameters:
        fresh = [index for index in unit if structure.site_of[index] not in done]
        done.update(structure.site_of[index] for index in unit)
        small = SMALL_SHARE * sum(map(workload.elements, unit))
        large = [index for index in unit if workload.elements(index) > small]
        running = set().union(*map(collectives, large)) if fresh else set()
        stages = {assignment.storage(index).zero for index in large}
        for index in fresh:
            site, ranks = structure.site_of[index], []
            options = cast(list[Storage], formulation.options[site])
            if index in large or prices.setting.recipe is not None:
                continue
            for storage in options:
                choices[site] = storage
                ranks.append(
                    (
                        len(collectives(index) - running),
                        storage.zero not in stages,
                        prices.elements(index, storage.layout),
                    )
                )
            choices[site] = options[ranks.index(min(ranks))]
            running |= collectives(index)
    return Assignment(prices.setting, choices)


def _plainest(formulation: Formulation, choice: Sequence[int]) -> list[int]:
    """Many master layouts cost the same. The first of them splits dimension 0, over axes in mesh order."""
    plain, problem = list(choice), formulation.problem
    for edge in problem.edges:
        if isinstance(formulation.options[edge.first][0], Storage):
            amounts = problem.nodes[edge.first] + edge.costs[:, choice[edge.second]]
            plain[edge.first] = int(
                (amounts <= amounts[choice[edge.first]] * (1 + 1e-9)).all(axis=1).argmax()
            )
    return plain
