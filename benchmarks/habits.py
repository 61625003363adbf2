"""Seeded models composed of the habits in tests/training/live/habits.py, three steps each, beside plain PyTorch.

    python -m benchmarks.habits [FIRST LAST]

The seeds are 0 to 511 unless given. The verdict fails if any is wrong or crashes, or if over 5% are refused.
"""

import sys
from collections import Counter

from tests.ranks import on_ranks
from tests.training.live.composing import outcomes, random_case

AT_A_TIME, MOST_REFUSED = 32, 0.05


def main(first=0, last=511):
    counts, seeds = Counter(), range(first, last + 1)
    for start in range(0, len(seeds), AT_A_TIME):
        some = seeds[start : start + AT_A_TIME]
        for seed, outcome in zip(
            some, on_ranks(outcomes, 2, list(map(random_case, some)), timeout=900)[0], strict=True
        ):
            counts[outcome.partition(":")[0]] += 1
            if not outcome.startswith("right"):
                print(seed, random_case(seed), outcome, flush=True)
        print(f"to seed {some[-1]}: {dict(counts)}", flush=True)
    return bool(counts["wrong"] or counts["crashed"] or counts["refused"] > MOST_REFUSED * len(seeds))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
