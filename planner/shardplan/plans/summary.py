"""A plan in the words that training engineers use."""

from collections import Counter
from itertools import groupby

from shardplan.cluster import Mesh
from shardplan.graph.ops.experts_op import UP
from shardplan.pricing.routes import Routes
from shardplan.sharding.config import STAGES
from shardplan.sharding.recipe import Recipe, degrees_of
from shardplan.sharding.strategy import Strategy

_STAGES = {3: "FSDP", 2: "ZeRO-2", 1: "ZeRO-1"}
_REPLICATED = "data parallel"
_RECIPE_ROLES: dict[str, tuple[str, dict[str, int]]] = {
    _REPLICATED: ("replicate", {}),
    **{name: ("shard", {"zero": zero}) for zero, name in _STAGES.items()},
    "tensor parallel": ("tp", {}),
    "tensor and sequence parallel": ("tp", {"sp": 1}),
    "context parallel": ("cp", {}),
    "Ulysses sequence parallel": ("ulysses", {}),
}
_NOTABLE_SHARE = 0.1


def summary(routes: Routes) -> str:
    """Such as `FSDP over 8 nodes, tensor and sequence parallel over 8 GPUs`."""
    mesh = routes.config.mesh
    live = [axis for axis, size in enumerate(mesh.shape) if size > 1]
    roles = {axis: _mixture(_role(routes, axis)) for axis in live}
    phrases = []
    for (main, rest), axes in groupby(live, roles.__getitem__):
        phrases.append(f"{main} over {group_name(mesh, tuple(axes))}{rest}")
    if splitting := _expert_axes(routes):
        phrases.append(f"experts split over {group_name(mesh, splitting)}")
    if pipeline := routes.config.pipeline:
        chunks = f" of {pipeline.interleave} chunks" * (pipeline.interleave > 1)
        phrases[:1] = [
            f"{pipeline.stages} pipeline stages{chunks}" + "".join(f", each {p}" for p in phrases[:1])
        ]
    text = ", ".join(phrases) or "one device"
    return text[0].upper() + text[1:]


def nearest_recipe(routes: Routes) -> tuple[tuple[str, ...], Recipe] | None:
    """The role that each axis mostly plays, and the recipe of those roles."""
    mesh, dispatching = routes.config.mesh, _expert_axes(routes)
    roles = []
    settings: dict[str, int] = {}
    for axis, size in enumerate(mesh.shape):
        name = _mixture(_role(routes, axis))[0].partition(" with ")[0] if size > 1 else _REPLICATED
        if name not in _RECIPE_ROLES:
            return None
        expert = axis in dispatching and axis in routes.config.data_axes
        roles.append(
            STAGES if routes.config.roles[axis] == STAGES else _RECIPE_ROLES[name][0] + "_ep" * expert
        )
        settings |= _RECIPE_ROLES[name][1]
    return tuple(roles), Recipe(**degrees_of(roles, mesh.full_shape), **settings)


def _expert_axes(routes: Routes) -> tuple[int, ...]:
    """The axes over which most layers give each device only some of their experts."""
    found: Counter[tuple[int, ...]] = Counter()
    for index, copies in _decisions(routes):
        if routes.analysis.nodes[index].kind == "experts":
            found[routes.sharding.strategy(index).input(UP).dims[0]] += copies
    return max(found, key=found.__getitem__, default=())


def group_name(mesh: Mesh, axes: tuple[int, ...]) -> str:
    """`8 nodes` if the group has one device in each, else `64 GPUs`."""
    levels = {name for axis in axes for name in mesh.level_names(axis)}
    device = mesh.cluster.device.name
    plain = "processes" if device == "cpu" else "devices" if device == "custom" else "GPUs"
    outer = [level.name for level in mesh.cluster.levels[:-1]]
    return f"{mesh.size(axes):,} {next(iter(levels)) if len(levels) == 1 and levels <= set(outer) else plain}"


def axis_names(roles: tuple[str, ...]) -> list[str]:
    return [f"{role}{axis}" if roles.count(role) > 1 else role for axis, role in enumerate(roles)]


def _mixture(shares: Counter[str]) -> tuple[str, str]:
    (main, _), *others = shares.most_common() or [("replicated", 1)]
    total = shares.total()
    notes = [f"{amount / total:.0%} {name}" for name, amount in others if amount > _NOTABLE_SHARE * total]
    return main, f" ({', '.join(notes)})" if notes else ""


def _role(routes: Routes, axis: int) -> Counter[str]:
    return _data_role(routes, axis) if axis in routes.config.data_axes else _model_role(routes, axis)


def _data_role(routes: Routes, axis: int) -> Counter[str]:
    """By the weights held in each way, but for those of experts that the axis splits."""
    shares: Counter[str] = Counter()
    analysis, split = routes.analysis, axis in _expert_axes(routes)
    for index, copies in _decisions(routes):
        if (
            analysis.is_parameter(index)
            and analysis.readers[index]
            and not (split and len(analysis.nodes[index].shape) == 3)
        ):
            storage = routes.sharding.storage(index)
            name = _STAGES[storage.zero] if axis in storage.layout.sharded else _REPLICATED
            shares[name] += copies * routes.config.workload.elements(index)
    return shares


def _decisions(routes: Routes) -> list[tuple[int, int]]:
    """The first node of each decision node, in the graph's order, and the number of its copies."""
    return sorted(zip(routes.structure.decisions, routes.structure.copies, strict=True))


def _model_role(routes: Routes, axis: int) -> Counter[str]:
    """By the products' work done in each way."""
    analysis, prices = routes.analysis, routes.prices
    splits: dict[str, Counter[str]] = {kind: Counter() for kind in ("matmul", "attention", "memory")}
    for index, copies in _decisions(routes):
        row, facts = analysis.rows[index], analysis.facts[index]
        if (
            row.kernel == "view"
            or analysis.nodes[index].is_source
            or facts.is_table
            or facts.is_weight
            or (row.kernel == "memory" and facts.is_inner)
        ):
            continue
        call = prices.call(index)
        split = _split(routes, index, routes.sharding.strategy(index), axis)
        splits[row.kernel][split] += copies * (int(row.flops(call)) or row.moved_bytes(call))
    mostly = {kind: max(found, key=found.__getitem__, default="") for kind, found in splits.items()}
    names = {
        "features": "tensor and sequence parallel" if mostly["memory"] == "sequence" else "tensor parallel",
        "sequence": {"features": "Ulysses sequence parallel", "sequence": "context parallel"}.get(
            mostly["attention"], "sequence parallel"
        ),
        "nothing": "replicated compute",
    }
    shares = Counter({names[split]: amount for split, amount in splits["matmul"].items()})
    held = _data_role(routes, axis).most_common(1)
    if mostly["matmul"] in ("sequence", "nothing") and held and held[0][0] != _REPLICATED:
        shares[f"{names[mostly['matmul']]} with {held[0][0]}"] = shares.pop(names[mostly["matmul"]])
    return shares


def _split(routes: Routes, index: int, strategy: Strategy, axis: int) -> str:
    factoring = routes.prices.factoring(index)
    if strategy.split(axis) in routes.analysis.facts[index].sequence_factors(factoring):
        return "sequence"
    return "features" if strategy.split(axis) else "nothing"
