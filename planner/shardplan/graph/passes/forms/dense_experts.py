"""Routes the tokens of a mixture whose code runs every token through every expert, and weighs most results by zero."""

from contextlib import suppress
from typing import Any

from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.ops.expert_body import (
    EXPERT,
    FEATURES,
    ROWS,
    SCORE,
    WIDTH,
    BodyOp,
    BodyWriter,
    ExpertBody,
)
from shardplan.graph.ops.expert_program import is_elementwise
from shardplan.graph.passes.rewriting import Editor, rewrite

_NAME = "route dense experts"
_PRODUCTS = ("bmm", "matmul")
_KEEP_ZERO = frozenset(
    {BodyOp.LINEAR, BodyOp.TO, "mul", "silu", "gelu", "relu", "mish", "tanh", "square", "neg"}
)
"""Steps that give zero if an operand is."""


class _NoMixtureError(Exception):
    """The nodes compute something else."""


def route_dense_experts(graph: Graph) -> Graph:
    if not any(node.kind == "scatter" for node in graph.nodes):
        return graph
    routed = rewrite(graph, _NAME, _routed)
    return routed if routed.passes[_NAME] else graph


def _routed(editor: Editor, node: Node) -> Node | None:
    """Starts from the sum over the experts, of `[experts, tokens, features]`."""
    if node.kind == "sum" and len(node.shape) == 2 and node.attrs.keys() == {"dim"}:
        results = editor[node.inputs[0]]
        if node.attrs["dim"] in ((0,), (-3,)) and len(results.shape) == 3:
            with suppress(_NoMixtureError):
                return _Reader(editor, node, results).operator()
    return None


