"""A graph with everything about it that does not depend on the mesh."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property

from shardplan.graph.analysis.denoising import is_per_sample
from shardplan.graph.analysis.dimensions import Marks, batch_dims, marked_factors, sequence_dims
from shardplan.graph.analysis.fanout import with_fan_outs
from shardplan.graph.analysis.narrow_products import narrow_products
from shardplan.graph.dtypes import DIFFERENTIABLE
from shardplan.graph.garbage import seldom_collected
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import reachable
from shardplan.graph.ops.factors import Factoring
from shardplan.graph.ops.operators import Operator, factoring_of, operator_of
from shardplan.graph.ops.work import OUTPUT
from shardplan.graph.passes.lora import adapter_nodes
from shardplan.graph.sizes import bind_shape


@dataclass(frozen=True, slots=True)
class Facts:
    """What is known of one node. Nodes with equal facts have the same strategies, at the same costs."""

    signature: int
    """Equal for nodes with the same operator, attributes, shapes and types."""
    needs_gradient: bool
    operand_gradients: tuple[bool, ...]
    saved: tuple[int, ...]
    """The operands that backward needs."""
    saves_output: bool
    is_table: bool
    """It comes from no weight and no floating-point input, so every device makes its own."""
    is_weight: bool
    """It comes from parameters and no input, like a transposed weight."""
    weight_operands: tuple[bool, ...]
    batch: tuple[Marks, ...]
    """The dimensions that carry the batch, in each operand and, last, in the result."""
    sequence: tuple[Marks, ...]
    is_inner: bool
    """It lies between a pair of products, where Megatron's tensor parallelism keeps features split."""
    is_adapter: bool = False
    """It is part of a LoRA adapter, which a recipe leaves free to follow its layer."""
    is_narrow: bool = False
    """It is a product that is no part of a pair, such as a router."""

    def batch_factors(self, factoring: Factoring) -> list[str]:
        return marked_factors(factoring, self.batch[:-1], self.batch[-1])

    def sequence_factors(self, factoring: Factoring) -> list[str]:
        return marked_factors(factoring, self.sequence[:-1], self.sequence[-1])


