"""A run of a model's blocks as a graph of its own, for one stage of a pipeline."""

from bisect import bisect_left
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property

from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph, Facts
from shardplan.graph.analysis.bag_tables import sparse_tables
from shardplan.graph.analysis.fanout import FAN_OUT, RESULT
from shardplan.graph.analysis.structure import Structure, grouped
from shardplan.graph.nodes import Node, reachable
from shardplan.graph.ops.operators import factoring_of, operator_of


class Seams:
    """Where a graph can be cut into pipeline stages. Seam `n` lies before block `n`, and one follows the last."""

    def __init__(self, analysis: AnalyzedGraph, structure: Structure) -> None:
        self.analysis, self.structure, blocks = analysis, structure, structure.blocks
        self.places = [block.start for block in blocks]
        if blocks:
            after = range(blocks[-1].stop, len(analysis.nodes))
            self.places.append(
                next(i for i in after if analysis.nodes[i].op != FAN_OUT or self.is_made_anywhere(i))
            )
        loss = analysis.index[analysis.graph.loss]
        self.updates = {
            index: analysis.sources[index][0]
            for name in analysis.graph.updates.values()
            if (index := analysis.index[name]) != loss
        }
        """The result node of each updated buffer, which stays with the node that makes its value."""

    def is_made_anywhere(self, index: int) -> bool:
        """Whether every stage can make this node itself, as it does positions, masks and views of weights."""
        facts = self.analysis.facts[index]
        return facts.is_table or facts.is_weight or self.analysis.nodes[index].is_source

    @cached_property
    def crossing(self) -> list[list[int]]:
        """For each seam, the activations made before it and read after it."""
        found: list[list[int]] = [[] for _ in self.places]
        for index in self.analysis.operators:
            readers = [reader for reader, _ in self.analysis.readers[index] if reader not in self.updates]
            if readers and not self.is_made_anywhere(index):
                for seam in range(self.segment(index), self.segment(readers[-1])):
                    found[seam].append(index)
        return found

    @cached_property
    def far_read(self) -> dict[int, set[int]]:
        """The parameters that are read in several segments, such as a tied embedding, each with those segments."""
        analysis, segments = self.analysis, dict[int, set[int]]()
        for index in reversed(range(len(analysis.nodes))):
            if analysis.facts[index].is_weight:
                segments[index] = set().union(
                    *(segments.get(reader, {self.segment(reader)}) for reader, _ in analysis.readers[index])
                )
        return {index: segments[index] for index in analysis.parameters if len(segments.get(index, ())) > 1}

    def segment(self, index: int) -> int:
        """How many seams lie before a node."""
        return bisect_left(self.places, index + 1)

    @cached_property
    def obstacle(self) -> str | None:
        """Why there is no place to cut."""
        if len(self.structure.blocks) < 2:
            return "it does not have two or more numbered or repeated layers with weights and three or more operators"
        for name in sorted(sparse_tables(self.analysis.graph)):
            if self.analysis.index[name] in self.far_read:
                return f"several of its layers read '{name}', whose gradient is sparse"
        for target, segments in self._updating.items():
            if len({min(max(segment, 1), len(self.places)) for segment in segments}) > 1:
                return f"it updates '{target}', which several of its layers use"
        return None

    @cached_property
    def _updating(self) -> dict[str, set[int]]:
        """For each buffer that is updated, the segments that read or write it."""
        analysis, found = self.analysis, {}
        for target, name in analysis.graph.updates.items():
            touching = [reader for reader, _ in analysis.readers[analysis.index[target]]]
            touching.append(self.updates.get(analysis.index[name], analysis.index[name]))
            found[target] = set(map(self.segment, touching))
        return found

    @cached_property
    def has_embedding(self) -> bool:
        """Whether what comes before the first block can be a chunk by itself."""
        is_shared = any(0 in segments and len(segments) > 1 for segments in self._updating.values())
        return bool(self.places and self.crossing[0]) and not is_shared

    @property
    def most_chunks(self) -> int:
        """One for each block, one for the head, and perhaps one for the embedding."""
        return len(self.places) + self.has_embedding

    def span(self, blocks: range, *, first: bool, last: bool) -> range:
        """The nodes of a chunk with these blocks."""
        start = self.analysis.operators[0] if first else self.places[blocks.start]
        return range(start, len(self.analysis.nodes) if last else self.places[blocks.stop])

    def likeness(self, blocks: range, *, first: bool, last: bool) -> Hashable:
        """A key that is equal for chunks that cost the same."""
        if first or last:
            return blocks.start, blocks.stop, first, last
        span, decision_of = self.span(blocks, first=False, last=False), self.structure.decision_of
        # Like operators may read parameters that are stored in different ways.
        sources, start = self.analysis.sources, self.analysis.operators[0]
        stored = [source for index in span for source in sources[index] if source < start]
        parts = self.crossing[blocks.start], self.crossing[blocks.stop], span, stored
        return tuple(tuple([decision_of[index] for index in part]) for part in parts)


