"""The integer program over the entries that are still worth trying.

HiGHS can run far past its time limit, so it runs in a process of its own, which reports each find as it goes.
"""

import math
import sys
import time
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from shardplan.processes import CrashError, Supervisor, TimeLimitError
from shardplan.solver.network import Network
from shardplan.solver.problem import Floats, Ints, Mask
from shardplan.solver.ragged import owners, ranges, starts_of
from shardplan.solver.standing import Standing

SCALE = 1e4
"""A typical cost, or a limit, in the program's units, so that small terms stay clear of HiGHS's tolerances."""
TOLERANCE = 3e-10
"""The share of HiGHS's bound that is not trusted."""


def solve_ilp(standing: Standing, network: Network, kept: Mask, moments: Sequence[int]) -> None:
    """`kept` marks all the entries that matter. Of the timeline it starts with these moments, and adds others
    as its answers overfill them."""
    moments, entries = list(moments), np.flatnonzero(kept)
    options = entries[entries < network.options]
    if not np.logical_or.reduceat(kept, network.starts[:-1]).all():
        standing.prove(math.inf)
        return
    best = standing.best
    unit = (best.cost if best.choice else best.lower_bound) / SCALE or 1.0
    amounts = network.amounts[entries]
    program: dict[str, Any] = {
        "variables": len(entries),
        "integers": len(options),
        "equations": _equations(network, entries),
        "gap": standing.gap / 2,
        "cutoff": standing.wanted / unit * (1 + 2 * TOLERANCE),
        "clocks": [[amounts[:, row] / unit for row in clock] for clock in network.problem.clocks],
    }
    while not standing.over:
        limits = [(amounts[:, row], limit) for row, limit in network.problem.limits.items()]
        limits += [(network.usages_at(moment)[options], network.limits[-1]) for moment in moments]
        program["limits"] = [_scaled(*each) for each in limits]
        known = len(moments)
        with closing(_reports(program, standing.deadline)) as reports:
            for values, bound in reports:
                if values is not None:
                    choice = options[values > 0.5] - network.option_starts[:-1]
                    standing.offer(network, choice, totals := network.totals(choice))
                    excess = (totals - network.limits)[network.rows :]
                    if excess.max(initial=0) > 0 and excess.argmax() not in moments:
                        moments.append(int(excess.argmax()))
                standing.prove(bound * unit * (1 - TOLERANCE))
                if standing.settled:
                    return
        if len(moments) == known:
            return


def _scaled(amounts: Floats, limit: float) -> tuple[Floats, float]:
    unit = (limit or np.abs(amounts).max() or 1.0) / SCALE
    return amounts / unit, limit / unit


def _equations(network: Network, entries: Ints) -> list[tuple[list[int], int | None]]:
    """Lists of variables that sum to another variable, or to 1: an option's pairs on an edge, a node's options."""
    count, nodes = int((entries < network.options).sum()), network.pairs.ravel()
    variables: list[int | None] = [-1] * network.options
    for variable, option in enumerate(entries[:count].tolist()):
        variables[option] = variable
    edge = network.edge_starts.searchsorted(entries[count:], side="right") - 1
    widths = network.sizes[network.pairs[edge, 1]]
    down, across = np.divmod(entries[count:] - network.edge_starts[edge], widths)
    slots = starts_of(network.sizes[nodes]) + len(network.sizes)
    equations: list[tuple[list[int], int | None]] = [([], None) for _ in network.sizes]
    equations += [([], variables[option]) for option in ranges(network.starts[nodes], network.sizes[nodes])]
    places = [owners(network.sizes)[entries[:count]], slots[2 * edge] + down, slots[2 * edge + 1] + across]
    for first, these in zip((0, count, count), places, strict=True):
        for variable, place in enumerate(these.tolist(), first):
            equations[place][0].append(variable)
    return [equation for equation in equations if equation != ([], -1)]


def _reports(program: dict[str, Any], deadline: float) -> Generator[tuple[Floats | None, float], None, None]:
    """Yields the options' variables, if there is a new solution, and the bound, until the process ends."""
    with Supervisor() as supervisor:
        child = supervisor.run([sys.executable, "-P", str(Path(__file__).with_name("ilp_process.py"))])
        child.send(program)
        with suppress(CrashError, TimeLimitError):
            yield from filter(None, child.messages(deadline - time.monotonic()))
