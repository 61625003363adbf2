"""CPU time to capture a config against its depth, and to load, convert and write the graph.

python benchmarks/capture.py                  # Llama-3-8B's layers, at several depths
python benchmarks/capture.py --equal [PATH]   # each config's graph against that of a full trace
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIGS = Path(__file__).resolve().parents[2] / "shared" / "model-configs"


def timed(function, *arguments, **options):
    start = time.process_time()
    result = function(*arguments, **options)
    return result, time.process_time() - start


def capture_once(layers):
    """The clock starts after the libraries are imported, and counts what they import lazily."""
    import torch  # noqa: F401
    import transformers  # noqa: F401

    from shardplan.api import graph_of
    from shardplan.frontend.configs import preset_config

    config = preset_config("llama3-8b")[1] | {"num_hidden_layers": layers}
    print(timed(graph_of, config, seq=8192)[1])


def against_depth(depths):
    from shardplan import Graph
    from shardplan.graph.precision import at_precision

    print("| Layers | Nodes | Capture | Load | To float32 | Save |\n|---|---|---|---|---|---|")
    for layers in depths:
        with tempfile.TemporaryDirectory() as home:
            command = [sys.executable, __file__, "--once", str(layers)]
            seconds = float(subprocess.check_output(command, env=os.environ | {"SHARDPLAN_HOME": home}))
            (file,) = Path(home).glob("graphs/*")
            graph, load = timed(Graph.load, file)
            times = [seconds, load, timed(at_precision, graph, "float32")[1], timed(graph.save, file)[1]]
        print(f"| {layers} | {len(graph.nodes):,} | {' | '.join(f'{t:.2f} s' for t in times)} |", flush=True)


def against_full_traces(files):
    from shardplan import InputError
    from shardplan.frontend.configs import clean_config
    from shardplan.frontend.huggingface import capture_config

    equal = []
    for file in files:
        settings = clean_config(json.loads(file.read_text()))
        try:
            full, slow = timed(capture_config, settings, file.stem, None, skip_repeats=False)
        except InputError as error:
            print(f"{file.stem}: cannot be captured. {str(error).splitlines()[0]}")
            continue
        grown, quick = timed(capture_config, settings, file.stem, None)
        equal.append(json.dumps(grown.to_dict()) == json.dumps(full.to_dict()))
        verdict = "equal" if equal[-1] else "DIFFERENT"
        print(
            f"{file.stem}: {verdict}, {len(full.nodes):,} nodes, {quick:.1f} s against {slow:.1f} s",
            flush=True,
        )
    return bool(equal) and all(equal)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layers", type=int, nargs="+", default=[32, 126, 320])
    parser.add_argument("--equal", type=Path, nargs="*", help="configs, or folders of them")
    parser.add_argument("--once", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.once:
        capture_once(given.once)
    elif given.equal is None:
        against_depth(given.layers)
    else:
        places = given.equal or [CONFIGS]
        files = [
            file for place in places for file in (sorted(place.glob("*.json")) if place.is_dir() else [place])
        ]
        sys.exit(not against_full_traces(files))
