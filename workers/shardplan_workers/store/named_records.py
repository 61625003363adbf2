"""Plans and clusters saved under a name. They never expire, and no upgrade changes them."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from shardplan_workers.store import listings, plan_records
from shardplan_workers.store.job_store import ConflictError, NotYoursError, Store, retime, transaction
from shardplan_workers.store.records import Change

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,127}$"
SAVED = "saved:"
"""A request says `saved:NAME` for a saved cluster."""

Shelf = Literal["plans", "clusters"]


class Named(BaseModel):
    name: str
    owner: str = Field(description="The name of the key that saved it")
    plan_id: str | None = None
    cluster: dict[str, Any] | None = None


def find(store: Store, shelf: Shelf, name: str) -> Named | None:
    return store.read(f"name:{shelf}:{name}", Named)


@transaction
def save(store: Store, change: Change, shelf: Shelf, named: Named, *, replace: bool) -> Named | None:
    """Saves the name. Returns None if its plan is not in the store."""
    if named.plan_id and change.get(f"plan:{named.plan_id}") is None:
        return None
    if old := change.read(key := f"name:{shelf}:{named.name}", Named):
        if (old.plan_id, old.cluster) == (named.plan_id, named.cluster):
            return old
        if not replace:
            raise ConflictError(f"The name '{named.name}' is taken. Choose another, or add ?replace=true.")
        _release(store, change, old, named.owner)
    _count_names(store, change, named.plan_id, +1)
    change.put(key, named)
    listings.enlist(change, f"names:{shelf}", named.name + " ", key)  # the space sorts 'a' before 'a1'
    return named


@transaction
def remove(store: Store, change: Change, shelf: Shelf, name: str, owner: str) -> Named | None:
    if old := change.read(key := f"name:{shelf}:{name}", Named):
        _release(store, change, old, owner)
        change.delete(key)
        listings.enlist(change, f"names:{shelf}", name + " ", key, listed=False)
    return old


def _release(store: Store, change: Change, old: Named, owner: str) -> None:
    if old.owner != owner:
        raise NotYoursError(f"The name '{old.name}' belongs to the key '{old.owner}'. Choose another name.")
    _count_names(store, change, old.plan_id, -1)


def _count_names(store: Store, change: Change, plan_id: str | None, step: int) -> None:
    """A plan and its reports expire only while it has no name."""
    if plan_id is None:
        return
    if count := int(change.get(f"names-of:{plan_id}") or 0) + step:
        change.put(f"names-of:{plan_id}", str(count).encode())
    else:
        change.delete(f"names-of:{plan_id}")
    reports = plan_records.report_keys(change, plan_id)
    if request := change.get(f"request:{plan_id}"):  # an earlier release gave it an expiry
        plan_records.keep_request(change, plan_id, request)
    for key in (*(f"{kind}:{plan_id}" for kind in ("plan", "figures", "reports")), *reports):
        retime(change, key, None if count else store.settings.plan_ttl_seconds)