class Chunk(AnalyzedGraph):
    """The analyzed graph of a run of blocks, with the whole graph's names. All but the last output what they send."""

    def __init__(self, seams: Seams, blocks: range, *, first: bool, last: bool) -> None:
        whole, span = seams.analysis, seams.span(blocks, first=first, last=last)
        arriving = [] if first else seams.crossing[blocks.start]
        leaving = [] if last else seams.crossing[blocks.stop]
        own = sorted(_needed(seams, span, first=first) - set(arriving))
        sources = [index for index in own if whole.nodes[index].is_source]
        self.whole = [*sources, *arriving, *own[len(sources) :], *leaving]
        """For each node, its index in the whole graph; for a sent one, that of the tensor that it sends."""
        self.received = range(len(sources), len(sources) + len(arriving))
        self.sent = range(len(self.whole) - len(leaving), len(self.whole))
        self.is_last = last
        nodes = [self._node(index, whole.nodes[origin]) for index, origin in enumerate(self.whole)]
        names, graph = {node.name for node in nodes}, whole.graph
        outputs = [nodes[i].name for i in self.sent] if not last else [n for n in graph.outputs if n in names]
        loss = graph.loss if last else nodes[-1].name
        updates = {target: name for target, name in graph.updates.items() if name in names}
        self._connect(replace(graph, nodes=tuple(nodes), loss=loss, outputs=tuple(outputs), updates=updates))
        self.rows = [whole.rows[origin] for origin in self.whole]
        self.factorings = [whole.factorings[origin] for origin in self.whole]
        self.facts = [whole.facts[origin] for origin in self.whole]
        sizes = {name: max(size, 2) for name, size in graph.symbols.items()}
        for index in (*self.received, *self.sent):
            node = nodes[index]
            self.rows[index] = operator_of(node)
            self.factorings[index] = factoring_of(node, self.graph.call(node, sizes))
            self.facts[index] = _edge_facts(self.facts[index], -1 - index, len(node.inputs))
        self.roots = self._roots()
        self.structure = self._structure(seams.structure, blocks)

    def is_own(self, index: int) -> bool:
        return index not in self.received and index not in self.sent

    def _node(self, index: int, node: Node) -> Node:
        if index in self.received:
            return Node(node.name, "input", (), node.shape, node.dtype, {}, node.module)
        if index in self.sent:
            return Node(f"{node.name}:sent", RESULT, (node.name,), node.shape, node.dtype)
        return node

    def _structure(self, whole: Structure, blocks: range) -> Structure:
        numbers: dict[int, int] = {}
        decision_of = [
            numbers.setdefault(whole.decision_of[origin] if self.is_own(index) else -1 - index, len(numbers))
            for index, origin in enumerate(self.whole)
        ]

        def place(origin: int) -> int:
            return bisect_left(self.whole, origin, self.received.stop, self.sent.start)

        own = whole.blocks[blocks.start : blocks.stop]
        return grouped(self, decision_of, [range(place(block.start), place(block.stop)) for block in own])


def _needed(seams: Seams, span: range, *, first: bool) -> set[int]:
    """The span's activations and results, and all that they read. Unused parameters go with the first chunk."""
    analysis = seams.analysis
    seen = {analysis.index[name] for name in analysis.graph.results}
    own = {i for i in span if i not in seams.updates and (not seams.is_made_anywhere(i) or i in seen)}
    own.update(index for index, source in seams.updates.items() if source in span)
    if first:
        own.update(index for index in analysis.parameters if not analysis.readers[index])
    return reachable(own, lambda i: analysis.sources[i] if i in own or seams.is_made_anywhere(i) else ())


def _edge_facts(facts: Facts, signature: int, operands: int) -> Facts:
    """The facts of a node that only receives or sends a tensor with the given facts."""
    return replace(
        facts,
        signature=signature,
        operand_gradients=(facts.needs_gradient,) * operands,
        saved=(),
        saves_output=False,
        weight_operands=(False,) * operands,
        batch=facts.batch[-1:] * (1 + operands),
        sequence=facts.sequence[-1:] * (1 + operands),
    )
