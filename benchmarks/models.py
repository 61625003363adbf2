"""Plans every dense config listed in FOLDER/ORIGINS.md, and checks its parameters, rules and baselines.

python -m benchmarks.models FOLDER
"""

import math
import re
import sys
from pathlib import Path

from benchmarks.commands import plan


def main(folder: Path) -> int:
    failed = False
    for name, listed in re.findall(r"`(\S+\.json)` \| ([\d,]+)", (folder / "ORIGINS.md").read_text()):
        count = int(listed.replace(",", ""))
        cluster = f"h100:{8 if count < 2e10 else 32 if count < 1e11 else 128}x8"
        run = plan(folder / name, "--cluster", cluster)
        found = run.plan
        counted = sum(math.prod(parameter["shape"]) for parameter in found["parameters"].values())
        best = min(baseline["step_seconds"] for baseline in found["baselines"] if baseline["fits"])
        no_rule = [warning for warning in found["warnings"] if "no sharding rule" in warning]
        ok = found["fits"] and counted == count and found["step_seconds"] <= 1.01 * best and not no_rule
        failed |= not ok
        print(
            f"{'ok  ' if ok else 'FAIL'} {name:32} {cluster:11} {counted:>16,} {run.cpu_seconds:5.1f} s of CPU, "
            f"{1 - found['step_seconds'] / best:5.1%} under the best baseline: {found['summary']}",
            flush=True,
        )
    return failed


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
