"""One training step of one model: the graph as it will run, with the batch, precision and optimizer settled."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache, partial

from shardplan.costs.launcher_profiles import OWN, LauncherProfile, profile_of
from shardplan.costs.number_formats import required_format, unquantized
from shardplan.errors import InputError, suggestion
from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph, with_sizes
from shardplan.graph.analysis.bag_tables import bag_tables, settled_lookups, sparse_tables
from shardplan.graph.analysis.chunks import Seams
from shardplan.graph.analysis.denoising import PROMPTING, denoised_tokens
from shardplan.graph.analysis.expert_weights import ExpertDims, expert_dims
from shardplan.graph.analysis.pooling import Pooling, pooling
from shardplan.graph.analysis.structure import Structure, layer_of, structure
from shardplan.graph.dtypes import HALF, ITEMSIZE
from shardplan.graph.graph import Graph
from shardplan.graph.lora_settings import Lora
from shardplan.graph.nodes import Node
from shardplan.graph.ops.bag_op import id_count
from shardplan.graph.ops.experts_op import expert_counts
from shardplan.graph.ops.visibility import DOCUMENT_LENGTH
from shardplan.graph.passes.fusion import Chains, LossKernel, with_fusion, with_megatrons_savings
from shardplan.graph.passes.lora import with_lora
from shardplan.graph.passes.modes import for_inference
from shardplan.graph.passes.packing import with_document_length
from shardplan.graph.passes.precision import at_precision
from shardplan.graph.passes.simplify import simplify
from shardplan.graph.quantization import with_quantization
from shardplan.graph.sizes import bind_shape
from shardplan.inputs.token_counts import samples_in
from shardplan.resharding import Layout
from shardplan.sharding.caching import CacheOwner
from shardplan.sharding.options import MAX_BATCH, Options
from shardplan.sharding.recompute import Recompute, Replays, replays
from shardplan.sharding.sample import Sample, spell_sample


@dataclass(frozen=True, eq=False)
class Workload(CacheOwner):
    analysis: AnalyzedGraph
    structure: Structure
    options: Options
    batch: int
    seq: int | None
    pins: dict[str, tuple[str, str]]
    """For each pinned parameter, the glob that matched it and the layout as written."""
    profile: LauncherProfile = OWN

    @property
    def graph(self) -> Graph:
        return self.analysis.graph

    @cached_property
    def pooling(self) -> Pooling:
        """With `--micro-batch`, or for a launcher, each micro-batch balances its own tokens."""
        return pooling(self.analysis, may_count=not (self.options.micro_batch or self.has_launcher))

    @property
    def has_launcher(self) -> bool:
        """Also where only a launcher's kernels are kept, and not its limits."""
        return bool(self.options.launcher or self.profile.name)

    @cached_property
    def seams(self) -> Seams:
        return Seams(self.analysis, self.structure)

    @cached_property
    def replays(self) -> Callable[[Recompute], Replays]:
        of_model = partial(replays, self.analysis, self.structure.blocks)
        return lru_cache(maxsize=32)(partial(of_model, by_modules=self.profile.recomputes_modules))

    @cached_property
    def expert_counts(self) -> list[int]:
        return expert_counts(self.analysis.graph)

    @cached_property
    def expert_dims(self) -> dict[int, ExpertDims]:
        return expert_dims(self.analysis)

    @cached_property
    def table_nodes(self) -> frozenset[int]:
        """The tables that are never gathered, with their fan-outs and their lookups. Other launchers gather them."""
        analysis, tables = self.analysis, bag_tables(self.graph) if self.profile.is_own else {}
        lookups = (analysis.index[node.name] for readers in tables.values() for node in readers)
        read = [analysis.index[name] for name in tables]
        return frozenset({*lookups, *read, *(analysis.roots[index] for index in read)})

    @cached_property
    def sparse_shares(self) -> dict[int, float]:
        """By table with a sparse gradient, the most of its rows that a step updates, as a share."""
        graph, sizes, shares = self.graph, self.sizes(self.batch), {}
        for name in sparse_tables(graph):
            ids = sum(id_count(graph.call(node, sizes)) for node in graph.users[name])
            shares[self.analysis.index[name]] = min(ids / max(int(graph.by_name[name].shape[0]), 1), 1.0)
        return shares

    @cached_property
    def tokens_per_sample(self) -> int | None:
        return denoised_tokens(self.graph) or _tokens(self.analysis, self.sizes(self.batch))

    def sizes(self, samples: int) -> dict[str, int]:
        """The graph's symbols for a micro-batch of this many samples."""
        return dict(with_sizes(self.graph, batch=samples, seq=self.seq))

    def pinned(self, index: int, axes: int) -> Layout | None:
        node = self.analysis.nodes[index]
        if node.name not in self.pins:
            return None
        glob, text = self.pins[node.name]
        try:
            layout = Layout.parse(text, len(node.shape), axes)
        except InputError as error:
            raise InputError(f"The pin '{glob}' cannot hold for {node.name}. {error}") from error
        if layout.pending:
            raise InputError(
                f"The pin '{glob}={text}' has a pending reduction, which a stored weight cannot."
            )
        return layout

    def master_itemsize(self, index: int) -> int:
        return ITEMSIZE[master_dtype(self.analysis.nodes[index], self.options.precision)]

    def gradient_itemsize(self, index: int) -> int:
        """Of a gradient as it adds up and travels."""
        return 2 if self.options.has_bf16("gradients") else self.master_itemsize(index)

    def state_itemsize(self, index: int) -> float:
        trained = self.analysis.facts[index].needs_gradient
        itemsize = 2 if self.options.has_bf16("moments") else self.master_itemsize(index)
        return optimizer_itemsize(self.options.optimizer, itemsize) if trained else 0

    @cached_property
    def state_bytes(self) -> int:
        """Weights, gradients and optimizer state of the whole model."""
        return sum(self.state_bytes_of(index) for index in self.analysis.parameters)

    @cached_property
    def gradient_bytes(self) -> int:
        return sum(map(self.gradient_bytes_of, self.analysis.parameters))

    def gradient_bytes_of(self, index: int) -> int:
        """A sparse gradient's bytes depend on the ids, and count as none here."""
        is_dense = self.analysis.facts[index].needs_gradient and index not in self.sparse_shares
        return is_dense * self.elements(index) * self.gradient_itemsize(index)

    def elements(self, index: int) -> int:
        return math.prod(int(dim) for dim in self.analysis.nodes[index].shape)

    def state_bytes_of(self, index: int) -> int:
        itemsize = self.master_itemsize(index) + self.state_itemsize(index)
        return int(self.elements(index) * itemsize) + self.gradient_bytes_of(index)


