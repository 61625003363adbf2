"""The old place of `path_weights`."""

from shardplan.search.objective.loads import path_weights

__all__ = ["path_weights"]
