"""Records in Redis, with RQ's queues to deliver ids.

RQ's own worker is not used, since it imports and calls whatever function a job names.
"""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from rq import Queue
from rq.exceptions import DequeueTimeout
from rq.serializers import JSONSerializer

from shardplan.errors import InputError
from shardplan_workers.store.records import Change, Result, StoreUnavailableError

_PREFIX = "shardplan:"
_COUNTS = f"{_PREFIX}counts"
_TIMEOUT_SECONDS = 2.0
_TRIES = 200


class RedisRecords:
    def __init__(self, url: str) -> None:
        try:
            self._redis: Any = redis.Redis.from_url(
                url, socket_connect_timeout=1, socket_timeout=_TIMEOUT_SECONDS, retry=Retry(NoBackoff(), 0)
            )
        except ValueError:
            raise InputError(
                "SHARDPLAN_REDIS_URL is not a Redis URL. Write it like redis://:PASSWORD@HOST:6379/0."
            ) from None
        self._queues: dict[str, Queue] = {}
        self._silent_until = 0.0

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        """After a time-out, calls fail at once for a moment, so that callers do not pile up behind it."""
        if time.monotonic() < self._silent_until:
            raise StoreUnavailableError("Redis does not answer. Try again shortly.")
        try:
            yield self._redis
        except redis.RedisError as error:
            if isinstance(error, redis.TimeoutError):
                self._silent_until = time.monotonic() + _TIMEOUT_SECONDS
            raise StoreUnavailableError(
                f"Redis cannot be used: {str(error).rstrip('.')}. Try again shortly."
            ) from error

    def _queue(self, name: str) -> Queue:
        if name not in self._queues:
            self._queues[name] = Queue(f"shardplan-{name}", self._redis, serializer=JSONSerializer)
        return self._queues[name]

    def now(self) -> float:
        with self._connection() as connection:
            seconds, microseconds = connection.time()
        return float(seconds + microseconds / 1e6)

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        with self._connection() as connection:
            return list(connection.mget([_PREFIX + key for key in keys])) if keys else []

    def has(self, keys: Sequence[str]) -> list[bool]:
        with self._connection() as connection, connection.pipeline(transaction=False) as pipeline:
            for key in keys:
                pipeline.exists(_PREFIX + key)
            return [bool(count) for count in pipeline.execute()]

    def change(self, edit: Callable[[Change], Result]) -> Result:
        for attempt in range(_TRIES):
            with self._connection() as connection, connection.pipeline() as pipeline:
                try:
                    return self._attempt(pipeline, edit)
                except redis.WatchError as error:
                    if isinstance(error.__context__, redis.TimeoutError | redis.ConnectionError):
                        raise error.__context__ from None
            time.sleep(random.uniform(0, min(0.002 * 2**attempt, 0.1)))
        raise StoreUnavailableError("Too many callers are changing the same record. Try again shortly.")

    def _attempt(self, pipeline: Any, edit: Callable[[Change], Result]) -> Result:
        def fetch(key: str) -> Any:
            pipeline.watch(_PREFIX + key)
            return pipeline.get(_PREFIX + key)

        result = edit(change := Change(fetch))
        pipeline.multi()
        for key, (value, seconds) in change.writes.items():
            if value is None:
                pipeline.delete(_PREFIX + key)
            else:
                pipeline.set(_PREFIX + key, value, px=seconds and math.ceil(seconds * 1000))
        for (name, member), added in change.members.items():
            if added:
                pipeline.zadd(f"{_PREFIX}set:{name}", {member: 0})
            else:
                pipeline.zrem(f"{_PREFIX}set:{name}", member)
        for name, identity in change.tickets:
            self._queue(name).enqueue_call("shardplan.work", (identity,), job_id=identity, pipeline=pipeline)
        for name, count in change.counts.items():
            pipeline.hincrby(_COUNTS, name, count)
        pipeline.execute()
        return result

    def members(self, name: str, after: str = "", before: str = "\x7f", limit: int = -1) -> list[str]:
        with self._connection() as connection:
            found = connection.zrangebylex(f"{_PREFIX}set:{name}", f"({after}", f"({before}", 0, limit)
        return [member.decode() for member in found]

    def size(self, name: str) -> int:
        with self._connection() as connection:
            return int(connection.zcard(f"{_PREFIX}set:{name}"))

    def counts(self) -> dict[str, int]:
        with self._connection() as connection:
            return {name.decode(): int(count) for name, count in connection.hgetall(_COUNTS).items()}

    def receive(self, queues: Sequence[str]) -> str | None:
        # Given one queue only, RQ keeps a copy of each id on a list that only its own worker clears.
        listened = [self._queue(name) for name in (*queues, queues[-1])]
        with self._connection() as connection:
            try:
                found = Queue.dequeue_any(listened, 1, connection, serializer=JSONSerializer)
            except DequeueTimeout:
                return None
            if found is None:
                return None
            connection.delete(found[0].key)
        return found[0].id

    def undelivered(self, queue: str) -> set[str]:
        with self._connection():
            return set(self._queue(queue).get_job_ids())

    def drop_expired(self) -> None:
        """Redis does this by itself."""

    def cautions(self) -> list[str]:
        with self._connection() as connection:
            state = connection.info()
        found = []
        if not state.get("aof_enabled", 1):
            found.append("Redis keeps no append-only file, so its restart loses jobs. Set appendonly yes.")
        if state.get("maxmemory") and str(state.get("maxmemory_policy")).startswith("allkeys"):
            found.append("Redis may evict jobs and named plans. Set maxmemory-policy volatile-lru.")
        return found
