"""Multi-token prediction (MTP): layers that a config names and transformers' training classes do not build.

Each joins the last hidden states with the embedding of a later token, runs one more decoder layer, and has a loss
through the model's own head. They are added to a graph only to be priced, so their tokens and labels are not shifted.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from shardplan.errors import InputError
from shardplan.graph.analysis.narrow_products import JOINING
from shardplan.graph.analysis.structure import layer_of
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node, reachable

BLOCK = "mtp.0"
"""The module of them all. They are one block, since Megatron keeps them in one chunk."""
LOSS_WEIGHT = 0.1
_ADDED = "prediction_layers"
_COUNT_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "mtp_num_layers")


def added_layers(graph: Graph) -> int:
    """How many `with_prediction_layers` has added."""
    return int(graph.origin.get(_ADDED, 0))


def added_parameters(graph: Graph) -> dict[str, int]:
    """The size of each parameter that `with_prediction_layers` has added."""
    sizes = _sizes(graph) if added_layers(graph) else {}
    return {name: size for name, size in sizes.items() if _is_added(graph, name)}


def model_sources(graph: Graph, op: str) -> list[Node]:
    """The parameters or the buffers that the model itself has."""
    return [node for node in graph.sources(op) if not _is_added(graph, node.name)]


def missing_layers(graph: Graph) -> list[list[str]]:
    """For each that the config has and the graph lacks, the model's layers that it is like."""
    config = _text_config(graph)
    count = next((value for key in _COUNT_KEYS if isinstance(value := config.get(key), int)), 0)
    if count < 1 or any(re.search(r"(^|\.)mtp", node.name) for node in graph.sources("parameter")):
        return []
    layers = (layer_of(node.module) for node in reversed(graph.nodes) if not node.is_source)
    if not (last := next(filter(None, layers), None)) or not _head(graph):
        return []
    kinds = config.get("layers_block_type") or config.get("layer_types") or ()
    like = {kind: f"{last.rpartition('.')[0]}.{number}" for number, kind in enumerate(kinds)}
    if pattern := config.get("mtp_layers_block_type"):  # a hybrid's layer is only a mixer or an MLP
        return [[like.get(kind, last) for kind in pattern]] * count
    own = config.get("mtp_layer_types") or ()
    return [[like.get(own[depth], last) if depth < len(own) else last] for depth in range(count)]


def missing_parameters(graph: Graph) -> int:
    """The size of `missing_layers`: their decoder layers, the joining product and three norms."""
    sizes, missing = _sizes(graph), missing_layers(graph)
    width = int(graph.by_name[_head(graph)[0].operands[0]].shape[-1])
    layers = sum(
        sizes[name] for name in sizes for like in missing for layer in like if name.startswith(f"{layer}.")
    )
    return layers + len(missing) * (2 * width + 3) * width


def with_prediction_layers(graph: Graph) -> Graph:
    """Unchanged if none are missing."""
    return _Adding(graph).added(missing) if (missing := missing_layers(graph)) else graph


def describe_missing(graph: Graph) -> str | None:
    """Such as `1 multi-token prediction layer of about 11,610,067,968 parameters`."""
    if not (count := len(missing_layers(graph))):
        return None
    return f"{count} multi-token prediction layer{'s' * (count > 1)} of about {missing_parameters(graph):,} parameters"


def _is_added(graph: Graph, name: str) -> bool:
    return _ADDED in graph.origin and name.startswith(f"{BLOCK}.")


def _sizes(graph: Graph) -> dict[str, int]:
    return {node.name: math.prod(map(int, node.shape)) for node in graph.sources("parameter")}


def _text_config(graph: Graph) -> Mapping[str, Any]:
    config = graph.origin.get("config")
    config = config.get("text_config") or config if isinstance(config, Mapping) else {}
    return config if isinstance(config, Mapping) else {}


def _head(graph: Graph) -> list[Node]:
    """From the product that gives each token's logits to their cross-entropy; empty in any other kind of model."""
    way = [node for node in graph.nodes if node.kind == "cross_entropy_loss"][-1:]
    while way and way[0].kind != "linear" and way[0].operands:
        way.insert(0, graph.by_name[way[0].operands[0]])
    return (
        way
        if way and way[0].kind == "linear" and len(way[0].shape) == 3 and _embedding(graph, way[0])
        else []
    )


def _embedding(graph: Graph, head: Node) -> Node | None:
    table = graph.by_name[head.operands[1]].shape
    found = (node for node in graph.nodes if node.kind == "embedding")
    return next((node for node in found if graph.by_name[node.operands[0]].shape == table), None)


def _other_form(graph: Graph, module: str) -> InputError:
    return InputError(
        f"The multi-token prediction layers of {graph.name} cannot be made from its own, since '{module}' does not "
        "take and give one tensor of hidden states. Plan with --no-mtp, or plan a module that builds them."
    )