class AnalyzedGraph:
    """Nodes are known by their position in `nodes`."""

    @seldom_collected()
    def __init__(self, graph: Graph) -> None:
        self._connect(with_fan_outs(graph))
        self._signatures, self.factorings, self.rows = self._factored()
        self.roots = self._roots()
        """For each node, the one whose memory it is a view of."""
        self.facts = self._facts()
        """Equal facts are one object."""

    def _connect(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, graph.nodes
        self.index = {node.name: index for index, node in enumerate(self.nodes)}
        self.operands = [
            tuple([None if name is None else self.index[name] for name in node.inputs]) for node in self.nodes
        ]
        self.sources = [[source for source in sources if source is not None] for sources in self.operands]
        """The operands that are given."""
        self.parameters = [index for index, node in enumerate(self.nodes) if node.op == "parameter"]
        self.operators = [index for index, node in enumerate(self.nodes) if not node.is_source]
        self.readers: list[list[tuple[int, int]]] = [[] for _ in self.nodes]
        """For each node, the nodes that read it, and as which operand."""
        for index in range(len(self.nodes)):
            for slot, source in self.edges(index):
                self.readers[source].append((index, slot))

    def _roots(self) -> list[int]:
        roots: list[int] = []
        for index, row in enumerate(self.rows):
            roots.append(roots[self.sources[index][0]] if row.kernel == "view" else index)
        return roots

    def edges(self, index: int) -> list[tuple[int, int]]:
        """The slot and the source of each operand."""
        return [(slot, source) for slot, source in enumerate(self.operands[index]) if source is not None]

    def is_parameter(self, index: int) -> bool:
        return self.nodes[index].op == "parameter"

    @cached_property
    def example_batch(self) -> int:
        shapes = (bind_shape(node.shape, self.graph.symbols) for node in self.graph.sources("input"))
        return self.graph.symbols.get("batch") or next((shape[0] for shape in shapes if shape), 1)

    def _factored(self) -> tuple[list[int], list[Factoring], list[Operator]]:
        # A batch of one would look like a dimension that is broadcast.
        sizes = {name: max(size, 2) for name, size in self.graph.symbols.items()}
        types: dict[Hashable, int] = {}
        type_of = [types.setdefault((node.shape, node.dtype), len(types)) for node in self.nodes]
        known: dict[Hashable, int] = {}
        signatures, factorings, rows = [], [], list[Operator]()
        for node, own, sources in zip(self.nodes, type_of, self.operands, strict=True):
            operands = tuple([None if source is None else type_of[source] for source in sources])
            signatures.append(known.setdefault((node.op, own, operands, *node.attrs.items()), len(known)))
            if len(rows) < len(known):
                rows.append(operator_of(node))
                factorings.append(factoring_of(node, self.graph.call(node, sizes)))
        return signatures, [factorings[s] for s in signatures], [rows[s] for s in signatures]

    def _facts(self) -> list[Facts]:
        varying = self.graph.varying()
        from_inputs = self.graph.downstream(lambda node: node.op == "input" or str in map(type, node.shape))
        weights = [node.name in varying and node.name not in from_inputs for node in self.nodes]
        gradients = self._gradients()
        batch = batch_dims(self.nodes, self.operands, self.factorings, self.example_batch)
        sequence = sequence_dims(self.nodes, self.operands, self.factorings, batch)
        adapters = set(adapter_nodes(self.graph))
        inner, narrow = self._inner(weights, adapters, sequence)
        none: Marks = frozenset()

        def facts_of(index: int) -> Facts:
            sources = self.operands[index]
            needs = tuple(gradients[index] and source is not None and gradients[source] for source in sources)
            saved = self.rows[index].saves(needs) if any(needs) else ()
            tensors = (*sources, index)
            return Facts(
                self._signatures[index],
                gradients[index],
                needs,
                tuple(slot for slot in saved if slot != OUTPUT and sources[slot] is not None),
                OUTPUT in saved,
                self.nodes[index].name not in varying,
                weights[index],
                tuple(source is not None and weights[source] for source in sources),
                tuple(none if tensor is None else batch[tensor] for tensor in tensors),
                tuple(none if tensor is None else sequence[tensor] for tensor in tensors),
                inner[index],
                self.nodes[index].name in adapters,
                index in narrow,
            )

        traits = list(zip(gradients, weights, batch, sequence, strict=True))
        known: dict[Hashable, Facts] = {}
        distinct: dict[Facts, Facts] = {}
        facts = []
        for index, (node, sources) in enumerate(zip(self.nodes, self.sources, strict=True)):
            roles = node.name in varying, node.name in adapters, inner[index], index in narrow
            key = self._signatures[index], *roles, *[traits[tensor] for tensor in (*sources, index)]
            if (found := known.get(key)) is None:
                found = facts_of(index)
                found = known[key] = distinct.setdefault(found, found)
            facts.append(found)
        return facts

    def _gradients(self) -> list[bool]:
        """A node needs a gradient if it lies between a trained parameter and the loss or a differentiable output."""
        graph = self.graph
        reached = graph.downstream(
            lambda node: node.is_trained, lambda node: node.kind != "detach" and node.dtype in DIFFERENTIABLE
        )
        ends = {graph.loss, *(graph.outputs[place] for place in graph.origin.get("differentiable", ()))}
        needed = reachable(ends & reached, lambda name: reached.intersection(graph.by_name[name].inputs))
        return [node.name in needed for node in self.nodes]

    def _inner(
        self, weights: list[bool], adapters: set[str], sequence: list[Marks]
    ) -> tuple[list[bool], set[int]]:
        """Products with a weight alternate: one enters the inner region, and the next leaves it.

        Experts are a pair in themselves. The set has the narrow products, which do neither.
        """
        weight_of = {
            index: self.roots[source]
            for index in self.operators
            if self.rows[index].kernel == "matmul" and self.nodes[index].name not in adapters
            for source in self.sources[index][::-1]
            if weights[source]
        }
        narrow, broadcasts = narrow_products(self.nodes, self.rows, self.operands, weight_of)
        inner: list[bool] = []
        for index, node in enumerate(self.nodes):
            sources = self.sources[index]
            within = any(map(inner.__getitem__, sources)) or index in broadcasts
            if within and node.kind in ("add", "mul"):
                within = any(
                    inner[s] and not is_per_sample(self.nodes[s], node, sequence[index]) for s in sources
                )
            if node.name in adapters:
                within = node.kind == "add" and inner[sources[0]]
            elif index in weight_of and not (within and _has_groups(self.factorings[index])):
                if within:
                    narrow.discard(index)
                within = not (within or index in narrow or self.rows[index].is_routed)
            elif node.kind in ("add", "cat"):  # joining the residual stream
                within &= all(inner[s] or weights[s] or self.nodes[s].shape != node.shape for s in sources)
            elif node.kind == "layer_norm":
                within &= len(node.shape) > 3
            inner.append(within and not weights[index])
        return inner, narrow


def _has_groups(product: Factoring) -> bool:
    """Whether its input, its weight and its result share a factor, so that split features can pass through it."""
    tensors = [
        {factor for dim in dims for factor in dim} for dims in (*product.operands, product.result) if dims
    ]
    return bool(set.intersection(*tensors))


def with_sizes(graph: Graph, **sizes: int | None) -> Mapping[str, int]:
    """The graph's example sizes, with these in place of those that it has as symbols."""
    return {name: sizes.get(name) or size for name, size in graph.symbols.items()}
