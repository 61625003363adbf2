"""A plan in the words that training engineers use."""

from collections import Counter
from collections.abc import Container
from enum import Enum, StrEnum, auto
from itertools import groupby
from typing import NamedTuple

from shardplan.cluster import Mesh
from shardplan.graph.ops.experts_op import UP
from shardplan.pricing.routes import Routes


class Technique(StrEnum):
    """What the chosen layouts amount to along one axis. The values are its words in a summary."""

    DDP = "data parallel"
    ZERO_1 = "ZeRO-1"
    ZERO_2 = "ZeRO-2"
    FSDP = "FSDP"
    TP = "tensor parallel"
    TP_SP = "tensor and sequence parallel"
    CP = "context parallel"
    ULYSSES = "Ulysses sequence parallel"
    SP = "sequence parallel"
    REPEATED = "replicated compute"
    NOTHING = "replicated"


class AxisUse(NamedTuple):
    technique: Technique
    weights: Technique | None = None
    """How a model axis shards the weights, if it splits none of their features."""
    is_ring: bool = False
    """Attention passes its keys and values round the axis."""

    def __str__(self) -> str:
        name = f"{self.technique} (ring attention)" if self.is_ring else self.technique.value
        return f"{name} with {self.weights}" if self.weights else name


class _Split(Enum):
    SAMPLES = auto()
    SEQUENCE = auto()
    FEATURES = auto()
    NOTHING = auto()


_BY_ZERO_STAGE = {1: Technique.ZERO_1, 2: Technique.ZERO_2, 3: Technique.FSDP}
_NOTABLE_SHARE = 0.1


def summary(routes: Routes) -> str:
    """Such as `FSDP over 8 nodes, tensor and sequence parallel over 8 GPUs`."""
    mesh = routes.config.mesh
    live = [axis for axis, size in enumerate(mesh.shape) if size > 1]
    phrases = []
    for (main, rest), axes in groupby(live, lambda axis: _mixture(routes, axis)):
        phrases.append(f"{main} over {_group_name(mesh, tuple(axes))}{rest}")
    if splitting := expert_axes(routes):
        phrases.append(f"experts split over {_group_name(mesh, splitting)}")
    if splitting := _table_axes(routes):
        phrases.append(f"tables split over {_group_name(mesh, splitting)}")
    if pipeline := routes.config.pipeline:
        chunks = f" of {pipeline.interleave} chunks" * (pipeline.interleave > 1)
        within = f", each {phrases[0]}" if phrases else ""
        phrases[:1] = [f"{pipeline.stages} pipeline stages{chunks}{within}"]
    text = ", ".join(phrases) or "one device"
    return text[0].upper() + text[1:]


def axis_uses(routes: Routes, axis: int) -> list[tuple[AxisUse, float]]:
    """The ways in which an axis is used, commonest first, each with its share."""
    amounts = _data_uses(routes, axis) if axis in routes.config.data_axes else _model_uses(routes, axis)
    shares = [(use, amount / max(amounts.total(), 1)) for use, amount in amounts.most_common()]
    return shares or [(AxisUse(Technique.NOTHING), 1)]


def expert_axes(routes: Routes) -> tuple[int, ...]:
    """The axes over which most layers give each device only some of their experts."""
    found: Counter[tuple[int, ...]] = Counter()
    for index, copies in _decisions(routes):
        if routes.analysis.nodes[index].kind == "experts":
            found[routes.sharding.strategy(index).input(UP).dims[0]] += copies
    return max(found, key=found.__getitem__, default=())


def _table_axes(routes: Routes) -> tuple[int, ...]:
    """The axes that split most elements of the tables that are never gathered."""
    workload, found = routes.config.workload, Counter[tuple[int, ...]]()
    for index in filter(routes.analysis.is_parameter, sorted(workload.table_nodes)):
        found[tuple(sorted(routes.sharding.storage(index).layout.sharded))] += workload.elements(index)
    return max(found, key=found.__getitem__, default=())


def _group_name(mesh: Mesh, axes: tuple[int, ...]) -> str:
    """`8 nodes` if the group has one device in each, else `64 GPUs`."""
    levels = {name for axis in axes for name in mesh.level_names(axis)}
    device = mesh.cluster.device.name
    plain = "processes" if device == "cpu" else "devices" if device == "custom" else "GPUs"
    outer = [level.name for level in mesh.cluster.levels[:-1]]
    return f"{mesh.size(axes):,} {next(iter(levels)) if len(levels) == 1 and levels <= set(outer) else plain}"


