"""Which workers run a validation, and how one of them brings in the other hosts."""

import math
import socket
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from shardplan.errors import InputError
from shardplan.processes import CrashError
from shardplan_workers.kinds.allowed import checked_graph
from shardplan_workers.store.job_model import NOBODY, Failure, Job, WorkerCard
from shardplan_workers.store.job_store import ConflictError, Store, new_id
from shardplan_workers.store.leases import Lease
from shardplan_workers.store.payloads import pack, unpack

USUAL_CPU_RANKS, MOST_RANKS = 8, 16

Devices = Annotated[Literal["auto", "gpu", "cpu"], Field(description="auto: GPUs if workers have them")]


class HostError(Exception):
    """Another host of the validation failed, so ours would wait for it in vain."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class ValidationRequest(BaseModel, extra="forbid", strict=True):
    dry_run: bool = Field(default=False, description="The full-size step on fake tensors, for its memory")
    steps: int = Field(default=2, ge=1, le=1000)
    devices: Devices = "auto"
    hosts: int = Field(default=1, ge=1, le=64, description="How many workers join it")
    ranks: int | None = Field(default=None, ge=1, le=MOST_RANKS, description="The most ranks on each host")


class Order(ValidationRequest):
    """A request with its choices made, as one host gets it."""

    plan: dict[str, Any] = {}
    calibration: dict[str, Any] | None = None
    """A calibration gathers its hosts as a validation does."""
    index: int = 0
    address: str = ""
    port: int = 0

    @property
    def queue(self) -> str:
        return f"gpu{self.ranks}" if self.devices == "gpu" else "cpu"


def queues_for(card: WorkerCard) -> list[str]:
    """A validation that waits for hosts comes first; then those that few other workers could take."""
    needs = [*(f"gpu{count}" for count in range(len(card.gpus), 0, -1)), "cpu"]
    return [f"{role}-{need}" for role in ("join", "validate") for need in needs]


def submit_validation(
    store: Store, plan_id: str, asked: ValidationRequest, owner: str, job_id: str
) -> Job | None:
    if (packed := store.plan(plan_id)) is None:
        return None
    plan = unpack(packed)
    checked_graph(plan["graph"], store.settings)
    order = Order(**dict(place(asked, math.prod(plan["mesh"]["shape"]), store.workers())), plan=plan)
    job = Job(id=job_id, kind="validation", plan_id=plan_id, owner=owner, queue=f"validate-{order.queue}")
    store.check_capacity(job.queue)
    return store.submit(job, pack(order.model_dump()), hosts=order.hosts)


def place(asked: ValidationRequest, devices: int, workers: list[WorkerCard]) -> ValidationRequest:
    """Settles `devices` and `ranks` for a plan of this many devices."""
    if asked.dry_run:
        if asked.hosts > 1 or asked.ranks or asked.devices == "gpu":
            raise InputError("dry_run: a dry run starts no ranks, so it takes no hosts, ranks or GPUs.")
        return asked.model_copy(update={"devices": "cpu"})
    if devices % asked.hosts:
        raise InputError(f"hosts: the plan's {devices} devices cannot be split over {asked.hosts} hosts.")
    share = devices // asked.hosts
    gpus = sorted((len(card.gpus) for card in workers if card.validates), reverse=True)
    most = gpus[asked.hosts - 1] if len(gpus) >= asked.hosts else 0  # what each of the best hosts has
    ranks = min(asked.ranks or most, most, share, MOST_RANKS)
    # One GPU alone would run no collective, and so prove less than CPU ranks do.
    prefers_gpus = asked.devices == "auto" and ranks * asked.hosts >= min(devices, 2)
    if ranks and (asked.devices == "gpu" or prefers_gpus):
        return asked.model_copy(update={"devices": "gpu", "ranks": ranks})
    if asked.devices == "gpu" or 1 < asked.hosts > len(gpus):
        kind = " with GPUs" if asked.devices == "gpu" else ""
        count = sum(count > 0 for count in gpus) if kind else len(gpus)
        raise ConflictError(
            f"This job needs {asked.hosts} worker(s){kind}, and {count} are running. "
            "Start more, or ask for fewer hosts or for CPUs."
        )
    ranks = min(asked.ranks or max(USUAL_CPU_RANKS // asked.hosts, 1), share)
    return asked.model_copy(update={"devices": "cpu", "ranks": ranks})


class HostGroup:
    """The jobs by which the worker that took a validation asks others for their ranks. Making it submits them."""

    def __init__(self, lease: Lease, order: Order, address: str) -> None:
        with socket.create_server(("", 0)) as probe:
            self.order = order.model_copy(update={"address": address, "port": probe.getsockname()[1]})
        self.store, self.job_ids = lease.store, [new_id() for _ in range(1, order.hosts)]
        plan_id, queue = order.plan.get("id", ""), f"join-{order.queue}"
        for index, job_id in enumerate(self.job_ids, 1):
            job = Job(id=job_id, kind="ranks", plan_id=plan_id, owner=NOBODY, queue=queue)
            payload = pack(self.order.model_dump() | {"index": index})
            self.store.submit(job, payload, leader=(lease.work.id, lease.work.token or ""))

    def others(self) -> list[Job]:
        """The other hosts' jobs. Raises if one failed, since the report would then say nothing about the plan."""
        jobs = [job for job in self.store.jobs(self.job_ids) if job]
        for job in jobs:
            if job.error and job.error.cause == "crashed":
                raise CrashError(f"another host was lost: {job.error.detail}")
            if job.error:
                raise HostError(job.error)
        return jobs
