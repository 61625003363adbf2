"""CPU time to capture a config against its depth, and to read the saved graph again.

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


def folded(graph):
    from shardplan.sharding.options import Options
    from shardplan.sharding.workload import make_workload

    return make_workload(graph, Options(seq=8192)).pooling


def capture_once(layers):
    """The clock starts after the libraries are imported, and counts what they import lazily."""
    import torch  # noqa: F401
    import transformers  # noqa: F401

    from shardplan.frontend.huggingface.configs import preset_config
    from shardplan.frontend.models import Config

    config = Config("llama", preset_config("llama3-8b")[1] | {"num_hidden_layers": layers})
    graph, seconds = timed(config.graph, 8192)
    print(seconds + timed(folded, graph)[1])


def against_depth(depths):
    from shardplan import Graph
    from shardplan.plans.writing import digest_of

    def reread(file):
        graph = Graph.load(file)
        digest_of(graph.to_dict())
        folded(graph)
        return graph

    print("| Layers | Nodes | Capture and fold | Load, check, hash and fold |\n|---|---|---|---|")
    for layers in depths:
        with tempfile.TemporaryDirectory() as home:
            command = [sys.executable, __file__, "--once", str(layers)]
            seconds = float(subprocess.check_output(command, env=os.environ | {"SHARDPLAN_HOME": home}))
            graph, again = timed(reread, *Path(home).glob("graphs/*"))
        print(f"| {layers} | {len(graph.nodes):,} | {seconds:.1f} s | {again:.2f} s |", flush=True)


def against_full_traces(files):
    from shardplan import InputError
    from shardplan.frontend.config_capture import capture_config
    from shardplan.frontend.huggingface.configs import clean_config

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
