"""Runs one request in a process of its own, which can be killed."""

import multiprocessing
from multiprocessing.connection import Connection

from shardplan.errors import ShardplanError
from shardplan.plans.plan import Plan
from shardplan.request import Request

GRACE_SECONDS = 600
"""Time for capture and baselines, on top of the request's own time limit."""


class WorkerError(ShardplanError):
    """The process died, ran out of time, or met a fault of ours."""


def plan_in_process(request: Request) -> Plan:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(request, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        if not ours.poll(seconds := request.options.time_limit + GRACE_SECONDS):
            raise WorkerError(f"Planning did not end within {seconds:.0f} s.")
        outcome: Plan | ShardplanError = ours.recv()
    except EOFError:
        process.join()
        raise WorkerError(f"The planning process ended with status {process.exitcode}.") from None
    finally:
        process.kill()
        process.join()
        ours.close()
    if isinstance(outcome, ShardplanError):
        raise outcome
    return outcome


def _work(request: Request, connection: Connection) -> None:
    try:
        connection.send(request.run())
    except ShardplanError as error:
        connection.send(error)
