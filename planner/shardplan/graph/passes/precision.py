"""The same graph, computing in another floating-point type."""

import math
from collections import Counter
from dataclasses import replace

from shardplan.graph.dtypes import FLOATING, HALF
from shardplan.graph.garbage import seldom_collected
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.ops.bag_op import BAG_LOOKUP
from shardplan.graph.ops.opaque_op import OPAQUE, OPAQUE_RESULT
from shardplan.graph.ops.operators import operator_of
from shardplan.graph.passes.rewriting import Editor, rewrite
from shardplan.graph.passes.routers import find_routers
from shardplan.graph.passes.simplify import KEPT, simplify, tidy
from shardplan.graph.sizes import bind_shape

NARROW = "bfloat16"
_WIDE_NAMES = """
exp exp2 expm1 log log2 log10 log1p pow square reciprocal rsqrt softplus tan sum mean prod cumsum var std logsumexp
var_mean std_mean linalg_vector_norm softmax log_softmax _softmax _log_softmax layer_norm rms_norm group_norm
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
        graph = _narrowed(graph, all_weights=precision == "bf16")
    nodes = tuple(replace(node, attrs={}) if KEPT in node.attrs else node for node in graph.nodes)
    unmarked, graph = nodes != graph.nodes, replace(graph, nodes=nodes)
    if precision == "fp32":
        return simplify(widened(graph)) if unmarked else tidy(widened(graph))
    return tidy(graph) if unmarked else graph


def widened(graph: Graph) -> Graph:
    """The same nodes, in float32 wherever they were in a half type."""
    return graph.mapped(lambda node: _retyped(node, "float32") if node.dtype in HALF else node)


def _narrowed(graph: Graph, *, all_weights: bool) -> Graph:
    """As autocast does: products take bfloat16, and all else follows from type promotion.

    So inputs, buffers and targets keep their type until they meet a product.
    """
    wide, routers = native_dtype(graph), find_routers(graph)
    # In a half type, a router's scores would tie and a correction bias be lost.
    routing = routers.choices.keys() | routers.statistics.keys()
    learned = graph.downstream(lambda node: node.op == "parameter") - routing
    candidates = [node for node in graph.nodes if node.name in learned and node.dtype == wide]
    products = {node.name for node in candidates if _is_autocast_product(graph, node)}

    def feeds_products(node: Node) -> bool:
        """Whether a weight can be narrowed before it is gathered."""
        return node.name not in graph.results and all(
            (user.name in products and node.name in _narrowed_operands(user).values())
            or (operator_of(user).kernel == "view" and feeds_products(user))
            for user in graph.users[node.name]
        )

    def narrow_weight(node: Node) -> Node:
        """Mixed precision narrows some weights themselves, and each use of the others."""
        if node.op != "parameter" or node.dtype != wide:
            return node
        early = all_weights or (feeds_products(node) if node.is_trained else "lora" in graph.origin)
        return _retyped(node, NARROW) if early else node

    def needs_range(node: Node) -> bool:
        row = operator_of(node)
        listed = node.kind in _WIDE or node.name in routing or node.name == graph.loss
        return listed or row.is_loss or row.is_counted or node.op == OPAQUE_RESULT

    def convert(editor: Editor, node: Node) -> Node | None:
        # What the model itself has in another type stays so.
        operands = {
            slot: editor[name]
            for slot, name in _narrowed_operands(node).items()
            if graph.by_name[name].dtype == wide
        }
        is_product = node.name in products
        if node.op == OPAQUE:
            node = node.with_attrs(autocast=True)
        elif node.kind == "to" or not (is_product or NARROW in {each.dtype for each in operands.values()}):
            return None
        deciding = [each for each in operands.values() if each.shape] or operands.values()
        follows = all(each.dtype == NARROW for each in deciding) and not needs_range(node)
        wanted = NARROW if is_product or follows else wide
        slots = [slot for slot, each in operands.items() if each.shape or wanted != NARROW or is_product]
        node = editor.cast_operands(node, slots, wanted)
        is_state = operator_of(node).scan and node.attrs.get("output")
        return _retyped(node, wanted) if node.dtype == wide and not is_state else node

    return tidy(rewrite(graph.mapped(narrow_weight), "change precision", convert))


def _narrowed_operands(node: Node) -> dict[int, str]:
    """By slot, all but a batch norm's statistics and weights, and a scan's decays and state."""
    slots = range(1 if node.kind in ("batch_norm", BAG_LOOKUP) else len(node.inputs))
    scan = operator_of(node).scan
    return {
        slot: name for slot in slots if (name := node.inputs[slot]) and (not scan or slot in scan.narrowed)
    }


def _is_autocast_product(graph: Graph, product: Node) -> bool:
    """False too where the model converts all the operands to float32 itself, or has turned autocast off."""
    if (row := operator_of(product)).kernel not in ("matmul", "attention") and not row.scan:
        return False
    for name in _narrowed_operands(product).values():
        node = graph.by_name[name]
        while operator_of(node).kernel == "view":
            node = graph.by_name[node.operands[0]]
        if node.dtype in FLOATING and KEPT not in node.attrs:
            return True
    return False


def _retyped(node: Node, dtype: str) -> Node:
    attrs = {**node.attrs, "dtype": dtype} if node.attrs.get("dtype") == node.dtype else node.attrs
    return Node(node.name, node.op, node.inputs, node.shape, dtype, attrs, node.module)
