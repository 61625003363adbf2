"""An optimizer's state by parameter names, which are the same under every plan."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardplan.compat import pytree
from shardplan.errors import InputError
from shardplan.runtime.consensus import first_differing
from shardplan.runtime.dtensors import replicated
from shardplan.runtime.parameters.sharded_parameter import shard_state
from shardplan.runtime.parameters.shards import Shards

ShardedState = dict[str, dict[str, Tensor]]
"""For each parameter, the DTensors of its state."""
_LISTS = ("params", "param_names")
_BY_PARAMETER = ("plain", "shards")


def split(model: Shards, optimizer: Optimizer | None) -> tuple[ShardedState, dict[str, Any] | None]:
    """Returns the state that is spread over the ranks, and the settings that all of them hold alike."""
    if optimizer is None:
        return {}, None
    groups = _group_names(model, optimizer)
    shard_state(optimizer)
    state = optimizer.state_dict()
    names = [name for group in groups for name in group]
    shards: ShardedState = {}
    plain: dict[str, dict[str, Any]] = {}
    for index, entries in state["state"].items():
        if not model.is_held(name := names[index]):
            continue
        shards[name] = {key: value for key, value in entries.items() if isinstance(value, DTensor)}
        plain[name] = {key: value for key, value in entries.items() if key not in shards[name]}
        for key, value in plain[name].items():
            if isinstance(value, list | tuple | dict) or (isinstance(value, Tensor) and value.numel() > 1):
                raise InputError(
                    f"{type(optimizer).__name__} keeps its '{key}' outside DTensors, so it cannot be saved by shards."
                )
    settings = {
        "kind": type(optimizer).__name__,
        "groups": [group | {"params": its} for group, its in zip(state["param_groups"], groups, strict=True)],
        "plain": plain,
        "shards": {n: {k: (tuple(t.shape), t.dtype) for k, t in its.items()} for n, its in shards.items()},
    }
    return shards, pytree.tree_map_only(Tensor, Tensor.cpu, settings)


def joined_settings(stages: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Joins the stages' settings from `split` into one optimizer's, so that a save does not depend on stages."""

    def shared(part: Mapping[str, Any] | None) -> Any:
        if part is None:
            return None
        groups = [{key: group[key] for key in group if key not in _LISTS} for group in part["groups"]]
        return part["kind"], pytree.tree_map_only(Tensor, Tensor.tolist, groups)

    if len(stages) == 1:
        return dict(stages[0])
    if odd := first_differing(list(map(shared, stages))):
        raise InputError(
            f"The optimizers of stages 0 and {odd} differ in their class, groups or settings. "
            "Give every stage the same groups, even where one is empty, as in [{'params': []}]."
        )
    groups = []
    for parts in zip(*(stage["groups"] for stage in stages), strict=True):
        groups.append(parts[0] | {"params": list(dict.fromkeys(n for part in parts for n in part["params"]))})
    states = {key: {n: state for part in stages for n, state in part[key].items()} for key in _BY_PARAMETER}
    return {"kind": stages[0]["kind"], "groups": groups, **states}


def stage_settings(saved: Mapping[str, Any], held: Collection[str]) -> dict[str, Any]:
    """Returns the part of the saved settings that is about these parameters."""
    groups = [group | {"params": [n for n in group["params"] if n in held]} for group in saved["groups"]]
    states = {key: {n: state for n, state in saved[key].items() if n in held} for key in _BY_PARAMETER}
    return {"kind": saved["kind"], "groups": groups, **states}


def empty(model: Shards, optimizer: Optimizer, saved: Mapping[str, Any]) -> ShardedState:
    """Returns DTensors under the present plan to load the state into, for the parameters that had any."""
    if saved["kind"] != type(optimizer).__name__:
        raise InputError(f"it holds the state of {saved['kind']}, not of {type(optimizer).__name__}")
    groups = enumerate(_group_names(model, optimizer))  # one made before parallelize has other stages' too
    ours = {name: n for n, group in groups for name in group if model.is_held(name)}
    theirs = {name: n for n, group in enumerate(saved["groups"]) for name in group["params"]}
    for name in (*ours, *theirs):
        if ours.get(name) != theirs.get(name):
            then, now = (f"group {side[name]}" if name in side else "no group" for side in (theirs, ours))
            raise InputError(f"'{name}' was in {then} of the optimizer, and is now in {now}")
    if len(saved["groups"]) != len(optimizer.param_groups):
        raise InputError(
            f"the optimizer had {len(saved['groups'])} groups, and has {len(optimizer.param_groups)}"
        )

    def blank(parameter: DTensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if shape == tuple(parameter.shape):
            return torch.empty_like(parameter.detach(), dtype=dtype)
        return replicated(torch.empty(shape, dtype=dtype, device=parameter.device), parameter.device_mesh)

    return {
        name: {key: blank(model.parameters[name], *kind) for key, kind in entries.items()}
        for name, entries in saved["shards"].items()
    }


def restore(model: Shards, optimizer: Optimizer, saved: Mapping[str, Any], shards: ShardedState) -> None:
    groups = _group_names(model, optimizer)
    index = {name: number for number, name in enumerate(name for group in groups for name in group)}
    settings = [
        {key: value for key, value in group.items() if key != "param_names"}
        | {"params": [index[n] for n in names]}
        for group, names in zip(saved["groups"], groups, strict=True)
    ]
    state = {index[name]: saved["plain"][name] | shards[name] for name in shards}
    optimizer.load_state_dict({"state": state, "param_groups": settings})


def _group_names(model: Shards, optimizer: Optimizer) -> list[list[str]]:
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"The optimizer must be a torch.optim.Optimizer, not a {type(optimizer).__name__}.")
    names = {id(parameter): name for name, parameter in model.parameters.items()}
    if any(id(parameter) not in names for group in optimizer.param_groups for parameter in group["params"]):
        raise InputError("The optimizer has a parameter that is not the model's.")
    return [[names[id(parameter)] for parameter in group["params"]] for group in optimizer.param_groups]
