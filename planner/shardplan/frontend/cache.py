"""Captured graphs, kept under a key of everything that a capture depends on. They are files unless told otherwise."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from importlib import metadata
from typing import Any, Protocol

from shardplan.errors import InputError
from shardplan.frontend.ops.rules import registered_rules
from shardplan.graph.graph import Graph
from shardplan.home import code_digest, home


class GraphCache(Protocol):
    def load(self, key: str) -> Graph | None: ...

    def save(self, key: str, graph: Graph) -> None: ...


class _Files:
    def load(self, key: str) -> Graph | None:
        with contextlib.suppress(InputError):  # missing or damaged
            return Graph.load(home() / "graphs" / f"{key}.json")
        return None

    def save(self, key: str, graph: Graph) -> None:
        with contextlib.suppress(InputError, OSError):  # a read-only home only costs time
            (home() / "graphs").mkdir(0o700, parents=True, exist_ok=True)
            graph.save(home() / "graphs" / f"{key}.json")


_chosen: ContextVar[GraphCache] = ContextVar("graph_cache")


@contextlib.contextmanager
def graphs_kept_in(cache: GraphCache) -> Iterator[None]:
    token = _chosen.set(cache)
    try:
        yield
    finally:
        _chosen.reset(token)


def _version(package: str) -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def cached_graph(request: Mapping[str, Any], capture: Callable[[], Graph]) -> Graph:
    versions = [_version(package) for package in ("torch", "transformers", "diffusers")]
    text = json.dumps([request, versions, registered_rules(), code_digest()], sort_keys=True, default=str)
    key, cache = hashlib.sha256(text.encode()).hexdigest()[:32], _chosen.get(_Files())
    if (graph := cache.load(key)) is not None:
        return graph
    cache.save(key, graph := capture())
    return Graph.from_dict(json.loads(json.dumps(graph.to_dict())))  # as the next call will read it
