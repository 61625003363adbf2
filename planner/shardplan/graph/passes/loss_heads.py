"""The heads that shardplan's runtime fuses with their cross-entropy, so that the logits are never all held.

The kernel takes a chunk of tokens at a time, and computes the loss and the gradients together, in forward.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardplan.graph.dtypes import ITEMSIZE
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Call, Node
from shardplan.graph.ops import work
from shardplan.graph.ops.operators import Fusion, Operator, operator_of

_EXACT_TYPES = ("bfloat16", "float32", "float64")
"""In float16, gradients would underflow before backward brings the loss scale."""
_USUAL_CHUNKS = 16
_LEAST_ROWS, _MOST_ROWS = 256, 4096


@dataclass(frozen=True, slots=True)
class FusedLossPart(Fusion):
    """The mark of a fused head, of its loss, and of each operator between them."""

    features: int = 0
    """The width of the head's input."""
    is_scaled: bool = False
    is_capped: bool = False
    """The logits go through a tanh."""

    def chunk_rows(self, tokens: int) -> list[int]:
        """Each chunk reads the weight and adds to its gradient, so a chunk of few tokens is slow."""
        least = max(min(self.features, _MOST_ROWS // 2), _LEAST_ROWS)
        count = max(min(round(tokens / least), _USUAL_CHUNKS), math.ceil(tokens / _MOST_ROWS), 1)
        return even_parts(tokens, count)

    def adjusted(self, row: Operator) -> Operator:
        return replace(row, saves=work.only(), exchanges=self._exchanges if row.is_loss else row.exchanges)

    def _exchanges(self, call: Call) -> list[work.InnerCollective]:
        """Split classes share their maxima and sums chunk by chunk."""
        rows, itemsize = self.chunk_rows(math.prod(call.operand(1))), max(ITEMSIZE[call.dtype], 4)
        each = [
            work.InnerCollective(("v",), "all_reduce", n * size * itemsize) for size in rows for n in (1, 2)
        ]
        return each + [other for other in work.class_loss_exchanges(call) if other.single_pass]


def even_parts(total: int, count: int) -> list[int]:
    """The largest come first."""
    return [total // count + (number < total % count) for number in range(count)]


def loss_heads(graph: Graph) -> Iterator[list[Node]]:
    """Each way from a linear layer to a cross-entropy that the kernel computes exactly, and nothing else reads."""
    for loss in graph.nodes:
        if (
            loss.kind == "cross_entropy_loss"
            and _is_plain_loss(graph, loss)
            and (way := _way_to(graph, loss))
        ):
            yield way


def fused_loss_marks(graph: Graph) -> dict[str, Fusion]:
    marks: dict[str, Fusion] = {}
    for head, *between, loss in loss_heads(graph):
        kinds, features = {node.kind for node in between}, int(graph.by_name[head.operands[1]].shape[1])
        scaled, capped = bool(kinds & {"mul", "div", "tanh"}), "tanh" in kinds
        inner = FusedLossPart(False, (0,), (), features=features, is_scaled=scaled, is_capped=capped)
        marks |= {node.name: inner for node in between}
        marks |= {head.name: replace(inner, at_hand=()), loss.name: replace(inner, written=True)}
    return marks


def _is_plain_loss(graph: Graph, loss: Node) -> bool:
    """A sum or mean over hard labels, with no weights for classes and no smoothing."""
    if len(loss.operands) != 2 or loss.shape or loss.attrs.get("label_smoothing"):
        return False
    logits, labels = (graph.by_name[name] for name in loss.operands)
    return len(logits.shape) > 1 and labels.dtype == "int64" and loss.dtype in _EXACT_TYPES


def _way_to(graph: Graph, loss: Node) -> list[Node] | None:
    way, dim = [loss], 1  # the dimension of the classes
    while len(graph.users[way[0].operands[0]]) == 1:
        way.insert(0, node := graph.by_name[way[0].operands[0]])
        if node.is_source or node.dtype not in _EXACT_TYPES or "rule" in node.attrs:
            return None
        if node.kind == "linear":
            weight, *bias = (graph.by_name[name].shape for name in node.operands[1:])
            is_layer = len(weight) == 2 and isinstance(weight[1], int) and bias in ([], [weight[:1]])
            one_cap = sum(each.kind == "tanh" for each in way) < 2
            widens = all(ITEMSIZE[each.dtype] in (ITEMSIZE[node.dtype], 4) for each in way)
            widens &= node.dtype != "float64" or all(each.dtype == node.dtype for each in way)
            return way if is_layer and one_cap and widens and dim == len(node.shape) - 1 else None
        if (
            len(node.operands) != 1
            or (before := _class_dim(node, graph.by_name[node.operands[0]], dim)) is None
        ):
            return None
        dim = before
    return None


def _class_dim(node: Node, operand: Node, dim: int) -> int | None:
    """That of the operand, if this node only rearranges tokens, or scales, caps or converts each logit."""
    rank = len(operand.shape)
    if node.kind in ("mul", "div"):
        is_scaling = node.attrs.keys() == {"other"} and isinstance(node.attrs["other"], int | float)
        return dim if is_scaling and node.attrs["other"] else None
    if node.kind in ("to", "clone", "tanh", "alias"):
        return dim
    if operator_of(node).kernel != "view":
        return None
    if node.kind == "permute":
        return int(node.attrs["dims"][dim] % rank)
    if node.kind in ("slice", "select"):
        cut = int(node.attrs.get("dim", 0)) % rank
        if node.kind == "slice":
            return None if cut == dim else dim
        return dim + (cut <= dim)
    keeps_last = dim == len(node.shape) - 1 and operand.shape[-1:] == node.shape[-1:]
    return rank - 1 if node.kind == "view" and keeps_last else None