def _mixture(routes: Routes, axis: int) -> tuple[AxisUse, str]:
    """An axis's main use, and a note on its other notable ones."""
    (main, _), *others = axis_uses(routes, axis)
    notes = [f"{share:.0%} {use}" for use, share in others if share > _NOTABLE_SHARE]
    return main, f" ({', '.join(notes)})" if notes else ""


def _data_uses(routes: Routes, axis: int, among: Container[int] | None = None) -> Counter[AxisUse]:
    """The elements of the weights that are stored in each way, but for those of experts that the axis splits."""
    amounts: Counter[AxisUse] = Counter()
    analysis, split = routes.analysis, axis in expert_axes(routes)
    for index, copies in _decisions(routes):
        if (among is not None and index not in among) or index in routes.config.workload.table_nodes:
            continue
        is_split_expert = split and len(analysis.nodes[index].shape) == 3
        if analysis.is_parameter(index) and analysis.readers[index] and not is_split_expert:
            storage = routes.sharding.storage(index)
            technique = _BY_ZERO_STAGE[storage.zero] if axis in storage.layout.sharded else Technique.DDP
            amounts[AxisUse(technique)] += copies * routes.config.workload.elements(index)
    return amounts


def _usual_storage(routes: Routes, axis: int, among: Container[int] | None = None) -> Technique:
    return next((use.technique for use, _ in _data_uses(routes, axis, among).most_common(1)), Technique.DDP)


def _data_parallel_operands(routes: Routes, axis: int) -> set[int]:
    """What the operators that split their samples read. A tensor-parallel layer's weight says nothing of FSDP."""
    analysis, structure = routes.analysis, routes.structure
    return {
        structure.decisions[structure.decision_of[analysis.roots[source]]]
        for index in structure.decisions
        if not analysis.nodes[index].is_source and routes.splits_samples(index, axis)
        for source in analysis.sources[index]
    }


def _decisions(routes: Routes) -> list[tuple[int, int]]:
    """The first node of each decision node, in the graph's order, and the number of its copies."""
    return sorted(zip(routes.structure.decisions, routes.structure.copies, strict=True))


def _model_uses(routes: Routes, axis: int) -> Counter[AxisUse]:
    """The FLOPs of the matmuls that are split in each way."""
    analysis, prices = routes.analysis, routes.prices
    splits: dict[str, Counter[_Split]] = {kind: Counter() for kind in ("matmul", "attention", "memory")}
    for index, copies in _decisions(routes):
        row, facts = analysis.rows[index], analysis.facts[index]
        if row.kernel == "view" or analysis.nodes[index].is_source or facts.is_table or facts.is_weight:
            continue
        if row.is_routed and axis in routes.sharding.strategy(index).routing_axes:
            continue  # the summary has a phrase of its own for that
        if row.kernel != "memory" or not facts.is_inner:
            work = int(row.flops(prices.call(index))) or row.moved_bytes(prices.call(index))
            splits[row.kernel][_split(routes, index, axis)] += copies * work
    products, attention, pointwise = (max(c, key=c.__getitem__, default=None) for c in splits.values())
    by_attention = {_Split.FEATURES: Technique.ULYSSES, _Split.SEQUENCE: Technique.CP, None: Technique.SP}
    stored = _usual_storage(routes, axis)
    techniques = {
        _Split.SAMPLES: _usual_storage(routes, axis, _data_parallel_operands(routes, axis)),
        _Split.FEATURES: Technique.TP_SP if pointwise is _Split.SEQUENCE else Technique.TP,
        _Split.SEQUENCE: by_attention.get(attention, Technique.SP),
        _Split.NOTHING: Technique.REPEATED,
    }
    amounts = Counter({AxisUse(techniques[split]): amount for split, amount in splits["matmul"].items()})
    if products in (_Split.SEQUENCE, _Split.NOTHING) and stored is not Technique.DDP:
        amounts[AxisUse(techniques[products], stored)] = amounts.pop(AxisUse(techniques[products]))
    if _is_ring(routes, axis):
        return Counter({use._replace(is_ring=use.technique is Technique.CP): n for use, n in amounts.items()})
    return amounts


def _is_ring(routes: Routes, axis: int) -> bool:
    """Whether any layer's attention is a ring over this axis. One with a window, say, gathers its keys instead."""
    attention = (i for i in routes.structure.decisions if routes.analysis.rows[i].kernel == "attention")
    return any(axis in routes.sharding.strategy(index).routing_axes for index in attention)


def _split(routes: Routes, index: int, axis: int) -> _Split:
    if routes.splits_samples(index, axis):
        return _Split.SAMPLES
    factor = routes.sharding.strategy(index).split(axis)
    if factor in routes.analysis.facts[index].sequence_factors(routes.prices.factoring(index)):
        return _Split.SEQUENCE
    return _Split.FEATURES if factor else _Split.NOTHING
