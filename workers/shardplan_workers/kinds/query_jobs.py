"""Questions that are too much work for the API process. Equal ones share a job, whose finding is cached."""

from typing import Any, Literal

from pydantic import BaseModel

from shardplan.plans.writing import digest_of
from shardplan_workers.store.job_model import INQUIRY_QUEUE, NOBODY, Job
from shardplan_workers.store.job_store import Store
from shardplan_workers.store.payloads import pack

Topic = Literal["replay", "explanation", "comparison", "exports", "reshard"]


class Inquiry(BaseModel):
    topic: Topic
    plan_ids: list[str] = []
    arguments: dict[str, Any] = {}


def inquiry_id(store: Store, inquiry: Inquiry, version: str) -> str | None:
    """None if one of its plans is gone. A plan's checksum counts, since a provisional plan can be replaced."""
    plans = [store.plan(plan_id) for plan_id in inquiry.plan_ids]
    checksums = [plan[-8:].hex() for plan in plans if plan]
    return digest_of([inquiry.model_dump(), checksums, version]) if all(plans) else None


def submit_inquiry(store: Store, inquiry: Inquiry, job_id: str) -> Job:
    """No key owns it, so it is in nobody's list and nobody can cancel it for the others."""
    store.check_room(INQUIRY_QUEUE)
    plan_id = next(iter(inquiry.plan_ids), "")
    job = Job(id=job_id, kind="inquiry", plan_id=plan_id, owner=NOBODY, queue=INQUIRY_QUEUE)
    return store.submit(job, pack(inquiry.model_dump()))
