"""Plans whole models as a user would, from cold caches, and checks what comes back.

python benchmarks/planning.py            # the README's command: time and peak memory
python benchmarks/planning.py FOLDER     # also every dense config.json listed in FOLDER/ORIGINS.md
"""

import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

SECONDS, PEAK_BYTES = 60, 2e9


def plan(model: str, cluster: str) -> tuple[dict[str, Any], float, float, int]:
    """The plan, and the command's wall time, CPU time and peak memory."""
    command = [sys.executable, "-m", "shardplan_service", "plan", model, "--cluster", cluster, "--json"]
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        child = subprocess.Popen(command, stdout=output, env=os.environ | {"SHARDPLAN_HOME": home})
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(f"Planning {model} failed.")
        output.seek(0)
        return (
            json.load(output),
            time.perf_counter() - started,
            usage.ru_utime + usage.ru_stime,
            usage.ru_maxrss * 1024,
        )


def main() -> int:
    _, wall, cpu, peak = plan("llama3-8b", "h100:8x8")
    print(f"llama3-8b on h100:8x8: {wall:.1f} s ({cpu:.1f} s of CPU), {peak / 1e9:.2f} GB")
    failed = wall > SECONDS or peak > PEAK_BYTES
    for folder in map(Path, sys.argv[1:]):
        for name, listed in re.findall(r"`(\S+\.json)` \| ([\d,]+)", (folder / "ORIGINS.md").read_text()):
            if "num_local_experts" in (folder / name).read_text():
                continue
            count = int(listed.replace(",", ""))
            cluster = f"h100:{8 if count < 2e10 else 32 if count < 1e11 else 128}x8"
            found, wall, cpu, _ = plan(str(folder / name), cluster)
            counted = sum(math.prod(parameter["shape"]) for parameter in found["parameters"].values())
            best = min(baseline["step_seconds"] for baseline in found["baselines"] if baseline["fits"])
            no_rule = [warning for warning in found["warnings"] if "no sharding rule" in warning]
            ok = found["fits"] and counted == count and found["step_seconds"] <= best and not no_rule
            failed |= not ok
            print(
                f"{'ok  ' if ok else 'FAIL'} {name:32} {cluster:11} {counted:>16,} {cpu:5.1f} s of CPU, "
                f"{1 - found['step_seconds'] / best:5.1%} under the best baseline: {found['summary']}",
                flush=True,
            )
    return failed


if __name__ == "__main__":
    sys.exit(main())