def optimizer_itemsize(optimizer: str, master_itemsize: int) -> float:
    """Optimizer bytes for each element. Plain SGD has none; 8-bit moments have a scale for each 256."""
    return {"adamw": 2 * master_itemsize, "adamw8bit": 2 * (1 + 4 / 256), "sgd": 0}[optimizer]


def master_dtype(parameter: Node, precision: str) -> str:
    """Under mixed precision a trained weight is stored in float32; a frozen one as it is used."""
    mixed = unquantized(precision) == "bf16-mixed" and parameter.attrs.get("trainable", True)
    return "float32" if mixed and parameter.dtype in HALF else parameter.dtype


def make_workload(
    graph: Graph, options: Options, *, fold: bool = True, fuses_loss: Callable[[Graph], bool] | None = None
) -> Workload:
    """`fuses_loss` decides on the prepared graph, where the options leave that open."""
    if "eager" in graph.origin and options.recompute == "auto":  # an eager call recomputes nothing
        options = options.model_copy(update={"recompute": "none"})
    graph, kernels = prepared(graph, options), asked_for(options)
    if options.fused_loss is None and fuses_loss and fuses_loss(graph):
        kernels.append(KernelName.FUSED_LOSS)
    graph = with_kernels(graph, kernels, profile_of(options.launcher))
    analysis = AnalyzedGraph(graph)
    if not options.inference and not any(analysis.facts[i].needs_gradient for i in analysis.parameters):
        raise InputError(
            f"The loss of {graph.name} ('{graph.loss}', the first single number that it returns) depends on no "
            "trainable parameter, so there is nothing to train. To plan the forward pass alone, use --inference."
        )
    pins: dict[str, tuple[str, str]] = {}
    for glob, layout in options.pins.items():
        pins |= dict.fromkeys(matching_parameters(graph, glob, "pin"), (glob, layout))
    seq = _sequence_length(analysis, options.seq)
    if options.batch_tokens:
        options = _in_samples(
            options, samples_in(options.batch_tokens, denoised_tokens(graph) or seq, graph.name)
        )
    batch = options.batch or analysis.example_batch
    if "batch" not in graph.symbols and batch % analysis.example_batch:
        raise InputError(
            f"The graph of {graph.name} is fixed to passes of {analysis.example_batch} samples, so the batch must be "
            f"a multiple of that, not {batch}."
        )
    folded = structure(analysis, pins, fold=fold)
    return Workload(
        analysis, folded, options, batch, seq, pins, profile_of(options.launcher, options.overlap)
    )


def _in_samples(options: Options, batch: int) -> Options:
    if batch > MAX_BATCH:
        raise InputError(
            f"That many tokens are {batch:,} samples, and the limit for a batch is {MAX_BATCH:,}."
        )
    options.check_micro_batch(batch)
    return options.model_copy(update={"batch": batch, "batch_tokens": None})


def matching_parameters(graph: Graph, glob: str, what: str) -> list[str]:
    """A tied weight answers to each of its names."""
    names = {node.name: node.name for node in graph.sources("parameter")}
    names.update(graph.origin.get("tied") or {})
    found = [name for alias, name in names.items() if alias == glob or fnmatchcase(alias, glob)]
    if not found:
        wider = [g for g in (f"*{glob}", f"{glob}*", f"*{glob}*") if any(fnmatchcase(n, g) for n in names)]
        hint = f" Did you mean '{wider[0]}'?" if wider else suggestion(glob, names)
        examples = f" Names look like '{list(names)[len(names) // 2]}'." if names and not hint else ""
        raise InputError(f"The {what} '{glob}' matches no parameter of {graph.name}.{hint}{examples}")
    return found


