"""The experts of a mixture as one operator: each token's weighted sum of its chosen experts' MLPs.

An expert gives `down @ (activation(gate @ x) * (up @ x))`, or `down @ activation(up @ x)` if there is no gate.
A *row* is one token on its way through one expert.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from shardplan.graph.nodes import Call, Dataflow, Node
from shardplan.graph.ops.factors import Factoring, pattern

TOKENS, CHOSEN, WEIGHTS, UP, DOWN, GATE = range(6)
MATRICES = (UP, DOWN, GATE)
EXPERT, WIDTH = "e", "f"
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")

_RULE = pattern("... d, ... k, ... k, e f d, e d f, e f d -> ... d", whole="d k")


def expert_nodes(graph: Dataflow) -> list[Node]:
    return [node for node in graph.nodes if node.kind == "experts"]


def expert_counts(graph: Dataflow) -> list[int]:
    """The distinct numbers of experts in its layers."""
    return sorted({int(graph.by_name[node.operands[UP]].shape[0]) for node in expert_nodes(graph)})


def factors(call: Call) -> Factoring:
    tokens, chosen, weights, up, down = (call.operand(slot) for slot in range(GATE))
    factoring = _RULE(call)
    if (activation := call.attrs["activation"]) not in ACTIVATIONS:
        raise ValueError(f"its activation is {activation!r}, not one of {', '.join(ACTIVATIONS)}")
    if call.dtypes[CHOSEN] != "int64":
        raise ValueError(f"the chosen experts must be int64, not {call.dtypes[CHOSEN]}")
    if tokens != call.shape or chosen != weights or chosen[:-1] != tokens[:-1]:
        raise ValueError("each token needs its own chosen experts, and a weight for each of them")
    gate = call.shapes[GATE] if is_gated(call) else up
    if down != (up[0], tokens[-1], up[1]) or up[2] != tokens[-1] or gate != up:
        raise ValueError(
            "up and gate must be [experts, width, features], and down [experts, features, width]"
        )
    return replace(factoring, routed=EXPERT)


def is_gated(call: Call) -> bool:
    return len(call.shapes) > GATE and call.shapes[GATE] is not None


def flops(call: Call) -> float:
    """Of the chosen experts alone."""
    return 2.0 * math.prod(call.operand(CHOSEN)) * math.prod(call.operand(UP)[1:]) * (2 + is_gated(call))


def backward_products(needs: Sequence[bool], *, gated: bool) -> int:
    """One for each trained matrix, one back through `down`, and one back through each other matrix to the tokens."""
    through_down = any(need for slot, need in enumerate(needs) if slot != DOWN)
    return sum(needs[UP:]) + through_down + needs[TOKENS] * (1 + gated)


def backward_flops(call: Call, needs: Sequence[bool]) -> float:
    gated = is_gated(call)
    return flops(call) * backward_products(needs, gated=gated) / (2 + gated)
