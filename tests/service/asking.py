"""Request bodies that need no torch."""

import itertools

from tests.models import cluster, mlp_document

_numbers = itertools.count(1)


def quick(**changes):
    """Unlike every other, so never cached."""
    graph = mlp_document() | {"name": f"mlp{next(_numbers)}"}
    return {"model": {"graph": graph}, "cluster": cluster(2), "batch": 64} | changes


def held():
    """Its search waits, with a first plan found, until `stack.release(body)`."""
    body = quick()
    body["model"]["graph"]["name"] = f"held{next(_numbers)}"
    return body


def slow(layers=12):
    """No two layers are alike, so nothing folds and the search takes a second or two."""
    widths = [256 * (number + 1) for number in range(layers + 1)]
    nodes, last = [], "x"
    for number, width in enumerate(widths[1:]):
        nodes.append(
            {"name": f"h{number}", "op": "linear", "inputs": [last, f"w{number}"], "shape": ["batch", width]}
        )
        last = f"h{number}"
    body = quick(cluster=cluster(2, 2))
    body["model"]["graph"] |= {
        "inputs": [{"name": "x", "shape": ["batch", widths[0]]}],
        "parameters": [{"name": f"w{n}", "shape": [widths[n + 1], widths[n]]} for n in range(layers)],
        "nodes": [*nodes, {"name": "loss", "op": "mean", "inputs": [last], "shape": []}],
    }
    return body
