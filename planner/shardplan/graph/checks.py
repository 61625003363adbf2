"""What must hold of a graph that a user wrote, before anything is planned from it."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping

from shardplan.errors import InputError, suggestion
from shardplan.graph.dtypes import FLOATING, ITEMSIZE
from shardplan.graph.nodes import Dataflow, Node
from shardplan.graph.ops.expert_program import check_steps
from shardplan.graph.ops.experts_op import body_of
from shardplan.graph.ops.operators import factoring_of
from shardplan.graph.schema import GraphFile
from shardplan.graph.sizes import bind_shape

MAX_ELEMENTS = 2**50


def checked_nodes(nodes: tuple[Node, ...], file: GraphFile) -> tuple[Node, ...]:
    """Check the nodes of a file, and return them in an order in which they can run."""
    graph = Dataflow(_ordered(nodes, file))
    shapes = {None: None} | {node.name: node.shape for node in graph.nodes}
    unlike: dict[Hashable, Node] = {}
    for node in graph.nodes:
        operands = tuple([shapes[name] for name in node.inputs])
        unlike.setdefault((node.op, node.shape, node.dtype, operands, *node.attrs.items()), node)
    for node in unlike.values():
        _check_tensor(node, file.symbols)
    for node in unlike.values():
        if not node.is_source:
            factoring_of(node, graph.call(node, file.symbols))
        if node.kind == "experts":
            _check_body(node)
    loss = graph.by_name[file.loss]
    if any(dim != 1 for dim in loss.shape) or loss.dtype not in FLOATING:
        raise InputError(
            f"The loss '{loss.name}' must be one floating-point number, not {loss.dtype} {list(loss.shape)}."
        )
    return graph.nodes


def _ordered(nodes: tuple[Node, ...], file: GraphFile) -> tuple[Node, ...]:
    """Check that each name is defined once, and put each node after those that it reads."""
    position = {node.name: index for index, node in enumerate(nodes)}
    if len(position) < len(nodes):
        name = Counter(node.name for node in nodes).most_common(1)[0][0]
        raise InputError(f"The graph defines '{name}' more than once.")
    reads = [(index, name) for index, node in enumerate(nodes) for name in node.inputs if name is not None]
    ahead = [(index, name) for index, name in reads if position.get(name, index) >= index]
    references = [(f"node '{nodes[index].name}' reads", name) for index, name in ahead]
    references += [("loss is", file.loss), *(("outputs name", name) for name in file.outputs)]
    references += [("updates name", name) for pair in file.updates.items() for name in pair]
    for place, name in references:
        if name not in position:
            hint = suggestion(name, position) or " Is the graph cut off?"
            raise InputError(f"The graph's {place} '{name}', which nothing defines.{hint}")
    if not ahead:
        return nodes
    import networkx  # slow to import, and a captured graph is already in order

    flow = networkx.DiGraph([(position[name], index) for index, name in reads])
    flow.add_nodes_from(range(len(nodes)))
    if not networkx.is_directed_acyclic_graph(flow):
        names = [nodes[edge[0]].name for edge in networkx.find_cycle(flow)]
        shown = names if len(names) <= 8 else [*names[:7], "..."]
        raise InputError(f"The graph has a cycle: {' -> '.join([*shown, names[0]])}.")
    return tuple(nodes[index] for index in networkx.lexicographical_topological_sort(flow))


def _check_body(node: Node) -> None:
    try:
        check_steps(body_of(node))
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(f"Node '{node.name}' ({node.op}) is not valid: {error}.") from error


def _check_tensor(node: Node, symbols: Mapping[str, int]) -> None:
    if node.dtype not in ITEMSIZE:
        raise InputError(
            f"'{node.name}' has the unknown dtype '{node.dtype}'.{suggestion(node.dtype, ITEMSIZE)}"
        )
    if node.is_source and node.op != "input" and not all(isinstance(dim, int) for dim in node.shape):
        raise InputError(f"The shape of the {node.op} '{node.name}' must be plain numbers.")
    shape = bind_shape(node.shape, symbols)
    if any(dim < 0 for dim in shape) or math.prod(shape) > MAX_ELEMENTS:
        raise InputError(f"'{node.name}' has the shape {list(shape)}; a tensor holds 0 to 2^50 elements.")
    if node.op == "constant" and len(node.attrs["values"]) != math.prod(shape):
        count = len(node.attrs["values"])
        raise InputError(f"The constant '{node.name}' has {count} values for the shape {list(shape)}.")
