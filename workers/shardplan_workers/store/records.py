"""What a back end provides: records that expire, sorted sets, counters and queues, changed all at once.

The rules of jobs are written once, on top of this, so SQLite and Redis cannot come to differ in them.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Protocol, TypeVar

from pydantic import BaseModel

from shardplan.errors import ShardplanError

Result = TypeVar("Result")
Document = TypeVar("Document", bound=BaseModel)
_SCAN_COUNT = 500


class StoreUnavailableError(ShardplanError):
    """The store cannot be used just now. The same call may work later."""


@dataclass(frozen=True)
class Delivery:
    """A work id that a queue has handed out. The queue keeps it pending until it is acknowledged."""

    work_id: str
    queue: str = ""
    entry: str = ""
    """The id of its entry in a Redis stream."""


class Receipt(Enum):
    """What a worker tells the queue about a delivery."""

    ACKNOWLEDGE = auto()
    """Forget it."""
    EXTEND = auto()
    """The work goes on, so restart its idle time."""
    RELEASE = auto()
    """It cannot be used now, so count it as overdue at once."""


@dataclass
class Change:
    """One transaction. It is applied only if nothing that it read has changed since."""

    fetch: Callable[[str], bytes | None]
    now: float
    """The store's clock, as the transaction began."""
    writes: dict[str, tuple[bytes | None, float | None]] = field(default_factory=dict)
    members: dict[tuple[str, str], bool] = field(default_factory=dict)
    """For a set and a member, whether it is added or removed."""
    tickets: list[tuple[str, str]] = field(default_factory=list)
    """A queue and the id to deliver on it."""
    receipts: dict[Delivery, Receipt] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    def get(self, key: str) -> bytes | None:
        return self.writes[key][0] if key in self.writes else self.fetch(key)

    def read(self, key: str, kind: type[Document]) -> Document | None:
        return parsed(self.get(key), kind)

    def put(self, key: str, value: bytes | BaseModel, seconds: float | None = None) -> None:
        """With no `seconds` the record never expires."""
        self.writes[key] = (value if isinstance(value, bytes) else value.model_dump_json().encode(), seconds)

    def delete(self, key: str) -> None:
        self.writes[key] = (None, None)


def parsed(value: bytes | None, kind: type[Document]) -> Document | None:
    return None if value is None else kind.model_validate_json(value)


class Records(Protocol):
    def now(self) -> float:
        """The store's clock, so that hosts need not agree on the time."""

    def get(self, keys: Sequence[str]) -> list[bytes | None]: ...

    def has(self, keys: Sequence[str]) -> list[bool]:
        """Whether each is there. This does not count as a use that would put off its eviction."""

    def change(self, edit: Callable[[Change], Result]) -> Result:
        """`edit` may be called more than once."""

    def members(self, name: str, after: str = "", before: str = "\x7f", limit: int = -1) -> list[str]:
        """The members of a set that lie strictly between two ASCII texts, in order."""

    def size(self, name: str) -> int: ...

    def counts(self) -> dict[str, int]: ...

    def receive(self, queues: Sequence[str]) -> Delivery | None:
        """The oldest id of the first queue that has one. Waits up to a second."""

    def overdue(self, seconds: float) -> list[Delivery]:
        """Takes over the deliveries that have been idle for this long. It may also return younger ones."""

    def drop_expired(self) -> None: ...

    def cautions(self) -> list[str]:
        """Whatever in the back end's own set-up could lose a job."""


def drop_stale_members(
    records: Records, name: str, after: str, key_of: Callable[[str], str], dependents: Sequence[str] = ()
) -> str:
    """Scans a set's next members for those whose record is gone, and returns where the next scan starts.

    Such a member is removed, and so is the record `KIND:MEMBER` for each kind in `dependents`.
    """

    def drop(member: str, change: Change) -> None:
        if change.get(key_of(member)) is None:
            change.members[name, member] = False
            for kind in dependents:
                change.delete(f"{kind}:{member}")

    members = records.members(name, after, limit=_SCAN_COUNT)
    for member, is_there in zip(members, records.has(list(map(key_of, members))), strict=True):
        if not is_there:
            records.change(partial(drop, member))
    return members[-1] if len(members) == _SCAN_COUNT else ""
