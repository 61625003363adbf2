"""Graphs for tests of planning, which need no torch once they are captured."""

import json
from functools import cache
from pathlib import Path

from shardplan import Graph
from shardplan.api import graph_of

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
MLP = ROOT / "examples" / "mlp.json"

FAST_DEVICE = {"memory": "16 GiB", "compute": "100 TFLOP/s", "memory_bandwidth": "1 TB/s"}


def cluster(*sizes, memory="16 GiB", bandwidths=("10 GB/s", "100 GB/s"), latency="5 us"):
    names, speeds = ("nodes", "gpus")[-len(sizes) :], bandwidths[-len(sizes) :]
    levels = [
        {"name": n, "size": s, "bandwidth": b, "latency": latency}
        for n, s, b in zip(names, sizes, speeds, strict=True)
    ]
    return {"device": FAST_DEVICE | {"memory": memory}, "levels": levels}


def mlp_document():
    return json.loads(MLP.read_text())


def mlp(width=1024, inner=4096, batch=4096):
    text = json.dumps(mlp_document() | {"symbols": {"batch": 0}})
    text = text.replace("1024", "WIDTH").replace("4096", str(inner)).replace("WIDTH", str(width))
    return Graph.from_dict(json.loads(text) | {"symbols": {"batch": batch}})


def llama_config(layers=3, width=1024):
    sizes = {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "vocab_size": 4096,
    }
    return {"model_type": "llama", "num_attention_heads": 16, "num_key_value_heads": 8} | sizes


@cache
def llama(layers=3, width=1024):
    return graph_of(llama_config(layers, width))