class _Reader:
    """Follows all experts' results back to the tokens and the scores, and writes down what one expert does."""

    def __init__(self, editor: Editor, total: Node, results: Node) -> None:
        self._editor, self._total, self._results = editor, total, results
        self._experts, self._tokens = results.shape[:2]
        self._writer = BodyWriter({"up": (EXPERT, WIDTH, FEATURES), "down": (EXPERT, FEATURES, WIDTH)})
        self._read: dict[str, str] = {}
        self._sources: dict[str, Node] = {}
        self._matrices: dict[str, tuple[Node, dict[str, Any]]] = {}
        """By its name in the body: a weight of `[experts, inputs, outputs]`, and the slice of its outputs."""

    def operator(self) -> Node:
        self._value(self._results)
        try:
            body = self._writer.body()
        except ValueError as error:
            raise _NoMixtureError from error
        if self._sources.keys() != {ROWS, SCORE} or self._matrices.keys() != body.weights.keys():
            raise _NoMixtureError
        editor, like, scores = self._editor, self._matrices["down"][0], self._sources[SCORE]
        widths = {self._width(name) for name in body.weights if name != "down"}
        if not _is_zero_with_its_score(body) or widths != {like.shape[1]}:
            raise _NoMixtureError
        chosen = _chosen(editor, scores)
        weights = editor.add(scores, "aten.gather", scores, chosen, shape=chosen.shape, attrs={"dim": 1})
        like = Node(self._total.name, "", (), self._total.shape, self._total.dtype, module=like.module)
        operands = self._sources[ROWS], chosen, weights, *(self._matrix(like, name) for name in body.weights)
        return editor.add(like, "shardplan.experts", *operands, attrs={"body": str(body)})

    def _width(self, name: str) -> Any:
        weight, cut = self._matrices[name]
        return cut["end"] - cut["start"] if cut else weight.shape[2]

    def _matrix(self, like: Node, name: str) -> Node:
        weight, cut = self._matrices[name]
        matrix = self._editor.permute(like, weight, (0, 2, 1))
        shape = (matrix.shape[0], self._width(name), matrix.shape[2])
        return self._editor.add(like, "aten.slice.Tensor", matrix, shape=shape, attrs=cut) if cut else matrix

    def _value(self, node: Node) -> str:
        """Every such node holds a row for each expert and token, in that order."""
        if node.name not in self._read:
            if node.is_source or node.shape[:-1] not in ((self._experts, self._tokens), node.shape[:1]):
                raise _NoMixtureError
            self._read[node.name] = self._step(node, [self._editor[name] for name in node.operands])
        return self._read[node.name]

    def _step(self, node: Node, operands: list[Node]) -> str:
        if not operands or not node.shape:
            raise _NoMixtureError
        first, kind, table = operands[0], node.kind, (self._experts, self._tokens)
        if kind == "view" and node.shape[-1] == 1 and first.kind == "permute" and first.shape == table:
            return self._source(SCORE, self._editor[first.inputs[0]], is_it=first.attrs["dims"] == (1, 0))
        if kind in ("repeat", "expand"):
            while first.kind == "view" and first.shape[:1] == (1,):
                first = self._editor[first.inputs[0]]
            copies = (
                node.attrs["repeats"] == (self._experts, 1) if kind == "repeat" else node.shape[:2] == table
            )
            return self._source(
                ROWS, first, is_it=copies and first.shape == self._total.shape == (*table[1:], node.shape[-1])
            )
        if kind == "view" and first.shape[-1:] == node.shape[-1:]:
            return self._value(first)
        if kind in _PRODUCTS:
            return self._product(node, {})
        if kind == "slice" and first.kind in _PRODUCTS and node.attrs.get("dim") in (-1, 2):
            start, end, step = slice(*map(node.attrs.get, ("start", "end", "step"))).indices(
                int(first.shape[-1])
            )
            if step == 1:
                return self._product(first, {"dim": 1, "start": start, "end": end})
        elif kind == "to" and node.dtype in ("float32", self._total.dtype):
            wider = {} if node.dtype == self._total.dtype else {"dtype": node.dtype}
            return self._writer.add(BodyOp.TO, self._value(first), **wider)
        elif (
            is_elementwise(kind)
            and kind != "to"
            and all(len(each.shape) == len(node.shape) for each in operands)
        ):
            attrs = dict(node.attrs)
            numbers = [attrs.pop("other")] if "other" in attrs else []
            if "self" not in attrs and all(
                isinstance(each, int | float | str) for each in node.attrs.values()
            ):
                return self._writer.add(kind, *map(self._value, operands), *numbers, **attrs)
        raise _NoMixtureError

    def _source(self, name: str, node: Node, *, is_it: bool) -> str:
        if not is_it or self._sources.setdefault(name, node) is not node:
            raise _NoMixtureError
        return name

    def _product(self, product: Node, cut: dict[str, Any]) -> str:
        """The first that is reached, from the end, is `down`."""
        rows, weight = (self._editor[name] for name in product.operands)
        name = next((name for name in ("down", "up", "gate") if name not in self._matrices), None)
        if name is None or len(weight.shape) != 3 or weight.shape[0] != self._experts or len(rows.shape) != 3:
            raise _NoMixtureError
        self._matrices[name] = weight, cut
        self._writer.weights.setdefault(name, self._writer.weights["up"])
        return self._writer.add(BodyOp.LINEAR, self._value(rows), name)


def _is_zero_with_its_score(body: ExpertBody) -> bool:
    zeros = {SCORE}
    for step in body.steps:
        if step.op in _KEEP_ZERO and not zeros.isdisjoint(step.operands):
            zeros.add(step.name)
    return body.result in zeros


def _chosen(editor: Editor, scores: Node) -> Node:
    """The places of a router's `topk`, if each token's scores are zero everywhere else."""
    functions = []
    while scores.kind in ("to", "sigmoid", "softmax", "_softmax", "exp"):
        if "softmax" in scores.kind and scores.attrs["dim"] not in (1, -1):
            raise _NoMixtureError
        functions += [scores.kind] * (scores.kind != "to")
        scores = editor[scores.inputs[0]]
    if scores.kind == "scatter" and scores.attrs.get("dim") in (1, -1) and "reduce" not in scores.attrs:
        start, places = (editor[name] for name in scores.inputs[:2])
        is_zero = start.kind == "full" and start.attrs["fill_value"] == (-float("inf") if functions else 0)
        is_top = places.kind == "topk" and places.attrs.get("dim", -1) in (1, -1)
        if is_zero and is_top and len(functions) < 2 and places.shape[0] == scores.shape[0]:
            return places
    raise _NoMixtureError
