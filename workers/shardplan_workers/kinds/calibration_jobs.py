"""A request for a calibration, and which workers take it. Logs come as text; nothing in it names a path."""

from typing import Annotated, Any

from pydantic import BaseModel, Field

from shardplan.calibration import MAX_LOG_BYTES, Evidence, Log
from shardplan.cluster import MAX_DEVICES, load_cluster
from shardplan.errors import InputError
from shardplan.plans.plan import Plan
from shardplan_workers.kinds.validation_jobs import MOST_RANKS, Devices, Order, ValidationRequest, place
from shardplan_workers.store.job_model import QUERY_QUEUE, Job
from shardplan_workers.store.job_store import Store
from shardplan_workers.store.payloads import pack, unpack

_CPU_RANKS = 2


class Measuring(BaseModel, extra="forbid", strict=True):
    devices: Devices = "auto"
    hosts: int = Field(default=1, ge=1, le=64, description="How many workers join it")
    ranks: int | None = Field(default=None, ge=1, le=MOST_RANKS, description="The most ranks on each host")
    quick: bool = False


class CalibrationRequest(BaseModel, extra="forbid", strict=True):
    logs: list[Annotated[str, Field(max_length=MAX_LOG_BYTES)]] = Field(
        default=[], max_length=16, description="The text that nccl-tests or `nvidia-smi topo -m` printed"
    )
    cluster: Annotated[str, Field(max_length=200)] | dict[str, Any] | None = Field(
        default=None, description="To start from: a name, saved:NAME, or a cluster file's content"
    )
    device: str | None = Field(
        default=None, max_length=200, description="The preset, where no log names the GPU"
    )
    nodes: int | None = Field(default=None, ge=1, le=MAX_DEVICES)
    plan_id: str | None = Field(
        default=None, pattern=r"^[\w-]{1,200}$", description="Whose step was observed"
    )
    step_seconds: float | None = Field(default=None, gt=0, le=1e7)
    measure: Measuring | None = Field(default=None, description="Time kernels and collectives on workers")

    def evidence(self, plan: Plan | None) -> Evidence:
        return Evidence(
            [Log(f"logs[{number}]", text) for number, text in enumerate(self.logs)],
            cluster=None if self.cluster is None else load_cluster(self.cluster, allow_files=False),
            device=self.device,
            nodes=self.nodes,
            plan=plan,
            step_seconds=self.step_seconds,
        )


def submit_calibration(store: Store, asked: CalibrationRequest, owner: str, job_id: str) -> Job | None:
    """Queues the job, or returns None if its plan is gone. A log that cannot be read is refused at once."""
    if not (asked.logs or asked.plan_id or asked.measure):
        raise InputError('Give logs, a plan_id with step_seconds, or "measure": {}.')
    packed = store.plan(asked.plan_id) if asked.plan_id else None
    if asked.plan_id and packed is None:
        return None
    plan = unpack(packed) if packed else {}
    evidence = asked.evidence(Plan.from_dict(plan) if plan else None)
    order, queue = Order(plan=plan, calibration=asked.model_dump()), QUERY_QUEUE
    if asked.measure:
        order = order.model_copy(update=dict(_placed(store, asked.measure)))
        queue = f"validate-{order.queue}"  # one at a time on a worker, since it takes all the GPUs
    else:
        evidence.timings(evidence.start(None, []), [])
    store.check_capacity(queue)
    job = Job(id=job_id, kind="calibration", plan_id=asked.plan_id or "", owner=owner, queue=queue)
    return store.submit(job, pack(order.model_dump()), hosts=order.hosts)


def _placed(store: Store, asked: Measuring) -> ValidationRequest:
    """Chooses the devices and ranks to measure on. Even one GPU is worth measuring, for its kernels."""
    workers = store.workers()
    have_gpus = sum(bool(card.gpus) for card in workers if card.validates) >= asked.hosts
    on_gpus = asked.devices == "gpu" or (asked.devices == "auto" and have_gpus)
    ranks = asked.ranks or (MOST_RANKS if on_gpus else _CPU_RANKS)
    wanted = ValidationRequest(devices="gpu" if on_gpus else "cpu", hosts=asked.hosts, ranks=ranks)
    return place(wanted, asked.hosts * ranks, workers)
