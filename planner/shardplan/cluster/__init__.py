"""Devices, link levels and meshes."""

from shardplan.cluster.cluster import Cluster
from shardplan.cluster.hardware import MAX_DEVICES, Device, Level
from shardplan.cluster.loading import load_cluster
from shardplan.cluster.mesh import MAX_AXES, Mesh, group_ranks

__all__ = ["MAX_AXES", "MAX_DEVICES", "Cluster", "Device", "Level", "Mesh", "group_ranks", "load_cluster"]
