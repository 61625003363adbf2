"""Captured graphs on disk, under a key of everything that a capture depends on."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any

from shardplan.errors import InputError
from shardplan.graph.graph import Graph
from shardplan.home import code_digest, home


def cached_graph(request: Mapping[str, Any], capture: Callable[[], Graph]) -> Graph:
    versions = [metadata.version(package) for package in ("torch", "transformers")]
    key = json.dumps([request, versions, code_digest("graph", "frontend")], sort_keys=True, default=str)
    file = home() / "graphs" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    with contextlib.suppress(InputError):  # missing or damaged
        return Graph.load(file)
    graph = capture()
    with contextlib.suppress(InputError, OSError):  # a read-only home only costs time
        file.parent.mkdir(parents=True, exist_ok=True)
        graph.save(file)
    return Graph.from_dict(json.loads(json.dumps(graph.to_dict())))  # as the next call will read it
