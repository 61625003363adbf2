"""Passes that simplify a graph and leave its results as they were."""

from dataclasses import replace
from functools import reduce

from shardplan.errors import InputError
from shardplan.graph.dtypes import promote
from shardplan.graph.garbage import seldom_collected
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node, reachable
from shardplan.graph.ops.operators import operator_of
from shardplan.graph.ops.scan_ops import has_scans
from shardplan.graph.passes.forms.complex_numbers import without_complex_numbers
from shardplan.graph.passes.forms.dense_experts import route_dense_experts
from shardplan.graph.passes.forms.expert_adapters import adapt_in_bodies
from shardplan.graph.passes.forms.grouped_layers import unflatten_grouped_layers
from shardplan.graph.passes.mixer_channels import cut_mixer_channels
from shardplan.graph.passes.projections import cut_fused_projection, rejoin_slices, undo_flatten
from shardplan.graph.passes.rewriting import Editor, counted, rewrite
from shardplan.graph.passes.router_spelling import count_by_token, respell_rankings, respell_routers
from shardplan.graph.passes.routers import beside_routers, has_experts
from shardplan.graph.passes.spelling import respell
from shardplan.graph.passes.unflatten_tokens import unflatten_tokens

KEPT = "kept"
"""Marks a conversion of float32 to float32 that a model asks for, which matters once it is narrowed."""
DROPOUTS = ("dropout", "feature_dropout")
_KEEP_VALUES = ("view", "expand", "slice", "alias", "to")
_MAY_DO_NOTHING = frozenset({*_KEEP_VALUES, *DROPOUTS, "permute", "cat", "clone", "add", "sub", "mul", "div"})


@seldom_collected()
def simplify(graph: Graph) -> Graph:
    """Every pass that needs no torch. The graph must be free of in-place updates."""
    graph = tidy(rewrite(graph, "unify spellings", _respell))
    graph = tidy(rewrite(graph, "make type promotion explicit", promote_types))
    for recognise in (
        without_complex_numbers,
        route_dense_experts,
        adapt_in_bodies,
        unflatten_grouped_layers,
    ):
        graph = graph if (changed := recognise(graph)) is graph else tidy(changed)
    if has_experts(graph):
        graph = tidy(rewrite(tidy(respell_routers(graph)), "count by token", count_by_token))
        graph = beside_routers(tidy(unflatten_tokens(graph)))
    graph = respell_rankings(graph)
    if has_scans(graph):
        graph = tidy(cut_mixer_channels(tidy(unflatten_tokens(graph))))
    graph = tidy(rewrite(rewrite(graph, "rejoin slices", rejoin_slices), "undo flattens", undo_flatten))
    return tidy(rewrite(graph, "cut fused projections", cut_fused_projection))


def tidy(graph: Graph) -> Graph:
    return remove_dead_nodes(rewrite(graph, "remove no-ops", remove_no_op))


def _respell(editor: Editor, node: Node) -> Node | None:
    try:
        return respell(editor, node)
    except (LookupError, ValueError, TypeError, ArithmeticError, AssertionError) as error:
        raise InputError(f"Node '{node.name}' has the wrong inputs or attributes for {node.op}.") from error


def promote_types(editor: Editor, node: Node) -> Node | None:
    """Converts operands as torch would inside the operator, since types decide how many bytes move."""
    promoted = operator_of(node).promotes
    if promoted is None:
        return None
    slots = [slot for slot in range(len(node.inputs))[promoted] if node.inputs[slot] is not None]
    # Beside a tensor with dimensions, torch treats one with none as a number, at its full precision.
    slots = [slot for slot in slots if editor[node.inputs[slot]].shape] or slots
    dtypes = [editor[node.inputs[slot]].dtype for slot in slots]
    common = reduce(promote, dtypes) if node.dtype == "bool" and dtypes else node.dtype
    return None if all(dtype == common for dtype in dtypes) else editor.cast_operands(node, slots, common)


def remove_no_op(editor: Editor, node: Node) -> Node | None:
    kind = node.kind
    if kind not in _MAY_DO_NOTHING or KEPT in node.attrs or (len(node.inputs) != 1 and kind != "cat"):
        return None
    if kind == "cat":
        pieces = [name for name in node.operands if 0 not in editor[name].shape]
        if not pieces or len(pieces) == len(node.inputs) > 1:
            return None
        if len(pieces) > 1:
            return replace(node, inputs=tuple(pieces))
        source = editor[pieces[0]]
    else:
        source = editor[node.inputs[0]]
    if kind == source.kind == "view" and "output" not in {*node.attrs, *source.attrs}:
        origin = editor[source.inputs[0]]
        return origin if origin.shape == node.shape else replace(node, inputs=source.inputs)
    if (source.shape, source.dtype) != (node.shape, node.dtype):
        return None
    if kind in _KEEP_VALUES:
        return source
    if kind == "permute" and list(node.attrs["dims"]) == list(range(len(node.shape))):
        return source
    if kind in DROPOUTS and not (node.attrs.get("p") and node.attrs.get("train")):
        return source
    return source if _is_plain_copy(node) and not _is_returned(editor.graph, node) else None


def _is_plain_copy(node: Node) -> bool:
    match node.kind:
        case "clone":
            return node.attrs.get("memory_format") in (None, "preserve_format")
        case "add" | "sub":
            return node.attrs.get("other") == 0
        case "mul" | "div":
            return node.attrs.get("other") == 1 and node.attrs.get("rounding_mode") is None
    return node.kind == "cat"


def _is_returned(graph: Graph, node: Node) -> bool:
    """Whether the caller sees this copy or a view of it, which then must share memory with nothing else."""

    def views(name: str) -> list[str]:
        return [n.name for n in graph.users[name] if operator_of(n).kernel == "view" or n.kind == "to"]

    return not reachable([node.name], views).isdisjoint(graph.outputs)


def remove_dead_nodes(graph: Graph) -> Graph:
    """Inputs, parameters and buffers stay even if unused: they are the model's."""
    alive: set[str | None] = set(graph.results)
    for node in reversed(graph.nodes):
        if node.name in alive:
            alive.update(node.inputs)
        elif node.op in ("input", "parameter", "buffer"):
            alive.add(node.name)
    nodes = tuple(node for node in graph.nodes if node.name in alive)
    removed = len(graph.nodes) - len(nodes)
    return replace(graph, nodes=nodes, passes=counted(graph, "remove dead nodes", removed))