class _Adding:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._head, self._new = graph, _head(graph), list[Node]()
        self._hidden = graph.by_name[self._head[0].operands[0]]
        self._activations = graph.varying() & graph.downstream(lambda node: node.op == "input")
        self._norm = self._part(self._hidden, self._hidden.module, self._hidden)
        (last,) = self._read_by(self._norm)
        results = (node for node in reversed(graph.nodes) if layer_of(node.module) and not node.is_source)
        streams = next(results)
        self._merging = (
            self._part(last, last.module, streams) if streams.shape[:-2] == last.shape[:-1] else []
        )
        """Under hyper-connections, the module that makes the layers' several streams one."""

    def added(self, missing: list[list[str]]) -> Graph:
        graph, results = self._graph, []
        hidden = self._read_by(self._merging)[0] if self._merging else self._hidden
        for depth, like in enumerate(missing):
            hidden, result = self._depth(f"{BLOCK}.layers.{depth}", hidden, like)
            results.append(result)
        sources, block = (
            [node for node in self._new if node.is_source == is_source] for is_source in (True, False)
        )
        self._new, loss = [], graph.by_name[graph.loss]
        for depth, hidden in enumerate(results):
            own = self._copy(self._head, f"mtp_head_{depth}", hidden)
            own = self._add(
                f"{own.name}:mul", "aten.mul.Tensor", [own], own, other=LOSS_WEIGHT / len(results)
            )
            loss = self._add(f"{own.name}:add", "aten.add.Tensor", [loss, own], own)
        first = next(place for place, node in enumerate(graph.nodes) if not node.is_source)
        after = graph.nodes.index(self._hidden) + 1
        nodes = (
            *graph.nodes[:first],
            *sources,
            *graph.nodes[first:after],
            *block,
            *graph.nodes[after:],
            *self._new,
        )
        origin = {**graph.origin, _ADDED: len(missing)}
        return replace(graph.rebuilt(nodes, {graph.loss: loss.name}), origin=origin)

    def _depth(self, module: str, given: Node, like: list[str]) -> tuple[Node, Node]:
        """What one layer hands to the next, and to the head."""
        embedding = _embedding(self._graph, self._head[0])
        if embedding is None or embedding.shape != self._hidden.shape:
            raise _other_form(self._graph, self._hidden.module)
        tokens = replace(embedding, name=f"{module}:{embedding.name}", module=module)
        self._new.append(tokens)
        tokens = self._copy(self._norm, f"{module}.enorm", tokens)
        hidden = (
            self._joined_streams(module, tokens, given)
            if self._merging
            else self._joined(module, tokens, given)
        )
        for number, layer in enumerate(like):
            nodes = (node for node in reversed(self._graph.nodes) if layer_of(node.module) == layer)
            if (end := next((node for node in nodes if node.shape == given.shape), None)) is None:
                raise _other_form(self._graph, layer)
            hidden = self._copy(self._part(end, layer, given), f"{module}.layers.{number}", hidden, layer)
        merged = self._copy(self._merging, f"{module}.merge", hidden) if self._merging else hidden
        result = self._copy(self._norm, f"{module}.norm", merged)
        return hidden if self._merging else result, result

    def _joined(self, module: str, tokens: Node, hidden: Node) -> Node:
        halves = [tokens, self._copy(self._norm, f"{module}.hnorm", hidden)]
        wide = replace(hidden, module=module + JOINING, shape=(*hidden.shape[:-1], 2 * int(hidden.shape[-1])))
        return self._product(module, self._add(f"{module}:cat", "aten.cat", halves, wide, dim=-1))

    def _joined_streams(self, module: str, tokens: Node, streams: Node) -> Node:
        """Each stream has the hidden half of the product to itself, and all share the tokens' half."""
        leading = streams.shape[:-1]
        norm = [
            node if node.is_source else replace(node, shape=(*leading, node.shape[-1])) for node in self._norm
        ]
        own = self._product(f"{module}.streams", self._copy(norm, f"{module}.hnorm", streams))
        shared = self._product(f"{module}.tokens", tokens)
        one = replace(shared, module=module, shape=(*shared.shape[:-1], 1, shared.shape[-1]))
        shared = self._add(f"{module}:view", "aten.view", [shared], one)
        return self._add(f"{module}:add", "aten.add.Tensor", [own, shared], replace(own, module=module))

    def _product(self, module: str, given: Node) -> Node:
        width = self._hidden.shape[-1]
        result = replace(given, module=module + JOINING, shape=(*given.shape[:-1], width))
        matrix = replace(result, shape=(width, given.shape[-1]))
        weight = self._add(f"{result.module}.weight", "parameter", [], matrix)
        return self._add(f"{module}:linear", "aten.linear", [given, weight], result)

    def _part(self, end: Node, module: str, given: Node | None = None) -> list[Node]:
        """The nodes and weights of a module that lead to `end`. They must read one activation, shaped as `given`."""

        def within(name: str) -> Iterable[str]:
            operands = (self._graph.by_name[each] for each in self._graph.by_name[name].operands)
            return (node.name for node in operands if f"{node.module}.".startswith(f"{module}."))

        names = reachable([end.name], within)
        part = [node for node in self._graph.nodes if node.name in names]
        if len(read := self._read_by(part)) != 1 or read[0].shape != (given or read[0]).shape:
            raise _other_form(self._graph, module)
        return part

    def _read_by(self, part: list[Node]) -> list[Node]:
        names = {name for node in part for name in node.operands} - {node.name for node in part}
        return [self._graph.by_name[name] for name in names if name in self._activations]

    def _copy(self, part: list[Node], module: str, given: Node, original: str = "") -> Node:
        """A copy that reads `given`, with weights of its own. It shares the model's masks and positions."""
        names: dict[str, str] = {}
        for node in part:
            own = node.name.removeprefix(original or node.module) if node.is_source else f":{node.name}"
            inputs = tuple(
                each and names.get(each, given.name if each in self._activations else each)
                for each in node.inputs
            )
            inner = node.module.removeprefix(original) if original else ""
            self._new.append(replace(node, name=module + own, inputs=inputs, module=module + inner))
            names[node.name] = module + own
        return self._new[-1]

    def _add(self, name: str, op: str, operands: list[Node], like: Node, **attrs: Any) -> Node:
        self._new.append(
            replace(like, name=name, op=op, inputs=tuple(node.name for node in operands), attrs=attrs)
        )
        return self._new[-1]
