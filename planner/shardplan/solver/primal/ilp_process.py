"""Solves one integer program through PuLP and HiGHS. Run as a script, so it starts without loading the planner."""

import math
import os
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import highspy
import numpy as np
import pulp


def _model(program: dict[str, Any]) -> Any:
    model = pulp.LpProblem("strategies", pulp.LpMinimize)
    # PuLP orders columns by name, capitals before its own dummy. Pairs are whole numbers once the options are.
    variables = [
        model.add_variable(f"A{number:09}", 0, 1, "Integer" if number < program["integers"] else "Continuous")
        for number in range(program["variables"])
    ]
    times = [model.add_variable(f"t{number}") for number in range(len(program["clocks"]))]

    def require(terms: list[tuple[Any, float]], sense: int, value: float) -> None:
        model.addConstraint(pulp.LpConstraint(pulp.LpAffineExpression(terms), sense, rhs=value))

    def total(amounts: Any) -> list[tuple[Any, float]]:
        return [(variables[number], float(amounts[number])) for number in np.flatnonzero(amounts)]

    for parts, whole in program["equations"]:  # a whole of -1 is an option that is gone
        terms = [(variables[part], 1.0) for part in parts]
        terms += [(variables[whole], -1.0)] if whole is not None and whole >= 0 else []
        require(terms, pulp.LpConstraintEQ, whole is None)
    objective = pulp.LpAffineExpression()
    for time, clock in zip(times, program["clocks"], strict=True):
        objective += pulp.LpAffineExpression(total(clock[0])) if len(clock) == 1 else time
        for amounts in clock if len(clock) > 1 else ():
            require([*total(amounts), (time, -1.0)], pulp.LpConstraintLE, 0)
    for amounts, limit in program["limits"]:
        require(total(amounts), pulp.LpConstraintLE, limit)
    model.setObjective(objective)
    return model


def _serve(connection: Connection) -> None:
    program = connection.recv()
    cutoff, kinds = program["cutoff"], highspy.cb.HighsCallbackType
    model, said = _model(program), -math.inf

    def leave_with_parent() -> None:
        connection.poll(None)  # the parent sends nothing more, so this returns when the channel closes
        os._exit(0)

    def report(kind: Any, _text: Any, news: Any, *_: Any) -> None:
        nonlocal said
        is_solution = kind == kinds.kCallbackMipImprovingSolution
        found = np.array(news.mip_solution[: program["integers"]]) if is_solution else None
        if is_solution or news.mip_dual_bound > said:
            said = news.mip_dual_bound
            connection.send((found, min(said, cutoff)))

    threading.Thread(target=leave_with_parent, daemon=True).start()
    solver = pulp.HiGHS(
        msg=False,
        threads=1,
        gapRel=program["gap"],
        gapAbs=0,
        callbackTuple=(report, None),
        callbacksToActivate=[kinds.kCallbackMipImprovingSolution, kinds.kCallbackMipInterrupt],
        objective_bound=cutoff,
        mip_feasibility_tolerance=1e-7,
    )
    model.solve(solver)
    highs = model.solverModel  # PuLP calls a run that stopped early "Optimal", so ask HiGHS itself
    status = highs.getModelStatus()
    if status == highspy.HighsModelStatus.kOptimal:
        found = np.array(highs.getSolution().col_value[: program["integers"]])
        connection.send((found, min(highs.getInfo().mip_dual_bound, cutoff)))
    elif status == highspy.HighsModelStatus.kInfeasible:
        connection.send((None, cutoff))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _serve(Connection(0))
