"""Records in one SQLite file, shared by the processes of one machine."""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardplan_workers.store.records import Change, Delivery, Result, StoreUnavailableError
from shardplan_workers.store.sqlite_file import connect

_POLL_SECONDS = 0.04
_TABLES = """
CREATE TABLE IF NOT EXISTS records (key TEXT PRIMARY KEY, expires REAL, value BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS expiry ON records (expires);
CREATE TABLE IF NOT EXISTS members (name TEXT, member TEXT, PRIMARY KEY (name, member)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS counts (name TEXT PRIMARY KEY, count INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS tickets (number INTEGER PRIMARY KEY, queue TEXT NOT NULL, id TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS arrival ON tickets (queue, number);
"""


class SqliteRecords:
    def __init__(self, file: Path, former: Path | None = None) -> None:
        """`former` is where an earlier release kept the file."""
        self.file, self._former = file, former if former != file else None
        self._threads = threading.local()
        self._writing = threading.Lock()  # fairer and quicker than SQLite's sleeping, within one process

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        try:
            if not hasattr(self._threads, "database"):
                database = connect(self.file, self._former)
                database.executescript(_TABLES)
                self._threads.database = database
            yield self._threads.database
        except (sqlite3.Error, OSError) as error:
            raise StoreUnavailableError(
                f"The store {self.file} cannot be used: {error}. Check SHARDPLAN_HOME and its disk."
            ) from error

    def _rows(self, query: str, *values: Any) -> list[Any]:
        with self._database() as database:
            return database.execute(query, values).fetchall()

    def _value(self, key: str) -> bytes | None:
        query = "SELECT value FROM records WHERE key = ? AND (expires IS NULL OR expires > ?)"
        return next((value for (value,) in self._rows(query, key, self.now())), None)

    def now(self) -> float:
        return time.time()

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return [self._value(key) for key in keys]

    def has(self, keys: Sequence[str]) -> list[bool]:
        query = "SELECT 1 FROM records WHERE key = ? AND (expires IS NULL OR expires > ?)"
        return [bool(self._rows(query, key, self.now())) for key in keys]

    def change(self, edit: Callable[[Change], Result]) -> Result:
        with self._writing, self._database() as database, database:
            database.execute("BEGIN IMMEDIATE")
            result = edit(change := Change(self._value, self.now()))
            for key, (value, seconds) in change.writes.items():
                if value is None:
                    database.execute("DELETE FROM records WHERE key = ?", (key,))
                else:
                    expires = seconds and self.now() + seconds
                    database.execute("REPLACE INTO records VALUES (?, ?, ?)", (key, expires, value))
            for pair, added in change.members.items():
                remove = "DELETE FROM members WHERE name = ? AND member = ?"
                database.execute("REPLACE INTO members VALUES (?, ?)" if added else remove, pair)
            database.executemany("INSERT INTO tickets (queue, id) VALUES (?, ?)", change.tickets)
            database.executemany(
                "INSERT INTO counts VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET count = count + excluded.count",
                change.counts.items(),
            )
            return result

    def members(self, name: str, after: str = "", before: str = "\x7f", limit: int = -1) -> list[str]:
        query = "SELECT member FROM members WHERE name = ? AND member > ? AND member < ? ORDER BY 1 LIMIT ?"
        return [member for (member,) in self._rows(query, name, after, before, limit)]

    def size(self, name: str) -> int:
        return int(self._rows("SELECT count(*) FROM members WHERE name = ?", name)[0][0])

    def counts(self) -> dict[str, int]:
        return dict(self._rows("SELECT name, count FROM counts"))

    def receive(self, queues: Sequence[str]) -> Delivery | None:
        oldest = "SELECT number, id FROM tickets WHERE queue = ? ORDER BY number LIMIT 1"
        for _ in range(10):
            for queue in queues:
                for number, identity in self._rows(oldest, queue):
                    with self._writing, self._database() as database:
                        take = "DELETE FROM tickets WHERE number = ? AND id = ?"
                        taken = database.execute(take, (number, identity)).rowcount
                    return Delivery(identity) if taken else None
            time.sleep(_POLL_SECONDS)
        return None

    def overdue(self, seconds: float) -> list[Delivery]:
        """A ticket is deleted when it is received, so all unfinished work without one is pending."""
        query = """
            SELECT member FROM members WHERE name = 'running'
            OR name GLOB 'queued:*' AND name || member NOT IN (SELECT 'queued:' || queue || id FROM tickets)
        """
        return [Delivery(identity) for (identity,) in self._rows(query)]

    def drop_expired(self) -> None:
        self._rows("DELETE FROM records WHERE expires <= ?", self.now())

    def cautions(self) -> list[str]:
        if not (self._former and self._former.exists()):
            return []
        return [f"A second store, {self._former}, is not used. To read it, set SHARDPLAN_HOME to its folder."]
