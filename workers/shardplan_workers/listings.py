"""Paged lists of records. An entry is `LIST|ORDER|KEY`, in one sorted set; it goes when its record has."""

from functools import partial
from typing import Generic

from pydantic import BaseModel, Field

from shardplan_workers.records import Change, Document, Records

_SET = "listings"


class Page(BaseModel, Generic[Document]):
    items: list[Document]
    next: str | None = Field(description="Give it as `after` for the next page; null on the last")


def newest_first(seconds: float) -> str:
    return f"{10**16 - int(seconds * 1e6):016}"


def enlist(change: Change, listing: str, order: str, key: str, *, listed: bool = True) -> None:
    change.members[_SET, f"{listing}|{order}|{key}"] = listed


def page(records: Records, listing: str, kind: type[Document], after: str, limit: int) -> Page[Document]:
    entries = records.members(_SET, f"{listing}|{after}", f"{listing}|\x7f", limit + 1)
    values = records.get([_key(entry) for entry in entries[:limit]])
    return Page(
        items=[kind.model_validate_json(value) for value in values if value is not None],
        next=entries[limit - 1].partition("|")[2] if len(entries) > limit else None,
    )


def prune(records: Records, after: str, count: int = 500) -> str:
    """Drops entries of expired records from one stretch, and returns where the next stretch starts."""
    entries = records.members(_SET, after, limit=count)
    for entry, value in zip(entries, records.get([_key(entry) for entry in entries]), strict=True):
        if value is None:
            records.change(partial(_drop_if_gone, entry))
    return entries[-1] if len(entries) == count else ""


def _drop_if_gone(entry: str, change: Change) -> None:
    if change.get(_key(entry)) is None:
        change.members[_SET, entry] = False


def _key(entry: str) -> str:
    return entry.rpartition("|")[2]
