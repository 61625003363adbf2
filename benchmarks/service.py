"""How fast one API process serves a cached plan, idle and while a 200-row batch runs, its memory meanwhile,
and how soon it refuses small requests that would take much work.

`python benchmarks/service.py [sqlite|redis] [--refusals]` starts everything on loopback, and exits with 1 if a
target is missed.
"""

import asyncio
import json
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.service.costly import COSTLY, HEADERS, zipped
from tests.workers.stack import Stack

REQUEST = {"model": "llama3-8b", "cluster": "h100:8x8"}
BATCH = {
    "models": ["gpt2", "bert-base"],
    "clusters": ["h100:8", "h200:8", "a100-40gb:8", "a100-80gb:8", "l40s:8"],
    "options": [
        {"batch": 8 * n, "recipe": recipe} for n in range(1, 11) for recipe in ("replicate=8", "shard=8")
    ],
    "defaults": {"estimate": True},
}
SECONDS = 5
CONNECTIONS = 8
LAUNCHERS_PER_SECOND = 50
REFUSAL_SECONDS = 0.2


async def ask(port: int, is_over: Callable[[], bool], pause: float = 0) -> list[float]:
    """The seconds of each `POST /v1/plans` on one connection. A bare socket leaves the cores to the server."""
    body = json.dumps(REQUEST)
    head = "Host: localhost\r\nAuthorization: Bearer key\r\nAccept-Encoding: gzip\r\nContent-Type: application/json"
    message = f"POST /v1/plans HTTP/1.1\r\n{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    seconds = []
    while not is_over():
        started = time.perf_counter()
        writer.write(message)
        reply = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(re.search(rb"content-length: (\d+)", reply)[1]))
        seconds.append(time.perf_counter() - started)
        assert reply.startswith(b"HTTP/1.1 200"), reply
        await asyncio.sleep(pause)
    writer.close()
    return seconds


async def load(port: int, connections: int) -> list[float]:
    end = time.monotonic() + SECONDS
    results = await asyncio.gather(*(ask(port, lambda: time.monotonic() > end) for _ in range(connections)))
    return [seconds for result in results for seconds in result]


def run_batch(stack: Stack, watched: dict[str, psutil.Process]) -> dict[str, list[float]]:
    """Each process's resident MiB, once a second."""
    sizes: dict[str, list[float]] = {name: [] for name in watched}
    path, end = stack.http.post("/v1/batches", json=BATCH).headers["location"], time.monotonic() + 1800
    while (batch := stack.http.get(path).json())["state"] != "done" and time.monotonic() < end:
        for name, process in watched.items():
            sizes[name].append(process.memory_info().rss / 2**20)
        time.sleep(1)
    assert batch["counts"] == {"done": 200}, batch["counts"]
    return sizes


def time_refusals(stack: Stack) -> bool:
    """The median of five for each."""
    medians = []
    for name, (route, body, _) in COSTLY.items():
        sent = zipped(body())
        replies = [stack.http.post(f"/v1/{route}", content=sent, headers=HEADERS) for _ in range(5)]
        assert {reply.status_code for reply in replies} <= {413, 422}, name
        medians.append(statistics.median(reply.elapsed.total_seconds() for reply in replies))
        print(f"Refused in {medians[-1] * 1000:3.0f} ms: {name}, in {len(sent):,} bytes")
    return max(medians) < REFUSAL_SECONDS


async def measure(stack: Stack) -> bool:
    worker = psutil.Process(stack.start_worker("--jobs", "2").pid)
    plan = stack.http.post("/v1/plans?wait=280", json=REQUEST).raise_for_status()
    print(
        f"The plan is {len(plan.content) / 1000:.0f} kB, and {plan.num_bytes_downloaded / 1000:.0f} kB gzipped."
    )
    median = statistics.median(await load(stack.port, 1))
    rate = len(await load(stack.port, CONNECTIONS)) / SECONDS
    print(f"Cached: median {median * 1000:.1f} ms; {rate:.0f} a second over {CONNECTIONS} connections.")

    warm = max(worker.children(), key=lambda child: child.memory_info().rss)
    watched = {"API": psutil.Process(stack.api.pid), "worker": worker, "warm process": warm}
    started, batch = time.monotonic(), asyncio.create_task(asyncio.to_thread(run_batch, stack, watched))
    seconds = await ask(stack.port, batch.done, 1 / LAUNCHERS_PER_SECOND)
    p99, growths = statistics.quantiles(seconds, n=100)[98], []
    print(f"200 rows in {time.monotonic() - started:.0f} s; meanwhile {len(seconds)} cached plans, ", end="")
    print(f"p99 {p99 * 1000:.1f} ms, worst {max(seconds) * 1000:.0f} ms.")
    for name, sizes in batch.result().items():
        print(
            f"  {name}: {sizes[0]:.0f} MiB at the start, {max(sizes):.0f} at most, {sizes[-1]:.0f} at the end"
        )
        growths.append(sizes[-1] / sizes[0])
    return median < 0.010 and rate >= 500 and p99 < 0.100 and max(growths) < 1.1


if __name__ == "__main__":
    backend = "redis" if "redis" in sys.argv else "sqlite"
    with (
        tempfile.TemporaryDirectory() as folder,
        Stack(Path(folder), backend, api_keys="bench:key") as running,
    ):
        running.start_api().headers["authorization"] = "Bearer key"
        met = time_refusals(running)
        if "--refusals" not in sys.argv:
            met &= asyncio.run(measure(running))
    print("All targets met." if met else "A target was missed.")
    sys.exit(not met)
