"""Plans with arbitrary choices of saved tensors: what the search may pick, however rarely."""

import random
from dataclasses import replace

from shardplan.plans.reading import Reading
from shardplan.plans.writing import write_plan
from shardplan.pricing.prices import Prices
from shardplan.sharding.saved_tensors import SavedTensors, possible_fates
from shardplan.simulator.simulation import simulate


def with_saved(routes, saved, config=None):
    config = replace(config or routes.config, saved=saved)
    return simulate(Prices(config, routes.prices.tables), replace(routes.sharding, config=config))


def random_fates(workload, seed, remade=0.5, offloaded=0.5):
    """Like nodes get the same fate."""
    rng, may, structure = random.Random(seed), possible_fates(workload), workload.structure
    draws = [(rng.random() < remade, rng.random() < offloaded) for _ in structure.decisions]
    return SavedTensors(
        *(
            frozenset(
                workload.analysis.nodes[i].name for i in nodes if draws[structure.decision_of[i]][place]
            )
            for place, nodes in enumerate((may.remade, may.offloaded))
        )
    )


def with_random_fates(plan, seed, **shares):
    routes = Reading(plan).routes()
    run = with_saved(routes, random_fates(routes.config.workload, seed, **shares))
    return write_plan(run, f"{plan.id} with fates {seed}", [], plan.solver)
