"""Layouts, shard geometry, and the cheapest paths from one layout to another."""

from shardplan.resharding.geometry import chunk_sizes, coordinates, fullest_shape, shard_ranges, shard_shape
from shardplan.resharding.layout import Layout
from shardplan.resharding.steps import LOCAL_KINDS, Step, StepKind
from shardplan.resharding.table import PathTable
from shardplan.resharding.universe import all_layouts

__all__ = [
    "LOCAL_KINDS",
    "Layout",
    "PathTable",
    "Step",
    "StepKind",
    "all_layouts",
    "chunk_sizes",
    "coordinates",
    "fullest_shape",
    "shard_ranges",
    "shard_shape",
]
