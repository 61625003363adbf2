"""The last steps from a tape in slots to its graph."""

from dataclasses import replace

from shardplan.frontend.recording.tape import Tape
from shardplan.frontend.refusal import NoGraphError
from shardplan.graph.analysis.slot_dims import slot_mixer, slot_symbols
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.passes.projections import cut_fused_projection
from shardplan.graph.passes.rewriting import Editor, rewrite
from shardplan.graph.passes.simplify import tidy
from shardplan.graph.sizes import mentions


def slot_graph(graph: Graph, tape: Tape) -> Graph:
    """Raises unless the traced graph holds for any number of slots, in any order."""
    symbols = {symbol for dims in tape.open_dims.values() for symbol in dims.values()} - {"seq"}
    is_guarded = any(mentions(guard, symbol) for guard in graph.guards for symbol in slot_symbols(graph))
    if is_guarded or not symbols <= graph.symbols.keys():
        raise NoGraphError("", "its code fixes the number or the size of its images")
    graph = tidy(rewrite(graph, "expand repeats", _expanded))
    graph = tidy(rewrite(graph, "join permutes", _past_permute))
    graph = tidy(rewrite(graph, "cut fused projections", cut_fused_projection))
    if node := slot_mixer(graph):
        raise NoGraphError(node.module, f"{node.kind} mixes images")
    return graph.mapped(lambda n: n.with_attrs(range=tape.ranges[n.name]) if n.name in tape.ranges else n)


def _expanded(editor: Editor, node: Node) -> Node | None:
    """`queries.repeat(images, 1, 1)` copies a broadcast, which splits by images."""
    if node.kind != "repeat":
        return None
    source = editor[node.inputs[0]]
    if any(old not in (1, new) for old, new in zip(source.shape[::-1], node.shape[::-1], strict=False)):
        return None
    attrs = {"memory_format": "contiguous_format"}
    return editor.add(node, "aten.clone", editor.add(node, "aten.expand", source), attrs=attrs)


def _past_permute(editor: Editor, node: Node) -> Node | None:
    """Makes two permutes one, and slices before a permute, as `qkv.permute(...).unbind(0)` needs to split by heads."""
    if node.kind not in ("permute", "slice") or (permute := editor[node.inputs[0]]).kind != "permute":
        return None
    source, order = editor[permute.inputs[0]], [dim % len(node.shape) for dim in permute.attrs["dims"]]
    if node.kind == "permute":
        return replace(
            node, inputs=permute.inputs, attrs={"dims": tuple(order[d] for d in node.attrs["dims"])}
        )
    if len(editor.graph.users.get(permute.name, ())) < 2:
        return None
    shape = tuple(node.shape[order.index(dim)] for dim in range(len(order)))
    attrs = {**node.attrs, "dim": order[node.attrs.get("dim", 0)]}
    return editor.permute(node, editor.add(node, node.op, source, shape=shape, attrs=attrs), tuple(order))
