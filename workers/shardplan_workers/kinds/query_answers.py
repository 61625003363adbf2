"""How a worker answers each topic of a query job."""

from collections.abc import Callable
from typing import Any

from shardplan.errors import InputError
from shardplan.launchers import LAUNCHERS, export, plannable
from shardplan.plans.plan import Plan
from shardplan.reports.diff import compare
from shardplan.reports.explain import explain
from shardplan.reports.replay import replay
from shardplan.resharding import reshard
from shardplan_workers.kinds.query_jobs import QueryRequest, Topic
from shardplan_workers.store.job_store import Store
from shardplan_workers.store.payloads import unpack


def replay_of(plan: Plan) -> dict[str, Any]:
    return replay(plan).model_dump(mode="json")


def exports_of(plan: Plan) -> list[dict[str, Any]]:
    found = []
    for launcher in LAUNCHERS:
        try:
            found.append(export(plan, launcher).model_dump(mode="json"))
        except InputError as error:
            found.append({"launcher": launcher, "refusal": str(error)})
    able = plannable(plan)
    return [each | {"plannable": each["launcher"] in able} for each in found]


_ANSWERS: dict[Topic, Callable[..., Any]] = {
    "replay": replay_of,
    "explanation": lambda plan, module: explain(plan, module).model_dump(mode="json"),
    "comparison": lambda first, second: compare(first, second).model_dump(mode="json"),
    "exports": exports_of,
    "reshard": lambda **arguments: reshard(**arguments).to_dict(),
}


def answer(store: Store, query: QueryRequest) -> Any:
    plans = []
    for plan_id in query.plan_ids:
        if (packed := store.plan(plan_id)) is None:
            raise InputError("The plan has expired. Send its request again.")
        plans.append(Plan.from_dict(unpack(packed)))
    return _ANSWERS[query.topic](*plans, **query.arguments)
