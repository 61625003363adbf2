"""Queues as Redis streams.

XREADGROUP hands each entry to one worker, and keeps it pending. The worker restarts its idle time at each heartbeat,
and acknowledges it in the transaction that ends the work. XAUTOCLAIM finds the entries of workers that fell silent.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import redis

from shardplan_workers.store.records import Delivery, Receipt

PREFIX = "shardplan:"
_GROUP = "workers"
_CONSUMER = "worker"
"""All workers use one name, since Redis never forgets a consumer. The work's record says who runs it."""
_WAIT_MILLISECONDS = 1000


def _stream(queue: str) -> str:
    return f"{PREFIX}stream:{queue}"


def add(pipeline: Any, queue: str, work_id: str) -> None:
    pipeline.xadd(_stream(queue), {"work": work_id})


def settle(pipeline: Any, delivery: Delivery, receipt: Receipt) -> None:
    stream = _stream(delivery.queue)
    if receipt is Receipt.ACKNOWLEDGE:
        pipeline.xack(stream, _GROUP, delivery.entry).xdel(stream, delivery.entry)
    else:
        delivered_at = 0 if receipt is Receipt.RELEASE else None  # in 1970, or now
        pipeline.xclaim(stream, _GROUP, _CONSUMER, 0, [delivery.entry], time=delivered_at, justid=True)


def receive(connection: Any, queues: Sequence[str], *, wait: bool = True) -> Delivery | None:
    """Reads one stream at a time: given several, XREADGROUP would take an entry from each."""
    newest = {}
    for queue in queues:
        stream = _stream(queue)
        last = connection.xrevrange(stream, count=1)
        newest[stream] = last[0][0] if last else "0"
        read = partial(connection.xreadgroup, _GROUP, _CONSUMER, {stream: ">"}, count=1)
        if last and (reply := _with_group(connection, stream, read)):
            (entry,) = reply[stream.encode()][0] if isinstance(reply, dict) else reply[0][1]  # RESP3, or 2
            return _delivery(queue, *entry)
    if wait and connection.xread(newest, count=1, block=_WAIT_MILLISECONDS):  # takes nothing
        return receive(connection, queues, wait=False)
    return None


def overdue(connection: Any, queue: str, seconds: float) -> Iterator[Delivery]:
    stream, cursor = _stream(queue), None
    while cursor != b"0-0":
        take = partial(connection.xautoclaim, stream, _GROUP, _CONSUMER, int(seconds * 1000), cursor or "0-0")
        cursor, entries, *_ = _with_group(connection, stream, take)
        yield from (_delivery(queue, entry, fields) for entry, fields in entries if fields)


def _delivery(queue: str, entry: bytes, fields: dict[bytes, bytes]) -> Delivery:
    return Delivery(fields[b"work"].decode(), queue, entry.decode())


def _with_group(connection: Any, stream: str, command: Callable[[], Any]) -> Any:
    """Creates the consumer group on first use, and again after Redis was flushed."""
    try:
        return command()
    except redis.ResponseError as error:
        if "NOGROUP" not in str(error):
            raise
    try:
        connection.xgroup_create(stream, _GROUP, id="0", mkstream=True)
    except redis.ResponseError as error:
        if "BUSYGROUP" not in str(error):  # else another worker was first
            raise
    return command()


def migrate_from_rq(connection: Any, queues: Sequence[str]) -> None:
    """Gives all unfinished work of an earlier release its stream entry, in order, and deletes RQ's keys.

    Every sweep looks, since during an upgrade an earlier API may still fill RQ's lists.
    """
    lists = {queue: f"rq:queue:shardplan-{queue}" for queue in queues}

    def move(pipeline: Any) -> None:
        entries, rq_jobs = [], []
        for queue, key in lists.items():
            # Work that a worker has taken from a list is in neither it nor a stream, but still in these sets.
            queued = pipeline.zrange(f"{PREFIX}set:queued:{queue}", 0, -1)
            running = pipeline.zrange(f"{PREFIX}set:running", 0, -1)
            listed = pipeline.lrange(key, 0, -1)
            moved = {fields[b"work"] for _, fields in pipeline.xrange(_stream(queue))}
            ids = [each.decode() for each in dict.fromkeys([*running, *listed, *queued]) if each not in moved]
            records = pipeline.mget([f"{PREFIX}work:{each}" for each in ids]) if ids else []
            works = map(json.loads, filter(None, records))
            entries += [(queue, work["id"]) for work in works if work["queue"] == queue]
            rq_jobs += [b"rq:job:" + each for each in listed]
        pipeline.multi()
        for queue, work_id in entries:
            add(pipeline, queue, work_id)
        pipeline.delete(*lists.values(), *rq_jobs).srem("rq:queues", *lists.values())

    if {key.encode() for key in lists.values()} & set(connection.smembers("rq:queues")):
        connection.transaction(move, "rq:queues", *lists.values())
