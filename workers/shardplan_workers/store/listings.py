"""Paged lists of records. An entry is `LIST|ORDER|KEY`, in one sorted set; it goes when its record has."""

from collections.abc import Callable
from typing import Generic

from pydantic import BaseModel, Field

from shardplan_workers.store.records import Change, Document, Records, drop_stale_members, parsed

_SET = "listings"


class Page(BaseModel, Generic[Document]):
    items: list[Document]
    next: str | None = Field(description="Give it as `after` for the next page; null on the last")


def newest_first(seconds: float) -> str:
    return f"{10**16 - int(seconds * 1e6):016}"


def enlist(change: Change, listing: str, order: str, key: str, *, listed: bool = True) -> None:
    change.members[_SET, f"{listing}|{order}|{key}"] = listed


def page(
    records: Records,
    listing: str,
    kind: type[Document],
    after: str = "",
    limit: int = 100,
    keep: Callable[[Document], bool] | None = None,
) -> Page[Document]:
    """The items after a cursor that `keep` admits. `next` holds a record's key, so it never names a hidden one."""
    items: list[Document] = []
    start = last = f"{listing}|{after}"
    while chunk := records.members(_SET, start, f"{listing}|\x7f", max(limit + 1, 50)):
        for entry, value in zip(chunk, records.get([_key(entry) for entry in chunk]), strict=True):
            if (item := parsed(value, kind)) and (keep is None or keep(item)):
                if len(items) == limit:
                    return Page(items=items, next=last.partition("|")[2])
                items.append(item)
                last = entry
        start = chunk[-1]
    return Page(items=items, next=None)


def entries(records: Records, prefix: str) -> list[tuple[str, str]]:
    """The order and the key of every entry that starts so."""
    found = records.members(_SET, prefix, f"{prefix}\x7f")
    return [(entry.split("|")[1], _key(entry)) for entry in found]


def prune(records: Records, after: str) -> str:
    """Drops some entries of expired records, as `drop_stale_members` does."""
    return drop_stale_members(records, _SET, after, _key)


def _key(entry: str) -> str:
    return entry.rpartition("|")[2]
