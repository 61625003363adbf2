"""The floor of a pipeline's settings: each stage's work and memory split evenly over its devices."""

from collections.abc import Hashable

import numpy as np

from shardplan.cluster import MAX_AXES, Mesh
from shardplan.search.bounds.chunk_loads import by_chunk, loads_of, path_weights
from shardplan.search.bounds.communication_bounds import toll_of
from shardplan.search.bounds.lower_bounds import Floor
from shardplan.search.candidates.families import Family
from shardplan.sharding.roles import AxisRole
from shardplan.step.schedules import held_at_first_backward


def stage_floor(family: Family, row: int) -> Floor:
    kept: dict[Hashable, Floor] = family.workload.memo(("stage floors", family.cluster))
    if (key := (family.pipeline, family.data_ranks, row)) not in kept:
        kept[key] = _floor(family, row)
    return kept[key]


def stage_toll(family: Family) -> float:
    """That of the same mesh, were its stages replicas."""
    shape, roles = family.mesh.full_shape, (AxisRole.DATA, *family.roles[1:])
    if not family.model_axes or len(shape) > MAX_AXES:
        return 0.0
    flat = Family(family.workload, Mesh(shape, family.cluster), roles, family.recipe, busy=family.busy)
    return toll_of(flat) if flat.rows and family.workload.batch % flat.data_ranks == 0 else 0.0


def _floor(family: Family, row: int) -> Floor:
    workload, pipeline, (micro_batch, passes) = family.workload, family.pipeline, family.rows[row]
    assert pipeline is not None
    stages, interleave, devices = pipeline.stages, pipeline.interleave, family.mesh.devices
    loads = loads_of(workload, family.cluster.device, micro_batch)
    samples = micro_batch if "batch" in workload.graph.symbols else workload.analysis.example_batch
    share = micro_batch / samples * family.data_ranks / devices
    seconds, saved = loads.of_chunks(
        [each for column in range(len(family.columns)) if (each := family.pipeline_at(column))]
    )
    weights = path_weights(stages, interleave, passes).T
    chains = share * seconds[..., 0] @ weights
    flying = np.array(
        [held_at_first_backward(stages, interleave, passes, stage) for stage in range(stages)]
    ).T
    state = (
        by_chunk(loads.state_bytes @ [1, passes > 2 * stages], pipeline)
        .reshape(interleave, stages)
        .sum(axis=0)
    )
    nbytes = state / devices + share * (saved.reshape(-1, interleave, stages) * flying).sum(axis=1)
    nbytes[:, -1] += share * loads.head_bytes
    return Floor(chains, (seconds[..., 1] @ weights).max(axis=1), nbytes.max(axis=1))
