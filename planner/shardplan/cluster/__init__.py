"""Devices, link levels and meshes."""

from shardplan.cluster.cluster import Cluster
from shardplan.cluster.hardware import MAX_DEVICES, Device, Level
from shardplan.cluster.loading import load_cluster
from shardplan.cluster.mesh import MAX_AXES, Mesh, group_ranks
from shardplan.cluster.presets import device_presets

__all__ = [
    "MAX_AXES",
    "MAX_DEVICES",
    "Cluster",
    "Device",
    "Level",
    "Mesh",
    "device_presets",
    "group_ranks",
    "load_cluster",
]
