"""An optimizer's state by parameter names, which are the same under every plan."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from shardplan.errors import InputError
from shardplan.runtime.module.parallelized import runner_of
from shardplan.runtime.parameters.dtensors import replicated
from shardplan.runtime.parameters.sharded_parameter import shard_state

Shards = dict[str, dict[str, Tensor]]
"""For each parameter, the DTensors of its state."""
_LISTS = ("params", "param_names")


def split_state(model: torch.nn.Module, optimizer: Optimizer) -> tuple[Shards, dict[str, Any]]:
    """What is spread over the ranks, and what all of them hold alike."""
    shard_state(optimizer)
    groups, state = _group_names(model, optimizer), optimizer.state_dict()
    names = [name for group in groups for name in group]
    held = dict(model.named_parameters())
    shards: Shards = {}
    plain: dict[str, dict[str, Any]] = {}
    for index, entries in state["state"].items():
        if (name := names[index]) not in held:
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
        "shards": {
            name: {key: (tuple(t.shape), t.dtype) for key, t in its.items()} for name, its in shards.items()
        },
    }
    return shards, pytree.tree_map_only(Tensor, Tensor.cpu, settings)


def joined_settings(stages: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The stages' parts from `split_state` as one optimizer's, so that a save does not depend on the stages."""

    def shared(part: Mapping[str, Any] | None) -> Any:
        if part is None:
            return None
        groups = [
            {key: value for key, value in group.items() if key not in _LISTS} for group in part["groups"]
        ]
        return part["kind"], pytree.tree_map_only(Tensor, Tensor.tolist, groups)

    if len(stages) == 1:
        return dict(stages[0])
    if odd := next((stage for stage, part in enumerate(stages) if shared(part) != shared(stages[0])), None):
        raise InputError(
            f"The optimizers of stages 0 and {odd} differ in their class, groups or settings. "
            "Give every stage the same groups, even where one is empty, as in [{'params': []}]."
        )
    kind, settings = stages[0]["kind"], stages[0]["groups"]
    names = [
        dict.fromkeys(n for part in stages for n in part["groups"][at]["params"])
        for at in range(len(settings))
    ]
    return {
        "kind": kind,
        "groups": [group | {"params": list(its)} for group, its in zip(settings, names, strict=True)],
        **{
            key: {n: state for part in stages for n, state in part[key].items()}
            for key in ("plain", "shards")
        },
    }


def stage_settings(saved: Mapping[str, Any], held: Collection[str]) -> dict[str, Any]:
    """The part of a save that is about these parameters."""
    return {
        "kind": saved["kind"],
        "groups": [
            group | {"params": [n for n in group["params"] if n in held]} for group in saved["groups"]
        ],
        **{key: {n: state for n, state in saved[key].items() if n in held} for key in ("plain", "shards")},
    }


def empty_shards(model: torch.nn.Module, optimizer: Optimizer, saved: Mapping[str, Any]) -> Shards:
    """Room for the saved state under the present plan. Only parameters that had some get any."""
    if saved["kind"] != type(optimizer).__name__:
        raise InputError(f"it holds the state of {saved['kind']}, not of {type(optimizer).__name__}")
    parameters: dict[str, Any] = dict(model.named_parameters())
    groups = enumerate(_group_names(model, optimizer))  # one made before parallelize has other stages' too
    ours = {name: n for n, group in groups for name in group if name in parameters}
    theirs = {name: n for n, group in enumerate(saved["groups"]) for name in group["params"]}
    for name in (*ours, *theirs):
        if ours.get(name) != theirs.get(name):
            then, now = (f"group {side[name]}" if name in side else "no group" for side in (theirs, ours))
            raise InputError(f"'{name}' was in {then} of the optimizer, and is now in {now}")
    if len(saved["groups"]) != len(optimizer.param_groups):
        raise InputError(
            f"the optimizer had {len(saved['groups'])} groups, and has {len(optimizer.param_groups)}"
        )

    def room(parameter: DTensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if shape == tuple(parameter.shape):
            return torch.empty_like(parameter.detach(), dtype=dtype)
        mesh, whole = parameter.device_mesh, torch.empty(shape, dtype=dtype, device=parameter.device)
        return replicated(whole, mesh)

    return {
        name: {key: room(parameters[name], *kind) for key, kind in entries.items()}
        for name, entries in saved["shards"].items()
    }


def restore_state(
    model: torch.nn.Module, optimizer: Optimizer, saved: Mapping[str, Any], shards: Shards
) -> None:
    groups = _group_names(model, optimizer)
    index = {name: number for number, name in enumerate(name for group in groups for name in group)}
    settings = [
        {key: value for key, value in group.items() if key != "param_names"}
        | {"params": [index[n] for n in names]}
        for group, names in zip(saved["groups"], groups, strict=True)
    ]
    state = {index[name]: saved["plain"][name] | shards[name] for name in shards}
    optimizer.load_state_dict({"state": state, "param_groups": settings})


def _group_names(model: torch.nn.Module, optimizer: Optimizer) -> list[list[str]]:
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"The optimizer must be a torch.optim.Optimizer, not a {type(optimizer).__name__}.")
    names = {id(parameter): name for name, parameter in runner_of(model, "save").shards.parameters.items()}
    if any(id(parameter) not in names for group in optimizer.param_groups for parameter in group["params"]):
        raise InputError("The optimizer has a parameter that is not the model's.")
    return [[names[id(parameter)] for parameter in group["params"]] for group in optimizer.param_groups]
