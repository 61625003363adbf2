"""Races on two ranks with one core each, which a shaped link joins.

    sudo .venv/bin/python -m benchmarks.slow_network                 # the plan against torch's own ways, each tuned
    sudo .venv/bin/python -m benchmarks.slow_network --recipes       # our runtime against torch's, on the same recipe
    sudo .venv/bin/python -m benchmarks.slow_network --techniques    # each technique's gain, measured and predicted

It needs Linux, root and iproute2, and a machine that does nothing else. It prints the misses last, and then fails.
"""

import argparse
import shlex
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch
import yaml

from benchmarks.slow_network.link import UnavailableError
from benchmarks.slow_network.race import JOBS, race
from benchmarks.slow_network.same_recipes import RECIPES, compare_recipes
from benchmarks.slow_network.techniques import TECHNIQUES, compare_techniques
from benchmarks.slow_network.tuning import SECONDS
from benchmarks.slow_network.turns import ROUNDS


def plan_options(text):
    """A plan's label and options, from `key=value ...`."""
    pairs = [word.split("=", 1) for word in shlex.split(text)]
    return text, {key.replace("-", "_"): yaml.safe_load(value) for key, value in pairs}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--recipes", action="store_true", help=f"its jobs are {', '.join(RECIPES)}")
    modes.add_argument("--techniques", action="store_true", help=f"its jobs are {', '.join(TECHNIQUES)}")
    parser.add_argument(
        "--jobs", nargs="+", metavar="JOB", help=f"by default all; the race has {', '.join(JOBS)}"
    )
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="the steps to time of each contender")
    parser.add_argument(
        "--clusters", type=Path, metavar="FOLDER", help="keeps the calibrations, and reuses them"
    )
    parser.add_argument(
        "--tuned", type=Path, metavar="FILE", help="keeps the rivals' settings, and reuses them"
    )
    parser.add_argument(
        "--tuning-seconds", type=float, default=SECONDS, help="for a job; twice that under a limit"
    )
    parser.add_argument(
        "--plan",
        type=plan_options,
        action="append",
        default=[],
        metavar="'KEY=VALUE ...'",
        help="also races the plan with these options, outside the verdict; with estimate=true, their estimate",
    )
    asked = parser.parse_args()
    known = RECIPES if asked.recipes else TECHNIQUES if asked.techniques else JOBS
    names = list(dict.fromkeys(asked.jobs or known))
    if asked.rounds < 2 or set(names) - set(known):
        parser.error(f"give at least two rounds, and jobs among {', '.join(known)}")
    if known is not JOBS and (asked.plan or asked.tuned):
        parser.error("--plan and --tuned are for the race alone")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the namespaces are removed
    torch.set_num_threads(1)  # or idle threads of this process would spin on the ranks' cores
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        clusters = asked.clusters or Path(folder)
        clusters.mkdir(parents=True, exist_ok=True)
        if known is JOBS:
            misses = race(names, clusters, asked.rounds, asked.tuned, asked.tuning_seconds, dict(asked.plan))
        else:
            misses = (compare_recipes if asked.recipes else compare_techniques)(names, clusters, asked.rounds)
    print(f"\n{len(misses)} misses, in {time.monotonic() - started:.0f} s", flush=True)
    return "\n".join(misses) or 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UnavailableError as error:
        sys.exit(str(error))
