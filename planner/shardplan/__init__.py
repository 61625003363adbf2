"""Finds the fastest sharding of a PyTorch training step that fits in memory, with no GPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardplan.api import capture, estimate, plan
from shardplan.errors import InputError, NoFitError, ShardplanError
from shardplan.graph.graph import Graph
from shardplan.plans.plan import Plan
from shardplan.resharding import neighbours, reshard
from shardplan.version import __version__

if TYPE_CHECKING:
    from shardplan.runtime import Sharded, gather_whole, redistribute, shard_of

__all__ = [
    "Graph",
    "InputError",
    "NoFitError",
    "Plan",
    "Sharded",
    "ShardplanError",
    "__version__",
    "capture",
    "estimate",
    "gather_whole",
    "neighbours",
    "plan",
    "redistribute",
    "reshard",
    "shard_of",
]


def __getattr__(name: str) -> Any:
    """The runtime's names load torch, so they load when first used."""
    if name in __all__:
        return getattr(import_module("shardplan.runtime"), name)
    raise AttributeError(f"module 'shardplan' has no attribute '{name}'")
