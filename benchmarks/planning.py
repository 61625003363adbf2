"""How long planning takes, from cold caches and with sequences of 8192, against its targets for 2 cores.

python -m benchmarks.planning [mesh] [search] [scaling] [large] [limit]
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.commands import Run, plan
from shardplan.frontend.models import find_model

AUTOPARALLEL_CPU_SECONDS = 205
"""For Llama-3-8B on a 32×8 mesh, on a 2-core machine, with its imports left out."""
IMPORTS = (
    "import torch, transformers, transformers.models.llama.modeling_llama, shardplan_service.cli.plan_command"
)
Check = tuple[str, bool]


def timed(model: object, cluster: str, batch: int | None, *more: object) -> tuple[Run, str]:
    """With no batch, the sizes are the defaults."""
    run = plan(model, "--cluster", cluster, *(("--batch", batch, "--seq", 8192) if batch else ()), *more)
    solver = run.plan["solver"]
    return run, (
        f"{run.seconds:.1f} s, {run.cpu_seconds:.1f} s of CPU, {run.peak_bytes / 1e9:.2f} GB; "
        f"search {solver['seconds']:.1f} s, {solver['candidates']:,} candidates, {solver['solved']} solved, "
        f"{solver['undecided']} undecided, gap {solver['gap']:.2%}, "
        f"step {run.plan['step_seconds'] / solver['bound_seconds'] - 1:.2%} above the bound"
    )


def is_complete(run: Run, gap: float) -> bool:
    return run.plan["solver"]["gap"] <= gap and not run.plan["solver"]["undecided"]


def import_cpu_seconds() -> float:
    code = f"{IMPORTS}; import time; print(time.process_time())"
    return float(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)


def mesh(folder: Path) -> Iterator[Check]:
    run, text = timed("llama3-8b", "h100:32x8", 64, "--mesh", "32x8")
    own = run.cpu_seconds - import_cpu_seconds()
    yield f"8B on 32x8: {own:.1f} s of CPU without imports; {text}", own <= AUTOPARALLEL_CPU_SECONDS / 20
    graph = folder / "graph.json"
    capture = ["capture", "llama3-8b", "--seq", "8192", "-o", str(graph)]
    subprocess.run([sys.executable, "-m", "shardplan_service", *capture], capture_output=True, check=True)
    run, text = timed(graph, "h100:32x8", 64, "--mesh", "32x8")
    yield f"8B on 32x8, from a saved graph: {text}", run.seconds < 2
    for shape in ("8x8x4", "8x4x8"):
        run, text = timed("llama3-8b", "h100:32x8", 64, "--mesh", shape)
        yield f"8B on {shape}: {text}", run.seconds <= 20 and is_complete(run, 0.01)


def search(folder: Path) -> Iterator[Check]:
    for model, cluster, batch, seconds in (
        ("llama3-8b", "h100:8x8", 128, 30),
        ("llama3-70b", "h100:32x8", 512, 60),
    ):
        run, text = timed(model, cluster, batch)
        yield (
            f"{model} on {cluster}: {text}",
            run.seconds <= seconds and run.peak_bytes < 2e9 and is_complete(run, 0.02),
        )


def scaling(folder: Path) -> Iterator[Check]:
    """With ten times the devices comes ten times the batch. Ten times the layers make 72B parameters."""
    settings, config = dict(find_model("llama3-8b").settings), folder / "config.json"
    config.write_text(json.dumps(settings | {"num_hidden_layers": 10 * settings["num_hidden_layers"]}))
    base, text = timed("llama3-8b", "h100:8x8", 128)
    yield f"8B on h100:8x8: {text}", True
    for what, larger in (
        ("layers", (config, "h100:8x8", 128)),
        ("devices", ("llama3-8b", "h100:80x8", 1280)),
    ):
        run, text = timed(*larger)
        ratio = run.seconds / base.seconds
        yield f"ten times the {what}: {ratio:.2f} times as long; {text}", ratio < 2 and is_complete(run, 0.02)


def large(folder: Path) -> Iterator[Check]:
    for model, cluster in (
        ("mixtral-8x7b", "h100:16x8"),
        ("deepseek-v3", "h100:256x8"),
        ("llama3-405b", "h100:1024x8"),
    ):
        run, text = timed(model, cluster, None)
        yield (
            f"{model} on {cluster}: {text}; {run.plan['summary']}",
            run.seconds < 120 and is_complete(run, 0.02),
        )


def limit(folder: Path) -> Iterator[Check]:
    """55,440 has 120 divisors, and so very many meshes and recipes. The search may take twice its limit."""
    mlp = Path(__file__).parent.parent / "examples" / "mlp.json"
    for model, *more in ((mlp,), ("llama3-405b",), ("llama3-8b", "--for", "megatron")):
        run, text = timed(model, "h100:6930x8", None, "--time-limit", 2, *more)
        yield f"{Path(model).name} {' '.join(more)} in 2 s: {text}", run.plan["solver"]["seconds"] <= 4


def main(names: list[str]) -> int:
    parts, failed = {part.__name__: part for part in (mesh, search, scaling, large, limit)}, False
    with tempfile.TemporaryDirectory() as folder:
        for name in names or parts:
            for text, holds in parts[name](Path(folder)):
                print("ok  " if holds else "MISS", text, flush=True)
                failed |= not holds
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
