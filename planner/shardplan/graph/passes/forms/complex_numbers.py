"""Spells the rotation of complex numbers, with which some models embed positions, in real ones."""

from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.passes.rewriting import Editor, rewrite

_REAL = {"complex64": "float32", "complex128": "float64"}


def without_complex_numbers(graph: Graph) -> Graph:
    """Gives each complex tensor a real twin with a last dimension of 2. What has no twin stays as it is."""
    if not any(node.dtype in _REAL for node in graph.nodes):
        return graph
    twins: dict[str, Node] = {}

    def change(editor: Editor, node: Node) -> Node | None:
        if node.kind == "view_as_real":
            return twins.get(node.operands[0])
        for given in (editor[name] for name in node.operands if name not in twins):
            if given.is_source and given.dtype in _REAL:  # a table that the model keeps as complex numbers
                twins[given.name] = _pairs(editor, node, given)
        if node.dtype in _REAL and (twin := _twin(editor, node, twins)):
            twins[node.name] = twin
        return None

    return rewrite(graph, "spell complex numbers as real", change)


def _pairs(editor: Editor, like: Node, source: Node) -> Node:
    shape, dtype, rule = source.shape, _REAL[source.dtype], {"rule": ("... -> ...", "")}
    parts = [
        editor.add(like, op, source, shape=shape, dtype=dtype, attrs=rule)
        for op in ("aten.real", "aten.imag")
    ]
    columns = (editor.view(like, part, (*shape, 1)) for part in parts)
    return editor.add(like, "aten.cat", *columns, shape=(*shape, 2), dtype=dtype, attrs={"dim": -1})


def _twin(editor: Editor, node: Node, twins: dict[str, Node]) -> Node | None:
    dtype, paired = _REAL[node.dtype], (*node.shape, 2)

    def add(op: str, *operands: Node) -> Node:
        return editor.add(node, op, *operands, shape=(*node.shape, 1), dtype=dtype)

    def joined(*parts: Node) -> Node:
        return editor.add(node, "aten.cat", *parts, shape=paired, dtype=dtype, attrs={"dim": -1})

    def part(twin: Node, start: int) -> Node:
        attrs = {"dim": -1, "start": start, "end": start + 1}
        return editor.add(
            node, "aten.slice.Tensor", twin, shape=(*twin.shape[:-1], 1), dtype=dtype, attrs=attrs
        )

    if node.kind == "view_as_complex":
        return editor[node.inputs[0]]
    if node.kind == "polar" and editor[node.inputs[1]].shape == node.shape:
        length, angle = (editor.view(node, editor[name], (*editor[name].shape, 1)) for name in node.inputs)
        return joined(*(add("aten.mul.Tensor", length, add(op, angle)) for op in ("aten.cos", "aten.sin")))
    given = [twins[name] for name in node.operands if name in twins and twins[name].dtype == dtype]
    if not given or len(given) < len(node.inputs) or "output" in node.attrs:
        return None
    if node.kind in ("view", "expand", "to") or (node.kind == "mul" and len(given) == 1):
        return editor.add(node, node.op, *given, shape=paired, dtype=dtype, attrs=node.attrs)
    if node.kind in ("slice", "cat"):
        attrs = {**node.attrs, "dim": node.attrs.get("dim", 0) % len(node.shape)}
        return editor.add(node, node.op, *given, shape=paired, dtype=dtype, attrs=attrs)
    if node.kind != "mul":
        return None
    (a, b), (c, d) = ((part(twin, 0), part(twin, 1)) for twin in given)
    ac, bd, ad, bc = (add("aten.mul.Tensor", *pair) for pair in ((a, c), (b, d), (a, d), (b, c)))
    return joined(add("aten.sub.Tensor", ac, bd), add("aten.add.Tensor", ad, bc))
