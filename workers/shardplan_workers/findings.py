"""How a worker answers each topic of inquiry."""

from collections.abc import Callable
from typing import Any

from shardplan.errors import InputError
from shardplan.plans.plan import Plan
from shardplan.resharding import reshard
from shardplan_workers.inquiries import Inquiry, Topic
from shardplan_workers.payloads import unpack
from shardplan_workers.store import Store

_ANSWERS: dict[Topic, Callable[..., Any]] = {
    "reshard": lambda **arguments: reshard(**arguments).to_dict(),
}


def answer(store: Store, inquiry: Inquiry) -> Any:
    plans = []
    for plan_id in inquiry.plan_ids:
        if (packed := store.plan(plan_id)) is None:
            raise InputError("The plan has expired. Send its request again.")
        plans.append(Plan.from_dict(unpack(packed)))
    return _ANSWERS[inquiry.topic](*plans, **inquiry.arguments)
