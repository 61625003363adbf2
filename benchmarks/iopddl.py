"""Runs `shardplan solve` on IOPDDL instances, and checks each answer with an evaluator of its own.

python benchmarks/iopddl.py FOLDER [NAME ...] [--time-limit 30]

FOLDER holds NAME.json.gz for each instance, and a README.md whose table rows read
`| NAME | contest limit | best published cost | published lower bound |`.
"""

import argparse
import gzip
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

MOST_ABOVE_BEST = 1.03


def evaluate(problem, solution):
    """The cost, in Python's own integers, or None if the solution is not allowed."""
    nodes, edges = problem["nodes"], problem["edges"]
    if not all(0 <= pick < len(costs) for pick, costs in zip(solution, nodes["costs"], strict=True)):
        return None
    parts = [costs[pick] for pick, costs in zip(solution, nodes["costs"], strict=True)]
    for (first, second), costs in zip(edges["nodes"], edges["costs"], strict=True):
        parts.append(costs[solution[first] * len(nodes["costs"][second]) + solution[second]])
    changes = Counter()
    for pick, (start, end), usages in zip(solution, nodes["intervals"], nodes["usages"], strict=True):
        changes[start] += usages[pick]
        changes[end] -= usages[pick]
    peak = max(itertools.accumulate(changes[moment] for moment in sorted(changes)))
    return sum(parts) if max(parts) < 10**18 and peak <= problem.get("usage_limit", peak) else None


def run(file, time_limit):
    """The answer if there is one, and the command's wall time and peak memory."""
    command = [
        sys.executable,
        "-m",
        "shardplan_service",
        "solve",
        file,
        "--time-limit",
        str(time_limit),
        "--json",
    ]
    with tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        child = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        output.seek(0)
        return None if status else json.load(output), seconds, usage.ru_maxrss * 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--time-limit", type=float, default=30)
    arguments = parser.parse_args()
    rows = re.findall(
        r"^\| (\w+) \| \d+ \| (\d+) \| (\d+) \|", (arguments.folder / "README.md").read_text(), re.M
    )
    published = {name: (int(best), int(floor)) for name, best, floor in rows}
    files = {name: arguments.folder / f"{name}.json.gz" for name in arguments.names or published}
    # All runs come first: a child's peak memory would include what the evaluator has loaded here.
    runs = {name: run(file, arguments.time_limit) for name, file in files.items()}
    print("| Instance | Nodes | Cost | Cost / best published | Gap to own bound | Seconds | Peak GB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    ratios, faults = [], []
    for name, (answer, seconds, peak) in runs.items():
        best, floor = published[name]
        if answer is None:
            faults.append(f"{name}: no answer")
            continue
        cost = evaluate(json.loads(gzip.decompress(files[name].read_bytes()))["problem"], answer["solution"])
        ratios.append(answer["cost"] / best)
        checks = {
            f"the evaluator gives {cost}": cost == answer["cost"],
            "the bound exceeds a known cost": answer["lower_bound"] <= min(best, answer["cost"]),
            "the cost is below the published bound": answer["cost"] >= floor,
            "too far above the best published cost": ratios[-1] <= MOST_ABOVE_BEST,
            "over the time limit": seconds <= arguments.time_limit,
        }
        faults += [f"{name}: {fault}" for fault, holds in checks.items() if not holds]
        print(
            f"| {name} | {len(answer['solution']):,} | {answer['cost']:,} | {ratios[-1]:.4f} "
            f"| {answer['gap']:.2%} | {seconds:.1f} | {peak / 1e9:.1f} |"
        )
    mean = statistics.geometric_mean(ratios or [1])
    faults += ["The geometric mean is above 1"] * (mean > 1)
    print(f"\nGeometric mean {mean:.4f}", *faults, sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
