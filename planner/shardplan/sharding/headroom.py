"""The memory that a plan leaves free, so that it still starts where the prediction is a little low."""

import math

from shardplan.cluster.hardware import Device
from shardplan.sharding.workload import Workload

FREE_SHARE = 0.05


def usual_headroom(workload: Workload, device: Device) -> int:
    """Beyond the reserve: a share of the device, and the launcher's allocator cache."""
    free = FREE_SHARE * device.memory_bytes
    allocator = max(device.memory_bytes - device.reserve_bytes - free, 0)
    return math.ceil(free + workload.profile.cache * allocator)
