"""The same graph, computing in another floating-point type."""

import math
from collections import Counter
from dataclasses import replace

from shardplan.graph.dtypes import FLOATING, HALF
from shardplan.graph.garbage import seldom_collected
from shardplan.graph.graph import Graph, Node
from shardplan.graph.operators import operator_of
from shardplan.graph.passes import tidy
from shardplan.graph.rewriting import Editor, rewrite
from shardplan.graph.routers import find_routers
from shardplan.graph.sizes import bind_shape


def native_dtype(graph: Graph) -> str:
    """The type of most of the weights."""
    counts: Counter[str] = Counter()
    for node in graph.sources("parameter"):
        counts[node.dtype] += math.prod(bind_shape(node.shape, {})) * (node.dtype in FLOATING)
    return counts.most_common(1)[0][0] if counts else "float32"


@seldom_collected()
def at_precision(graph: Graph, dtype: str) -> Graph:
    """`float32` widens every half type. `bfloat16` narrows a float32 model; a half model stays as it is."""
    if dtype == "float32":
        return tidy(widened(graph))
    return _narrowed(graph, dtype) if native_dtype(graph) in ("float32", "float64") else graph


def widened(graph: Graph) -> Graph:
    """The same nodes, in float32 wherever they were in a half type."""
    return replace(
        graph, nodes=tuple(_retyped(node, "float32") if node.dtype in HALF else node for node in graph.nodes)
    )


def _narrowed(graph: Graph, dtype: str) -> Graph:
    """Weights and activations narrow. Tables that depend on neither, the loss and routers keep their precision."""
    wide = native_dtype(graph)
    narrow = {node.name for node in graph.nodes if node.op in ("parameter", "input") and node.dtype == wide}
    after_loss: set[str] = set()
    routers = find_routers(graph)  # in a half type, scores would tie and a correction bias be lost
    kept = routers.choices.keys() | routers.statistics.keys()
    for node in graph.nodes:
        if operator_of(node).is_loss or node.name == graph.loss or after_loss.intersection(node.operands):
            after_loss.add(node.name)
        elif narrow.intersection(node.operands) and node.dtype in FLOATING and node.name not in kept:
            narrow.add(node.name)

    def convert(editor: Editor, node: Node) -> Node | None:
        if node.name not in after_loss and not narrow.intersection(node.operands):
            return None
        wanted = dtype if node.name in narrow or node.dtype not in FLOATING else wide
        # Running statistics are updated in place, so batch_norm takes them as they are.
        slots = 3 if node.kind == "batch_norm" else 0 if node.kind == "to" else len(node.inputs)
        inputs = [
            editor.cast(node, editor[name], wanted).name
            if name is not None and slot < slots and graph.by_name[name].dtype == wide
            else name
            for slot, name in enumerate(node.inputs)
        ]
        node = node.reading(tuple(inputs))
        return _retyped(node, wanted) if node.dtype == wide else node

    nodes = tuple(_retyped(n, dtype) if n.is_source and n.name in narrow else n for n in graph.nodes)
    return tidy(rewrite(replace(graph, nodes=nodes), "change precision", convert))


def _retyped(node: Node, dtype: str) -> Node:
    attrs = {**node.attrs, "dtype": dtype} if node.attrs.get("dtype") == node.dtype else node.attrs
    return Node(node.name, node.op, node.inputs, node.shape, dtype, attrs, node.module)
