"""Graphs to and from JSON."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from shardplan.errors import InputError, suggestion
from shardplan.graph.nodes import SOURCES, Dataflow, Node
from shardplan.graph.ops.operators import OPERATORS
from shardplan.graph.ops.synonyms import SYNONYMS
from shardplan.graph.schema import FORMAT, GraphFile, Tensor, first_problem
from shardplan.graph.sizes import Symbolic
from shardplan.inputs.documents import write_text

_to_json = json.JSONEncoder(allow_nan=False).encode
_LINE = 320


def nodes_to_dict(graph: Dataflow) -> dict[str, Any]:
    """The file's lists of inputs, parameters, buffers, constants and other nodes."""
    sources = {f"{op}s": [_node_to_dict(node) for node in graph.sources(op)] for op in SOURCES}
    return sources | {"nodes": [_node_to_dict(node) for node in graph.nodes if not node.is_source]}


def read_graph_file(document: Any) -> GraphFile:
    if not isinstance(document, Mapping):
        raise InputError(f"A graph is a JSON object, not {type(document).__name__}.")
    version = document.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise InputError(
            f"This graph is in format {version}; upgrade shardplan, which reads format {FORMAT}."
        )
    try:
        return GraphFile.model_validate(document)
    except ValidationError as error:
        raise InputError(f"The graph is not valid: {first_problem(error)}.") from error


def nodes_of(file: GraphFile) -> tuple[Node, ...]:
    nodes = [_source(item, op) for op in SOURCES for item in getattr(file, f"{op}s")]
    for item in file.nodes:
        if item.op in SOURCES:
            raise InputError(f"The graph's node '{item.name}' belongs in the list '{item.op}s'.")
        if "." not in item.op and item.op not in (known := {*OPERATORS, *SYNONYMS}):
            raise InputError(
                f"The graph's node '{item.name}' has the unknown operator '{item.op}'.{suggestion(item.op, known)} "
                f"If it is an ATen operator with no rule, write 'aten.{item.op}'; it then runs replicated."
            )
        op = item.op if "." in item.op else f"aten.{item.op}"
        attrs = {key: _decode(value) for key, value in item.attrs.items()}
        inputs, shape = tuple(item.inputs), tuple(item.shape)
        nodes.append(Node(item.name, op, inputs, shape, item.dtype, attrs, item.module))
    return tuple(nodes)


def save_document(file: str | Path, document: Mapping[str, Any]) -> None:
    write_text(Path(file), dump_document(document) + "\n")


def dump_document(value: Any, indent: str = "") -> str:
    """JSON with a line for each node or parameter, which reads and diffs better than either extreme."""
    if not _holds_many(value) and len(flat := _to_json(value)) <= _LINE:
        return flat
    return _spread(value, indent)


def _holds_many(value: Any) -> bool:
    """Whether it is plainly too long for a line, which spares encoding a large part once for each level above it."""
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return len(value) > _LINE // 2 or any(map(_holds_many, children))


def _spread(value: Any, indent: str) -> str:
    inner = indent + " "
    if isinstance(value, dict):
        lines = [f"{_to_json(key)}: {dump_document(child, inner)}" for key, child in value.items()]
    elif isinstance(value, list) and isinstance(value[0], dict | list | str):
        rows = zip(map(_to_json, value), value, strict=True)
        lines = [flat if len(flat) <= _LINE else _spread(child, inner) for flat, child in rows]
    else:
        return _to_json(value)
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    return f"{opening}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{closing}"


def _source(item: Tensor, op: str) -> Node:
    """Its attributes are an input's range, a constant's values, or that a parameter is frozen."""
    further = {key: value for key, value in vars(item).items() if key not in ("name", "shape", "dtype")}
    attrs = {key: _decode(value) for key, value in further.items() if value not in (None, True)}
    module = item.name.rpartition(".")[0] if op in ("parameter", "buffer") else ""
    return Node(item.name, op, (), tuple(item.shape), item.dtype, attrs, module)


def _node_to_dict(node: Node) -> dict[str, Any]:
    attrs = {key: _encode(value) for key, value in node.attrs.items()}
    if node.is_source:
        return {"name": node.name, "shape": list(node.shape), "dtype": node.dtype, **attrs}
    document: dict[str, Any] = {"name": node.name, "op": node.op, "inputs": list(node.inputs)}
    if attrs:
        document["attrs"] = attrs
    document["shape"], document["dtype"] = list(node.shape), node.dtype
    if node.module:
        document["module"] = node.module
    return document


def _encode(value: Any) -> Any:
    if isinstance(value, Symbolic):
        return {"size": value.expression}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return [_encode(item) for item in value] if isinstance(value, tuple | list) else value


def _decode(value: Any, depth: int = 0) -> Any:
    if value is None or isinstance(value, (int, float, str)):
        return value
    match value:
        case list() | tuple() if depth < 3:
            return tuple([_decode(item, depth + 1) for item in value])
        case {"size": str(expression)}:
            return Symbolic(expression)
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
    raise InputError(
        f"The graph holds the value {str(value)[:60]}. An attribute is a number, a text, a list, "
        '{"size": EXPRESSION} or {"float": "inf"}.'
    )
