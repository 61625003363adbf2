"""Layouts, shard geometry, and the cheapest paths from one layout to another."""

from shardplan.resharding.drawing import MAX_DRAWN_DEVICES, draw
from shardplan.resharding.geometry import chunk_sizes, coordinates, fullest_shape, shard_ranges, shard_shape
from shardplan.resharding.layout import Layout
from shardplan.resharding.path import Memory, Path
from shardplan.resharding.path_queries import neighbours, reshard
from shardplan.resharding.steps import LOCAL_KINDS, Step, StepKind
from shardplan.resharding.table import PathTable
from shardplan.resharding.universe import all_layouts

__all__ = [
    "LOCAL_KINDS",
    "MAX_DRAWN_DEVICES",
    "Layout",
    "Memory",
    "Path",
    "PathTable",
    "Step",
    "StepKind",
    "all_layouts",
    "chunk_sizes",
    "coordinates",
    "draw",
    "fullest_shape",
    "neighbours",
    "reshard",
    "shard_ranges",
    "shard_shape",
]
