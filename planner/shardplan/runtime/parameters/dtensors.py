"""Layouts as DTensor placements, so that torch's optimizers, clipping and checkpoints work on our shards."""

import math
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from shardplan.resharding import Layout
from shardplan.runtime.comm.groups import Groups

_MESHES: WeakKeyDictionary[Groups, dict[tuple[str, ...], DeviceMesh]] = WeakKeyDictionary()


def stage_mesh(groups: Groups, names: Sequence[str], device: torch.device) -> DeviceMesh:
    """On all ranks together: the mesh of this rank's stage. It is made once, as torch never frees its groups."""
    known, key = _MESHES.setdefault(groups, {}), tuple(names)
    if key in known:
        return known[key]
    if groups.stages == 1:
        known[key] = init_device_mesh(device.type, groups.mesh_shape, mesh_dim_names=key)
    else:
        ranks = torch.arange(math.prod(groups.mesh_shape)).view(groups.mesh_shape) + groups.world_rank(
            groups.stage, 0
        )
        axes = [groups.group([axis]) for axis in range(len(key))]
        known[key] = DeviceMesh.from_group(axes, device.type, ranks, mesh_dim_names=key)
    return known[key]


def is_ours(tensor: DTensor) -> bool:
    return any(tensor.device_mesh in meshes.values() for meshes in _MESHES.values())


def placements(layout: Layout, mesh_shape: Sequence[int]) -> list[Placement]:
    found: list[Placement] = [
        Partial() if axis in layout.summed else Replicate() for axis in range(len(mesh_shape))
    ]
    for dim, axes in enumerate(layout.dims):
        for position, axis in enumerate(axes):
            # DTensor splits in mesh order. An axis that we split after a later one is strided by that one.
            earlier = math.prod(mesh_shape[other] for other in axes[:position] if other > axis)
            found[axis] = Shard(dim) if earlier == 1 else _StridedShard(dim, split_factor=earlier)
    return found


def replicated(whole: Tensor, mesh: DeviceMesh) -> DTensor:
    return DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim, run_check=False)


def as_dtensor(local: Tensor, shape: Sequence[int], layout: Layout, mesh: DeviceMesh) -> DTensor:
    stride = tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))
    return DTensor.from_local(
        local.contiguous(),
        mesh,
        placements(layout, mesh.shape),
        run_check=False,
        shape=torch.Size(shape),
        stride=stride,
    )
