"""The records that go with a cached plan: its request, and its place in the list of each key that asked for it.

They have no expiry of their own, since Redis would evict them first: they are read less often than the plan.
`drop_orphans` deletes them once the plan has gone.
"""

import json
from collections import defaultdict
from functools import partial

from shardplan_workers.store import listings
from shardplan_workers.store.job_model import ANONYMOUS
from shardplan_workers.store.records import Change, Records, drop_stale_members

_PLANS = "cached-plans"
_SHARED_LIST = "plans|"
"""Earlier releases list every key's plans here."""


def keep_request(change: Change, plan_id: str, payload: bytes) -> None:
    change.put(f"request:{plan_id}", payload)
    change.members[_PLANS, plan_id] = True


def list_plan(change: Change, plan_id: str, owner: str, order: str) -> None:
    """Adds it to this key's list, and again to those that dropped it while its figures were gone."""
    askers = {owner: order} | json.loads(change.get(f"askers:{plan_id}") or "{}")
    change.put(f"askers:{plan_id}", json.dumps(askers).encode())
    change.members[_PLANS, plan_id] = True
    for asker, place in askers.items():
        listings.enlist(change, f"plans:{asker}", place, f"figures:{plan_id}")


def report_keys(change: Change, plan_id: str) -> list[str]:
    return (change.get(f"reports:{plan_id}") or b"").decode().split()


def drop_orphans(records: Records, after: str) -> str:
    """Drops the records of some plans that have gone, as `drop_stale_members` does."""
    return drop_stale_members(records, _PLANS, after, "plan:{}".format, ("request", "askers", "figures"))


def split_shared_list(records: Records) -> None:
    """Gives each plan that an earlier release listed to the keys whose jobs or names lead to it.

    One that nothing leads to any more is listed only on a server without keys.
    """

    def move(order: str, plan_id: str, change: Change) -> None:
        listings.enlist(change, "plans", order, f"figures:{plan_id}", listed=False)
        if request := change.get(f"request:{plan_id}"):
            keep_request(change, plan_id, request)
        for owner in owners.get(plan_id, [ANONYMOUS]):
            list_plan(change, plan_id, owner, order)

    if not (listed := listings.entries(records, _SHARED_LIST)):
        return
    owners: dict[str, set[str]] = defaultdict(set)
    for prefix in ("jobs:", "names:plans|"):
        for value in filter(None, records.get([key for _, key in listings.entries(records, prefix)])):
            if (record := json.loads(value)).get("kind", "plan") == "plan":
                owners[record["plan_id"]].add(record["owner"])
    for order, key in listed:
        records.change(partial(move, order, key.removeprefix("figures:")))
