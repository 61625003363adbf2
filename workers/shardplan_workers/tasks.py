"""What a job's own process does. It sends Updates, and then one JobResult."""

import contextlib
import os
import tempfile
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from shardplan.calibration import calibrate
from shardplan.errors import InputError, NoFitError, ShardplanError
from shardplan.frontend.cache import graphs_kept_in
from shardplan.graph.graph import Graph
from shardplan.plans.plan import Plan
from shardplan.processes import Child, Supervisor
from shardplan.request import planner_fingerprint
from shardplan_workers.kinds.allowed import checked_graph
from shardplan_workers.kinds.calibration_jobs import CalibrationRequest
from shardplan_workers.kinds.query_jobs import QueryRequest, answer
from shardplan_workers.kinds.validation_jobs import Order
from shardplan_workers.settings import Settings
from shardplan_workers.store.job_model import BATCH_QUEUE, Failure, Figures, JobResult, WorkItem
from shardplan_workers.store.job_store import Store
from shardplan_workers.store.payloads import pack, unpack, unpack_request
from shardplan_workers.store.records import StoreUnavailableError

PLANNER = planner_fingerprint()
"""The planner's fingerprint, taken in the process that jobs are forked from."""
_BATCH_NICENESS = 10

Send = Callable[[Any], None]


@contextlib.contextmanager
def started(task: Callable[..., None], *arguments: Any) -> Iterator[Child]:
    """Runs `task(send, *arguments)` in a process of its own. Leaving kills it, with all that it started."""
    with (
        tempfile.TemporaryDirectory(prefix="shardplan-", ignore_cleanup_errors=True) as scratch,
        Supervisor() as supervisor,
    ):
        yield supervisor.from_fork_server(_run, scratch, task, arguments)


def _run(channel: Connection, scratch: str, task: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    os.setsid()  # as a group's leader, it is killed together with its descendants
    with contextlib.suppress(OSError):  # short of memory, Linux then kills the job and not the worker
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.environ["TMPDIR"] = tempfile.tempdir = scratch  # a killed job cannot remove its own files
    task(channel.send, *arguments)


@dataclass(frozen=True)
class StoredGraphs:
    """A cache of captured graphs that all workers share. While the store is unavailable it only misses."""

    store: Store

    def load(self, key: str) -> Graph | None:
        with contextlib.suppress(StoreUnavailableError, InputError):
            if found := self.store.records.get([f"graph:{key}"])[0]:
                return Graph.from_dict(unpack(found))
        return None

    def save(self, key: str, graph: Graph) -> None:
        packed, seconds = pack(graph.to_dict()), self.store.settings.plan_ttl_seconds
        with contextlib.suppress(StoreUnavailableError):
            self.store.records.change(lambda change: change.put(f"graph:{key}", packed, seconds))


def run_job(send: Send, settings: Settings, work: WorkItem, payload: bytes | Order) -> None:
    """Does the work, and turns whatever it raises into the result's failure."""
    outcome = JobResult()
    try:
        if isinstance(payload, Order):
            if payload.devices == "cpu":
                os.environ["CUDA_VISIBLE_DEVICES"] = ""
            outcome.report = (_calibrate if payload.calibration else _validate)(settings, payload)
        elif work.kind == "inquiry":
            outcome.finding = pack(answer(Store.open(settings), QueryRequest.model_validate(unpack(payload))))
        else:
            if work.queue == BATCH_QUEUE:
                os.nice(_BATCH_NICENESS)
            with graphs_kept_in(StoredGraphs(Store.open(settings))):
                request = unpack_request(payload)
                outcome.plan_id = request.id
                plan = request.run(send)
                outcome.plan, outcome.figures = pack(plan.to_dict()), Figures.of(plan)
    except NoFitError as error:
        outcome.error = Failure(cause="no_fit", detail=str(error))
    except InputError as error:
        outcome.error = Failure(cause="bad_input", detail=str(error))
    except ShardplanError as error:
        outcome.error = Failure(cause="fault", detail=str(error))
    except MemoryError:
        outcome.error = Failure(cause="over_limit", detail="The job ran out of memory. Ask for less.")
    except Exception as error:
        send(traceback.format_exc())
        detail = f"shardplan met a fault of its own ({type(error).__name__}). The worker's log has the trace."
        outcome.error = Failure(cause="fault", detail=detail)
    send(outcome)


def _validate(settings: Settings, order: Order) -> dict[str, Any]:
    plan = Plan.from_dict(order.plan)
    checked_graph(plan.graph, settings)
    from shardplan.validation import validate  # loads torch

    report = validate(plan, dry_run=order.dry_run, steps=order.steps, **_rank_options(settings, order))
    return report | {"digest": plan.digest}


def _calibrate(settings: Settings, order: Order) -> dict[str, Any] | None:
    asked = CalibrationRequest.model_validate(order.calibration)
    evidence = asked.evidence(Plan.from_dict(order.plan) if order.plan else None)
    if not asked.measure:
        return calibrate(evidence).to_dict()
    from shardplan.runtime.measuring import calibrate_on_ranks  # loads torch

    found = calibrate_on_ranks(evidence, quick=asked.measure.quick, **_rank_options(settings, order))
    return found.to_dict() if found else None


def _rank_options(settings: Settings, order: Order) -> dict[str, Any]:
    from shardplan.runtime.local_ranks import Rendezvous  # loads torch

    rendezvous = Rendezvous(order.address, order.port, order.hosts, order.index) if order.hosts > 1 else None
    return {"ranks": order.ranks, "timeout": settings.max_job_seconds, "rendezvous": rendezvous}


def name_gpus(send: Send, look: bool) -> None:
    """Sends the GPUs' names, or why they cannot be used. A task, since a process that used CUDA cannot fork."""
    if not look:
        send([])
        return
    import torch

    try:
        send([torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())])
    except RuntimeError as error:
        # NVML counted them, but CUDA cannot start, as under a driver that is too old.
        send(str(error))
