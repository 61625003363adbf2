"""The parts of a batch that the ranks loaded, as one batch."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardplan.errors import InputError
from shardplan.plans.reading import Reading
from shardplan.runtime.comm.groups import Groups
from shardplan.runtime.comm.together import gathered
from shardplan.runtime.consensus import first_differing
from shardplan.runtime.dtensors import as_dtensor
from shardplan.runtime.executor.batch_parts import batch_layout


def joined(
    parts: Mapping[str, Tensor], reading: Reading, groups: Groups, mesh: DeviceMesh
) -> dict[str, Tensor]:
    """Returns the whole batch. Equal parts stay where they are; others, as in a short last batch, are gathered."""
    plan, ranks = reading.plan, dist.get_world_size()
    shapes = gathered({path: list(tensor.shape) for path, tensor in parts.items()})
    if odd := first_differing([list(theirs) for theirs in shapes]):
        raise InputError(f"Rank {odd} has the inputs {list(shapes[odd])}, but rank 0 has {list(shapes[0])}.")
    holders = {plan.data_shard(rank).index: rank for rank in reversed(range(ranks))}
    for rank in range(ranks):
        twin = holders[plan.data_shard(rank).index]
        for path, shape in shapes[rank].items():
            if shape[1:] != shapes[0][path][1:] or shape != shapes[twin][path]:
                other = 0 if shape[1:] != shapes[0][path][1:] else twin
                raise InputError(
                    f"'{path}' has the shape {shape} on rank {rank} and {shapes[other][path]} on rank {other}. "
                    "Pad all ranks' samples to one length, and give equal parts to ranks with the same data_shard."
                )
    whole: dict[str, Tensor] = {}
    for path, local in parts.items():
        counts = [shapes[holders[index]][path][0] for index in range(len(holders))]
        if len(counts) == 1:
            whole[path] = local
        elif len(set(counts)) == 1:
            layout = batch_layout(reading, local.dim())
            whole[path] = as_dtensor(local, (sum(counts), *local.shape[1:]), layout, mesh)
        else:
            padded = torch.cat([local, local.new_zeros(max(counts) - len(local), *local.shape[1:])])
            pieces = [torch.empty_like(padded) for _ in counts]
            dist.all_gather(pieces, padded, groups.group(plan.mesh.data_axes))
            whole[path] = torch.cat([part[:count] for part, count in zip(pieces, counts, strict=True)])
    return whole
