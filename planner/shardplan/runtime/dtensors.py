"""A layout's shard as a slice of the whole, and as a DTensor for torch's optimizers, clipping and checkpoints."""

import math
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from shardplan.compat.distributed import StridedShard
from shardplan.resharding import Layout, shard_ranges
from shardplan.runtime.comm.groups import Groups

_MESHES: WeakKeyDictionary[Groups, dict[tuple[str, ...], DeviceMesh]] = WeakKeyDictionary()


def as_index(ranges: Sequence[tuple[int, int]]) -> tuple[slice, ...]:
    return tuple(slice(*bounds) for bounds in ranges)


def own_slice(whole: Tensor, layout: Layout, groups: Groups) -> Tensor:
    """Returns this rank's shard as a view."""
    return whole[as_index(shard_ranges(whole.shape, layout, groups.mesh_shape, groups.rank))]


def stage_mesh(groups: Groups, names: Sequence[str], device: torch.device) -> DeviceMesh:
    """A collective: returns the mesh of this rank's stage. It is made once, as torch never frees its groups."""
    known, key, shape = _MESHES.setdefault(groups, {}), tuple(names), groups.mesh_shape
    if key in known:
        return known[key]
    if groups.stages == 1:
        known[key] = init_device_mesh(device.type, shape, mesh_dim_names=key)
    else:
        ranks = torch.arange(math.prod(shape)).view(shape) + groups.world_rank(groups.stage, 0)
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
            found[axis] = Shard(dim) if earlier == 1 else StridedShard(dim, split_factor=earlier)
    return found


def replicated(whole: Tensor, mesh: DeviceMesh) -> DTensor:
    return DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim)


def as_dtensor(local: Tensor, shape: Sequence[int], layout: Layout, mesh: DeviceMesh) -> DTensor:
    stride = tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))
    placed = placements(layout, mesh.shape)
    return DTensor.from_local(local.contiguous(), mesh, placed, shape=torch.Size(shape), stride=stride)


def sets_to_itself(function: object, args: Sequence[object]) -> bool:
    """DTensor has no rule for `set_`. `register_parametrization` calls it so, as peft does in forward for experts."""
    return function is torch.ops.aten.set_.source_Tensor and args[0] is args[1]
