"""The rows of opaque calls, and the arithmetic of operators that have no rule.

An opaque node's attributes come from its probe. `split` has the batch dimension of each operand and, last, of the
result, or -1; it is empty if samples mix. `flops`, `saved` and `moved` are each `(a, b, c)`, for
`a + elements * (b + c * length)`, where `reference` names the operand with those elements, and its
dimension of that length.
"""

import math

from shardplan.graph.nodes import Call, Dataflow
from shardplan.graph.ops import work
from shardplan.graph.ops.factors import Factoring, measure, opaque

OPAQUE, OPAQUE_RESULT = "shardplan.opaque", "shardplan.opaque_result"
"""A call with its first result, and one of its further results."""


def factors(call: Call) -> Factoring:
    if not (split := call.attrs.get("split")):
        return opaque(call)
    *operands, result = (
        tuple(("b",) if dim == batch else () for dim in range(len(shape or ())))
        for shape, batch in zip((*call.shapes, call.shape), split, strict=True)
    )
    return measure(call, operands, result)


def counted(call: Call, name: str = "flops") -> float:
    if name not in call.attrs:
        return 0
    (slot, dim), (fixed, each, quadratic) = call.attrs["reference"], call.attrs[name]
    shape = call.operand(slot)
    return float(max(fixed + math.prod(shape) * (each + quadratic * (shape[dim] if dim >= 0 else 0)), 0))


def saved_bytes(call: Call) -> int:
    return round(counted(call, "saved"))


def moved_bytes(call: Call) -> int:
    return work.all_bytes(call) + round(counted(call, "moved"))


def flops_without_rule(call: Call) -> float:
    """As counted in the capture. Otherwise each matrix that fits the first operand's rows is taken to multiply them."""
    if "flops" in call.attrs:
        return float(call.attrs["flops"])
    first, *others = [shape for shape in call.shapes if shape] or [(1,)]
    matrices = [shape for shape in others if len(shape) == 2 and shape != first]
    if not any(first[-1] in shape for shape in matrices) or "float" not in call.dtype:
        return 0.0
    return 2.0 * math.prod(first[:-1]) * sum(map(math.prod, matrices))


def needs_the_model(graph: Dataflow) -> bool:
    """Whether some of it is the model's own Python, which a graph only prices."""
    return any(node.op == OPAQUE for node in graph.nodes)
