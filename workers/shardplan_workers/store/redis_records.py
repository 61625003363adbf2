"""Records in Redis. Each queue is a stream, whose consumer group delivers work ids and tracks the pending ones."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from shardplan.errors import InputError
from shardplan_workers.store import redis_streams
from shardplan_workers.store.records import Change, Delivery, Result, StoreUnavailableError
from shardplan_workers.store.redis_streams import PREFIX

_COUNTS = f"{PREFIX}counts"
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

    def now(self) -> float:
        with self._connection() as connection:
            seconds, microseconds = connection.time()
        return float(seconds + microseconds / 1e6)

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        with self._connection() as connection:
            return list(connection.mget([PREFIX + key for key in keys])) if keys else []

    def has(self, keys: Sequence[str]) -> list[bool]:
        with self._connection() as connection, connection.pipeline(transaction=False) as pipeline:
            for key in keys:
                pipeline.exists(PREFIX + key)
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
            pipeline.watch(PREFIX + key)
            return pipeline.get(PREFIX + key)

        result = edit(change := Change(fetch, self.now()))
        pipeline.multi()
        for key, (value, seconds) in change.writes.items():
            if value is None:
                pipeline.delete(PREFIX + key)
            else:
                pipeline.set(PREFIX + key, value, px=seconds and math.ceil(seconds * 1000))
        for (name, member), added in change.members.items():
            if added:
                pipeline.zadd(f"{PREFIX}set:{name}", {member: 0})
            else:
                pipeline.zrem(f"{PREFIX}set:{name}", member)
        for queue, work_id in change.tickets:
            redis_streams.add(pipeline, queue, work_id)
        for delivery, receipt in change.receipts.items():
            redis_streams.settle(pipeline, delivery, receipt)
        for name, count in change.counts.items():
            pipeline.hincrby(_COUNTS, name, count)
        pipeline.execute()
        return result

    def members(self, name: str, after: str = "", before: str = "\x7f", limit: int = -1) -> list[str]:
        with self._connection() as connection:
            found = connection.zrangebylex(f"{PREFIX}set:{name}", f"({after}", f"({before}", 0, limit)
        return [member.decode() for member in found]

    def size(self, name: str) -> int:
        with self._connection() as connection:
            return int(connection.zcard(f"{PREFIX}set:{name}"))

    def counts(self) -> dict[str, int]:
        with self._connection() as connection:
            return {name.decode(): int(count) for name, count in connection.hgetall(_COUNTS).items()}

    def receive(self, queues: Sequence[str]) -> Delivery | None:
        with self._connection() as connection:
            return redis_streams.receive(connection, queues)

    def overdue(self, seconds: float) -> list[Delivery]:
        queues = self.members("queues")
        with self._connection() as connection:
            redis_streams.migrate_from_rq(connection, queues)
            return [each for queue in queues for each in redis_streams.overdue(connection, queue, seconds)]

    def drop_expired(self) -> None:
        """Redis does this by itself."""

    def cautions(self) -> list[str]:
        with self._connection() as connection:
            state = connection.info()
        found = []
        if [int(part) for part in str(state.get("redis_version", "6.2")).split(".")[:2]] < [6, 2]:
            found.append("Redis before 6.2 cannot deliver a dead worker's job again. Upgrade Redis.")
        if not state.get("aof_enabled", 1):
            found.append("Redis keeps no append-only file, so its restart loses jobs. Set appendonly yes.")
        if state.get("maxmemory") and str(state.get("maxmemory_policy")).startswith("allkeys"):
            found.append("Redis may evict jobs and named plans. Set maxmemory-policy volatile-lru.")
        return found
