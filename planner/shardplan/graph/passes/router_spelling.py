"""Respells rankings, and what else routers do, so that each token's part of it can run where the token is."""

from collections.abc import Hashable
from dataclasses import replace

from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.passes.rewriting import Editor, rewrite

RANKING = "shardplan.ranking"
PUT_ALONG = "shardplan.put_along"


def _is_ranking(node: Node) -> bool:
    is_extreme = node.kind in ("max", "min") and "output" in node.attrs
    return "rule" not in node.attrs and (is_extreme or node.kind in ("topk", "sort", "argsort"))


def respell_rankings(graph: Graph) -> Graph:
    """`topk`, `sort`, and `max` along a dimension become one search for the places, and a gather of the values."""
    if not any(map(_is_ranking, graph.nodes)):
        return graph
    rankings: dict[Hashable, Node] = {}
    return rewrite(
        graph,
        "respell rankings",
        lambda editor, node: _ranked(editor, node, rankings) if _is_ranking(node) else None,
    )


def respell_routers(graph: Graph) -> Graph:
    rankings: dict[Hashable, Node] = {}

    def change(editor: Editor, node: Node) -> Node | None:
        if "rule" in node.attrs:
            return None
        if _is_ranking(node):
            return _ranked(editor, node, rankings)
        if node.kind in ("scatter", "scatter_add") and "reduce" not in node.attrs:
            return replace(node, op=PUT_ALONG, attrs={**node.attrs, "add": node.kind == "scatter_add"})
        return _uniform(editor, node) if node.kind == "uniform" else None

    return rewrite(graph, "respell routers", change)


def _ranked(editor: Editor, node: Node, rankings: dict[Hashable, Node]) -> Node | None:
    """The places are found once and the values picked from them, so that the two agree where scores tie."""
    scores = editor[node.inputs[0]]
    if not scores.shape or scores.dtype == "bool":  # torch has no argmax of flags
        return None
    attrs = {name: value for name, value in node.attrs.items() if name not in ("output", "keepdim")}
    attrs["dim"] = dim = attrs.get("dim", -1) % len(scores.shape)
    single = node.kind in ("max", "min")
    shape = (*scores.shape[:dim], 1, *scores.shape[dim + 1 :]) if single else node.shape
    op, attrs = (f"aten.arg{node.kind}", attrs | {"keepdim": True}) if single else (RANKING, attrs)
    key = op, scores.name, node.module, *attrs.items()
    if key not in rankings:
        rankings[key] = editor.add(node, op, scores, shape=shape, dtype="int64", attrs=attrs)
    found = rankings[key]
    if node.attrs.get("output") == 0:
        found = editor.add(node, "aten.gather", scores, found, shape=shape, attrs={"dim": dim})
    return editor.view(node, found, node.shape)


def _uniform(editor: Editor, node: Node) -> Node:
    """A router's jitter."""
    low, high = node.attrs.get("from", 0.0), node.attrs.get("to", 1.0)
    drawn = editor.add(node, "aten.mul.Tensor", editor.add(node, "aten.rand"), attrs={"other": high - low})
    return editor.add(node, "aten.add.Tensor", drawn, attrs={"other": low})


def count_by_token(editor: Editor, node: Node) -> Node | None:
    """A count of each expert's tokens over one flat list becomes a count for each token, and a sum of those."""
    if node.kind == "histc":
        chosen = editor[node.inputs[0]]
        while chosen.kind in ("view", "clone") or (chosen.kind == "to" and chosen.dtype in _HOLD_NUMBERS):
            chosen = editor[chosen.inputs[0]]
        bins = node.shape[0]
        if chosen.op != RANKING or (node.attrs.get("min", 0), node.attrs.get("max")) != (0, bins):
            return None
        if editor[chosen.inputs[0]].shape[chosen.attrs["dim"]] != bins or len(chosen.shape) < 2:
            return None
        ones = editor.add(node, "aten.full", shape=chosen.shape, attrs={"fill_value": 1})
        return _counted(editor, node, chosen, ones)
    if node.op != PUT_ALONG or not node.attrs["add"] or len(node.shape) != 1:
        return None
    start, flat, amounts = (editor[name] for name in node.inputs)
    chosen = editor[flat.inputs[0]] if flat.kind == "view" else flat
    if len(chosen.shape) < 2 or amounts.shape != flat.shape:
        return None
    counts = _counted(editor, node, chosen, editor.view(node, amounts, chosen.shape))
    if start.kind == "full" and start.attrs["fill_value"] == 0:
        return counts
    return editor.add(node, "aten.add.Tensor", start, counts)


_HOLD_NUMBERS = ("float32", "float64", "int32", "int64")


def _counted(editor: Editor, node: Node, chosen: Node, amounts: Node) -> Node:
    last = len(chosen.shape) - 1
    zeros = editor.add(node, "aten.full", shape=(*chosen.shape[:last], *node.shape), attrs={"fill_value": 0})
    attrs = {"dim": last, "add": True}
    each = editor.add(node, PUT_ALONG, zeros, chosen, amounts, shape=zeros.shape, attrs=attrs)
    return editor.add(node, "aten.sum.dim_IntList", each, attrs={"dim": tuple(range(last))})
