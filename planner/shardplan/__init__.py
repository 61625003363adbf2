"""Finds the fastest sharding of a PyTorch training step that fits in memory, with no GPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardplan.api import capture, estimate, plan
from shardplan.errors import InputError, NoFitError, ShardplanError
from shardplan.frontend.ops.rules import register_rule
from shardplan.graph.graph import Graph
from shardplan.launchers import Export, export
from shardplan.plans.plan import Plan
from shardplan.resharding import neighbours, reshard
from shardplan.sizing import Sizing, size
from shardplan.version import __version__

if TYPE_CHECKING:
    from shardplan.frontend.ops.experts import apply_experts
    from shardplan.runtime import Sharded, gather_whole, redistribute, shard_of
    from shardplan.runtime.checkpoint.checkpoints import load, save
    from shardplan.runtime.checkpoint.weight_export import save_weights
    from shardplan.runtime.module.parallelized import accumulate, clip_grad_norm_, parallelize
    from shardplan.runtime.weights.initialisation import without_weights
    from shardplan.validation import validate

__all__ = [
    "Export",
    "Graph",
    "InputError",
    "NoFitError",
    "Plan",
    "Sharded",
    "ShardplanError",
    "Sizing",
    "__version__",
    "accumulate",
    "apply_experts",
    "capture",
    "clip_grad_norm_",
    "estimate",
    "export",
    "gather_whole",
    "load",
    "neighbours",
    "parallelize",
    "plan",
    "redistribute",
    "register_rule",
    "reshard",
    "save",
    "save_weights",
    "shard_of",
    "size",
    "validate",
    "without_weights",
]
_HOMES = {
    "accumulate": "runtime.module.parallelized",
    "apply_experts": "frontend.ops.experts",
    "clip_grad_norm_": "runtime.module.parallelized",
    "parallelize": "runtime.module.parallelized",
    "validate": "validation",
    "load": "runtime.checkpoint.checkpoints",
    "save": "runtime.checkpoint.checkpoints",
    "save_weights": "runtime.checkpoint.weight_export",
    "without_weights": "runtime.weights.initialisation",
}


def __getattr__(name: str) -> Any:
    """These names load torch, so they load when first used."""
    if name in __all__:
        return getattr(import_module(f"shardplan.{_HOMES.get(name, 'runtime')}"), name)
    raise AttributeError(f"module 'shardplan' has no attribute '{name}'")