def _check_sample(graph: Graph, sample: Sample) -> None:
    """A graph holds only for the sample that it was captured with."""
    captured = graph.origin.get("sample") or {}
    for name, value in sample.given().items():
        asked = " ".join(spell_sample({name: value}))
        if name == "padded":
            if not any("mask" in node.name for node in graph.sources("input")):
                raise InputError(
                    f"{graph.name} was traced with no attention_mask, so {asked} cannot hold for it."
                )
        elif name not in captured and value:
            why = "takes no such input" if "config" in graph.origin else "has its own example inputs"
            if name == "image_size" and "images" in captured:
                why = "is planned without images"
            elif name == DOCUMENT_LENGTH and "config" in graph.origin:
                why = "has no attention that packing makes cheaper"
            raise InputError(f"{graph.name} {why}, so {asked} cannot hold for it.")
        elif name in captured and name != DOCUMENT_LENGTH:
            held = " ".join(spell_sample({name: captured[name]}))
            if asked not in (held, graph.origin.get("asked")):
                raise InputError(f"{graph.name} was captured with {held}. Capture it again for {asked}.")


def prepared(graph: Graph, options: Options) -> Graph:
    _check_sample(graph, options.sample)
    if options.document_length:
        graph = with_document_length(graph, options.document_length)
    if options.lora:
        graph = with_lora(graph, Lora.read(options.lora))
    frozen = {name for glob in options.freeze for name in matching_parameters(graph, glob, "freeze pattern")}
    nodes = []
    for node in graph.nodes:
        if node.name in frozen:
            node = replace(node, attrs={"trainable": False})
        elif node.kind == "scaled_dot_product_attention" and options.attention == "unfused":
            node = replace(node, attrs={**node.attrs, "unfused": True})
        elif node.kind == "experts":
            node = replace(node, attrs={**node.attrs, "imbalance": options.imbalance})
        nodes.append(node)
    graph = replace(graph, nodes=tuple(nodes))
    if not graph.passes:  # written by hand
        graph = simplify(graph)
    if options.inference:
        graph = for_inference(graph)
    graph = at_precision(graph, options.precision)
    return settled_lookups(graph, options.batch, may_be_sparse=profile_of(options.launcher).is_own)


class KernelName(StrEnum):
    """The kernels that a plan may count on, as its `requires` spells them."""

    COMPILE = "compile"
    FUSED_LOSS = "fused-loss"
    FLOAT8 = "float8"
    MXFP8 = "mxfp8"
    NVFP4 = "nvfp4"


def asked_for(options: Options) -> list[str]:
    asked = {KernelName.COMPILE: options.compile, KernelName.FUSED_LOSS: options.fused_loss}
    names = [name.value for name, wanted in asked.items() if wanted]
    return [*names, options.number_format.requirement] if options.number_format else names


def with_kernels(graph: Graph, names: Collection[str], profile: LauncherProfile) -> Graph:
    """Marked with the named kernels, in the form that this launcher has, and with those that it always brings."""
    if number_format := required_format(names):
        graph = with_quantization(
            graph, number_format, by_engine=profile.keeps_quantized, joins=profile.joins_projections
        )
    chains = Chains.FUSED if profile.fused_kernels else Chains.EAGER
    if KernelName.COMPILE in names:
        chains = Chains.COMPILED if profile.is_own else Chains.FUSED
    loss = LossKernel.IN_PLACE if profile.in_place_loss else LossKernel.PLAIN
    if KernelName.FUSED_LOSS in names:
        loss = LossKernel.FUSED if profile.is_own else LossKernel.CHUNKED
    graph = with_fusion(graph, chains=chains, loss=loss, block_of=layer_of)
    return with_megatrons_savings(graph) if profile.fused_kernels else graph


def _sequence_length(analysis: AnalyzedGraph, seq: int | None) -> int | None:
    graph = analysis.graph
    if "seq" in graph.symbols:
        graph.check_sizes(with_sizes(graph, seq=seq))
        return seq or graph.symbols["seq"]
    fixed = _tokens(analysis, graph.symbols)
    if PROMPTING in graph.origin:
        fixed = graph.origin[PROMPTING].get("text_length")
    if seq is not None and seq != fixed:
        cause = f"is fixed to sequences of {fixed}" if fixed else "has no sequence"
        raise InputError(f"The graph of {graph.name} {cause}, so it cannot be planned for a length of {seq}.")
    return fixed


def _tokens(analysis: AnalyzedGraph, sizes: Mapping[str, int]) -> int | None:
    """The length of the first input dimension that the model really treats as a sequence."""
    for node in analysis.graph.sources("input"):
        if dims := analysis.facts[analysis.index[node.name]].sequence[-1]:
            return bind_shape(node.shape, sizes)[min(dims)]
    return None
