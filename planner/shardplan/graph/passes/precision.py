"""The same graph, computing in another floating-point type."""

import math
from collections import Counter
from dataclasses import replace

from shardplan.graph.dtypes import FLOATING, HALF
from shardplan.graph.garbage import seldom_collected
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.ops.opaque_op import OPAQUE, OPAQUE_RESULT
from shardplan.graph.ops.operators import operator_of
from shardplan.graph.passes.rewriting import Editor, rewrite
from shardplan.graph.passes.routers import find_routers
from shardplan.graph.passes.simplify import KEPT, simplify, tidy
from shardplan.graph.sizes import bind_shape

NARROW = "bfloat16"
_WIDE_NAMES = """
exp exp2 expm1 log log2 log10 log1p pow square reciprocal rsqrt softplus tan sum mean prod cumsum var std logsumexp
linalg_vector_norm softmax log_softmax _softmax _log_softmax layer_norm rms_norm group_norm
"""
_WIDE = frozenset(_WIDE_NAMES.split())
"""The operators that compute in float32 whatever they are given, as under autocast on a GPU."""


def native_dtype(graph: Graph) -> str:
    """The type of most of the weights."""
    counts: Counter[str] = Counter()
    for node in graph.sources("parameter"):
        counts[node.dtype] += math.prod(bind_shape(node.shape, {})) * (node.dtype in FLOATING)
    return counts.most_common(1)[0][0] if counts else "float32"


@seldom_collected()
def at_precision(graph: Graph, precision: str) -> Graph:
    """`fp32` widens every half type. The others narrow a float32 model; a half model stays as it is."""
    if precision != "fp32" and native_dtype(graph) in ("float32", "float64"):
        graph = _Narrowing(graph, all_weights=precision == "bf16").run()
    nodes = tuple(replace(node, attrs={}) if KEPT in node.attrs else node for node in graph.nodes)
    unmarked, graph = nodes != graph.nodes, replace(graph, nodes=nodes)
    if precision == "fp32":
        return simplify(widened(graph)) if unmarked else tidy(widened(graph))
    return tidy(graph) if unmarked else graph


def widened(graph: Graph) -> Graph:
    """The same nodes, in float32 wherever they were in a half type."""
    return graph.mapped(lambda node: _retyped(node, "float32") if node.dtype in HALF else node)


class _Narrowing:
    """As autocast does: products take bfloat16, and all else follows from type promotion.

    So inputs, buffers and targets keep their type until they meet a product.
    """

    def __init__(self, graph: Graph, *, all_weights: bool) -> None:
        self._graph, self._wide = graph, native_dtype(graph)
        routers = find_routers(graph)  # in a half type, scores would tie and a correction bias be lost
        self._routing = routers.choices.keys() | routers.statistics.keys()
        learned = graph.downstream(lambda node: node.op == "parameter") - self._routing
        self._products = {
            node.name
            for node in graph.nodes
            if node.name in learned
            and node.dtype == self._wide
            and operator_of(node).kernel in ("matmul", "attention")
            and not self._is_exact(node)
        }
        self._weights = {
            node.name
            for node in graph.sources("parameter")
            if node.dtype == self._wide and (all_weights or self._narrows_early(node))
        }

    def _narrows_early(self, weight: Node) -> bool:
        """Whether mixed precision narrows a weight itself, and not each use of it."""
        if weight.attrs.get("trainable", True):
            return self._feeds_products(weight)
        return "lora" in self._graph.origin

    def _is_exact(self, product: Node) -> bool:
        """Whether the model converts all its operands to float32 itself, or has turned autocast off."""
        for name in product.operands:
            node = self._graph.by_name[name]
            while operator_of(node).kernel == "view":
                node = self._graph.by_name[node.operands[0]]
            if node.dtype in FLOATING and KEPT not in node.attrs:
                return False
        return True

    def _feeds_products(self, node: Node) -> bool:
        """Whether a weight can be narrowed before it is gathered."""
        return node.name not in self._graph.results and all(
            user.name in self._products or (operator_of(user).kernel == "view" and self._feeds_products(user))
            for user in self._graph.users[node.name]
        )

    def run(self) -> Graph:
        graph = self._graph.mapped(lambda n: _retyped(n, NARROW) if n.name in self._weights else n)
        return tidy(rewrite(graph, "change precision", self._convert))

    def _convert(self, editor: Editor, node: Node) -> Node | None:
        before = self._graph.by_name
        # What the model itself has in another type stays so.
        operands = {
            slot: editor[name]
            for slot, name in enumerate(node.inputs[: 1 if node.kind == "batch_norm" else None])
            if name is not None and before[name].dtype == self._wide
        }
        if node.op == OPAQUE:
            node = node.with_attrs(autocast=True)
        elif node.kind == "to" or not (
            node.name in self._products or NARROW in {n.dtype for n in operands.values()}
        ):
            return None
        deciding = [each for each in operands.values() if each.shape] or operands.values()
        follows = all(each.dtype == NARROW for each in deciding) and not self._needs_range(node)
        wanted = NARROW if node.name in self._products or follows else self._wide
        inputs = list(node.inputs)
        for slot, operand in operands.items():
            if operand.shape or wanted != NARROW or node.name in self._products:
                inputs[slot] = editor.cast(node, operand, wanted).name
        node = node.reading(tuple(inputs))
        return _retyped(node, wanted) if node.dtype == self._wide else node

    def _needs_range(self, node: Node) -> bool:
        row = operator_of(node)
        listed = node.kind in _WIDE or node.name in self._routing or node.name == self._graph.loss
        return listed or row.is_loss or row.is_counted or node.op == OPAQUE_RESULT


def _retyped(node: Node, dtype: str) -> Node:
    attrs = {**node.attrs, "dtype": dtype} if node.attrs.get("dtype") == node.dtype else node.attrs
    return Node(node.name, node.op, node.inputs, node.shape, dtype, attrs, node.module)
