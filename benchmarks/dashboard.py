"""How soon the page of Llama-3-405B is usable in Chromium, on its first visit and on later ones.

`python benchmarks/dashboard.py [PLAN.json]` starts a server on loopback, and exits with 1 if the page takes over 2 s.
It serves the plan given, or makes one without a pipeline and one with.
"""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

import shardplan
from shardplan_workers.store.payloads import pack

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.dashboard.browsing import chromium, watched_page
from tests.workers.stack import Stack

TARGET_SECONDS = 2
LATER_VISITS = 3
REQUESTS = (
    {"batch": 512, "recipe": "shard=128,tp=8,sp=1"},
    {"batch": 2048, "recipe": "pp=16,shard=8,tp=8,sp=1,zero=1", "interleave": 4, "micro_batch": 1},
)


def cpu_seconds() -> float:
    """Of the browser, its driver, the server and the worker. Unlike the clock, it ignores a busy machine."""
    total = 0.0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def visit(browser, address: str) -> list[float]:
    """With an empty browser cache. Usable: the figures are shown, and a search of the tree has answered."""
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        page = watched_page(context, address.partition("/plans")[0])
        time.sleep(2)  # a new window's own start is not the page's
        spent, started = cpu_seconds(), time.perf_counter()
        page.goto(address, wait_until="commit")
        page.locator('.tiles [data-figure="step_seconds"]').wait_for()
        page.get_by_role("searchbox").fill("q_proj")
        page.get_by_text("126 of ").wait_for()
        times = [time.perf_counter() - started, cpu_seconds() - spent]
        for section in ("#fit", "#time"):
            page.locator(f"{section} .chart").first.scroll_into_view_if_needed()
            page.locator(f"{section} .chart .scatterlayer path").first.wait_for(state="attached")
            times.append(time.perf_counter() - started)
        page.locator(".loading").first.wait_for(state="detached")  # no job runs into the next visit
        assert not page.trouble, page.trouble
        return times


def measure(plan: shardplan.Plan) -> float:
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder), "sqlite", preload_torch=False) as stack:
        stack.start_api()
        stack.start_worker()
        stack.store().records.change(lambda change: change.put(f"plan:{plan.id}", pack(plan.to_dict())))
        with chromium() as browser:
            first, *later = (visit(browser, f"{stack.url}/plans/{plan.id}") for _ in range(1 + LATER_VISITS))
    medians = [statistics.median(times) for times in zip(*later, strict=True)]
    print(plan.summary)
    print(f"{'':14}{'usable':>10}{'its CPU':>10}{'memory chart':>14}{'timeline':>10}")
    for name, (usable, cpu, memory, timeline) in (("first visit", first), ("later visits", medians)):
        print(f"{name:14}{usable:8.2f} s{cpu:8.2f} s{memory:12.2f} s{timeline:8.2f} s")
    return max(first[0], medians[0])


def main() -> int:
    plans = [shardplan.Plan.load(file) for file in sys.argv[1:]] or [
        shardplan.estimate("llama3-405b", "h100:128x8", seq=8192, **options) for options in REQUESTS
    ]
    return int(max(map(measure, plans)) > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
