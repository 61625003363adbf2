"""Devices, link levels and meshes, and what a kernel or a collective costs on them."""

from shardplan.cluster.collectives import collective_seconds
from shardplan.cluster.hardware import MAX_DEVICES, Cluster, Device, Level
from shardplan.cluster.kernels import KernelKind, kernel_seconds
from shardplan.cluster.loading import load_cluster
from shardplan.cluster.mesh import MAX_AXES, Mesh, group_ranks
from shardplan.cluster.presets import device_presets
from shardplan.cluster.shapes import format_shape, parse_shape
from shardplan.cluster.units import (
    format_bytes,
    format_seconds,
    parse_bandwidth,
    parse_bytes,
    parse_count,
    parse_flops,
    parse_seconds,
)

__all__ = [
    "MAX_AXES",
    "MAX_DEVICES",
    "Cluster",
    "Device",
    "KernelKind",
    "Level",
    "Mesh",
    "collective_seconds",
    "device_presets",
    "format_bytes",
    "format_seconds",
    "format_shape",
    "group_ranks",
    "kernel_seconds",
    "load_cluster",
    "parse_bandwidth",
    "parse_bytes",
    "parse_count",
    "parse_flops",
    "parse_seconds",
    "parse_shape",
]
