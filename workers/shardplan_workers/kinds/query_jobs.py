"""Query jobs: questions that are too much work for the API process. Equal ones share a job and its answer."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel

from shardplan.errors import InputError
from shardplan.launchers import exports_of
from shardplan.plans.writing import digest_of
from shardplan.reports.diff import compare
from shardplan.reports.explain import explain
from shardplan.reports.replay import replay
from shardplan.resharding import reshard
from shardplan_workers.store.job_model import NOBODY, QUERY_QUEUE, Job
from shardplan_workers.store.job_store import Store
from shardplan_workers.store.payloads import pack, unpack_plan

Topic = Literal["replay", "explanation", "comparison", "exports", "reshard"]

_ANSWERS: dict[Topic, Callable[..., Any]] = {
    "replay": lambda plan: replay(plan).model_dump(mode="json"),
    "explanation": lambda plan, module: explain(plan, module).to_dict(),
    "comparison": lambda first, second: compare(first, second).to_dict(),
    "exports": exports_of,
    "reshard": lambda **arguments: reshard(**arguments).to_dict(),
}


class QueryRequest(BaseModel):
    topic: Topic
    plan_ids: list[str] = []
    arguments: dict[str, Any] = {}


def query_id(store: Store, query: QueryRequest, version: str) -> str | None:
    """The job's id, or None if a plan is gone. It covers the plans' checksums, since a provisional one can change."""
    plans = [store.plan(plan_id) for plan_id in query.plan_ids]
    checksums = [plan[-8:].hex() for plan in plans if plan]
    return digest_of([query.model_dump(), checksums, version]) if all(plans) else None


def submit_query(store: Store, query: QueryRequest, job_id: str) -> Job:
    """No key owns it, so it is in nobody's list and nobody can cancel it for the others."""
    store.check_capacity(QUERY_QUEUE)
    plan_id = next(iter(query.plan_ids), "")
    job = Job(id=job_id, kind="inquiry", plan_id=plan_id, owner=NOBODY, queue=QUERY_QUEUE)
    return store.submit(job, pack(query.model_dump()))


def answer(store: Store, query: QueryRequest) -> Any:
    plans = []
    for plan_id in query.plan_ids:
        if (packed := store.plan(plan_id)) is None:
            raise InputError("The plan has expired. Send its request again.")
        plans.append(unpack_plan(packed))
    return _ANSWERS[query.topic](*plans, **query.arguments)
