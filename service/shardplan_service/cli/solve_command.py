"""`shardplan solve`: run the planner's solver on a problem in the IOPDDL format."""

import json
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, echo

from shardplan import solver
from shardplan.errors import InputError, NoFitError
from shardplan.inputs.documents import write_text
from shardplan.search.progress import Update
from shardplan.solver.iopddl import Instance, read_instance
from shardplan_service.cli.terminal import INTERRUPTED, check_output, printable, progress, unused_name

MAX_SECONDS = 1e7
RESERVE_SECONDS = 2.0
"""Of the time limit, this much or a fifth is kept for starting and for writing the answer."""


class _OutOfTime(BaseException):
    pass


def solve(
    instance: Annotated[Path, Argument(help="A JSON file in the IOPDDL format, gzipped or not.")],
    time_limit: Annotated[float, Option(help="Seconds in all, reading the file included.")] = 60.0,
    gap: Annotated[float, Option(help="Stop once the cost is within this share of the bound.")] = 0.0,
    output: Annotated[Path | None, Option("--output", "-o", help="Also write the JSON here.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Choose a strategy for each node of an IOPDDL problem. Ctrl-C gives the best so far."""
    if not 0 < time_limit <= MAX_SECONDS:
        raise InputError(
            f"The time limit must be above 0 and at most {MAX_SECONDS:.0f} seconds, not {time_limit:g}."
        )
    if not 0 <= gap < 1:
        raise InputError(f"The gap must be a share from 0 to below 1, such as 0.01, not {gap:g}.")
    check_output(output, str(instance))
    started = time.monotonic()
    read, best, status = _run(instance, time_limit - min(RESERVE_SECONDS, time_limit / 5), gap)
    if read and best.lower_bound == math.inf:
        raise NoFitError(
            f"{read.name} has no solution: every choice breaks the usage limit or has a forbidden cost."
        )
    if read is None or best.choice is None:
        unmet = "a solution was found" if read else "the file was read"
        if status == "interrupted":
            echo(f"Interrupted before {unmet}.", err=True)
            raise Exit(INTERRUPTED)
        raise NoFitError(f"The time limit of {time_limit:g} s ran out before {unmet}. Give it longer.")
    cost = read.cost(best.choice)
    bound = min(read.bound(best), cost)
    answer = {"name": read.name, "cost": cost, "lower_bound": bound, "gap": (cost - bound) / max(cost, 1)}
    answer |= {"status": status, "seconds": round(time.monotonic() - started, 3), "solution": best.choice}
    if output:  # before printing, which a closed pipe may end
        output = unused_name(output) if status == "interrupted" else output
        write_text(output, json.dumps(answer) + "\n")
        echo(f"Saved the solution to {output}", err=True)
    echo(json.dumps(answer) if as_json else _text(answer))
    if status == "interrupted":
        raise Exit(INTERRUPTED)


def _run(path: Path, seconds: float, gap: float) -> tuple[Instance | None, solver.Solution, str]:
    deadline = time.monotonic() + seconds
    read: Instance | None = None
    best = solver.Solution(None, math.inf, 0.0)
    with progress(f"Reading {path}") as show:

        def hear(solution: solver.Solution) -> None:
            nonlocal best
            best = solution
            if read and best.lower_bound < math.inf:
                found = f"{read.offset + round(best.cost):,}" if best.choice else "none yet"
                show(Update(f"Solving {read.name}. Best so far: {found} (bound {read.bound(best):,})"))

        try:
            with _alarm(seconds):
                read = read_instance(path)
                hear(best)
                left = deadline - time.monotonic()
                best = solver.solve(read.problem, time_limit=left, gap=gap, progress=hear)
        except (KeyboardInterrupt, _OutOfTime) as stop:
            return read, best, "interrupted" if isinstance(stop, KeyboardInterrupt) else "time limit"
    return read, best, "time limit" if best.timed_out else "solved"


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    """The solver looks at the clock between steps, but on a huge problem one step takes seconds."""
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def ring(*_: object) -> None:
        raise _OutOfTime

    before = signal.signal(signal.SIGALRM, ring)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def _text(answer: dict[str, Any]) -> str:
    endings = {"solved": "solved in", "time limit": "stopped by the time limit after"}
    ending = endings.get(answer["status"], "interrupted after")
    return (
        f"{printable(answer['name'])}: {len(answer['solution']):,} nodes, {ending} {answer['seconds']:.1f} s\n"
        f"Cost         {answer['cost']:,}\n"
        f"Lower bound  {answer['lower_bound']:,} (gap {answer['gap']:.3%})\n"
        f"{list(answer['solution'])}"
    )
