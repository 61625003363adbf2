"""The experts of a mixture as one operator: for each token, the sum of what its chosen experts give.

What an expert computes is the node's `body`. A *row* is one token on its way through one expert.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from shardplan.graph.nodes import Call, Dataflow, Node
from shardplan.graph.ops.expert_body import EXPERT as EXPERT
from shardplan.graph.ops.expert_body import LANES, MAX_WEIGHTS, ROWS, SCORE, ExpertBody, Step, read_body
from shardplan.graph.ops.expert_body import WIDTH as WIDTH
from shardplan.graph.ops.factors import Factoring, Rule, pattern

TOKENS, CHOSEN, WEIGHTS, UP, DOWN = range(5)
MATRICES = range(UP, UP + MAX_WEIGHTS)
"""The slots of the body's weights."""
ACTIVATIONS = {
    "silu": "h = silu({})",
    "gelu": "h = gelu({})",
    "gelu_tanh": "h = gelu({}, approximate='tanh')",
    "relu": "h = relu({})",
    "relu2": "r = relu({}); h = square(r)",
}
"""What a node may give as its `activation`, in place of a body."""


def expert_nodes(graph: Dataflow) -> list[Node]:
    return [node for node in graph.nodes if node.kind == "experts"]


def expert_counts(graph: Dataflow) -> list[int]:
    """The distinct numbers of experts in its layers."""
    return sorted({int(graph.by_name[node.operands[UP]].shape[0]) for node in expert_nodes(graph)})


def body_of(call: Call | Node) -> ExpertBody:
    if "body" in call.attrs or "activation" not in call.attrs:
        return read_body(call.attrs["body"])
    if (activation := call.attrs["activation"]) not in ACTIVATIONS:
        raise ValueError(f"its activation is {activation!r}, not one of {', '.join(ACTIVATIONS)}")
    inner = f"u = linear(rows, up); {ACTIVATIONS[activation].format('u')}; s = mul(h, score)"
    if len(call.shapes if isinstance(call, Call) else call.inputs) > DOWN + 1:
        inner = f"g = linear(rows, gate); {ACTIVATIONS[activation].format('g')}; m = mul(h, u)"
        inner = f"gate: e f d; u = linear(rows, up); {inner}; s = mul(m, score)"
    return read_body(f"up: e f d; down: e d f; {inner}; y = linear(s, down)")


@lru_cache(maxsize=256)
def slots_of(body: ExpertBody) -> dict[str, int]:
    """Which operand each of a body's inputs comes from."""
    return {ROWS: TOKENS, SCORE: WEIGHTS} | dict(zip(body.weights, MATRICES, strict=False))


@lru_cache(maxsize=256)
def _rule(body: ExpertBody) -> Rule:
    declared = [" ".join(terms) for terms in body.weights.values()]
    factors = {factor.strip("()") for terms in declared for factor in terms.split()}
    whole = factors - {EXPERT} - ({WIDTH} if body.added_once is not None else set())
    return pattern(f"... d, ... k, ... k, {', '.join(declared)} -> ... d", whole=" ".join(["k", *whole]))


def factors(call: Call) -> Factoring:
    body, (tokens, chosen, weights) = body_of(call), (call.operand(slot) for slot in range(UP))
    shapes = [call.operand(slot) for slot in MATRICES[: len(body.weights)]]
    factoring = _rule(body)(call)
    if call.dtypes[CHOSEN] != "int64":
        raise ValueError(f"the chosen experts must be int64, not {call.dtypes[CHOSEN]}")
    if tokens != call.shape or chosen != weights or chosen[:-1] != tokens[:-1]:
        raise ValueError("each token needs its own chosen experts, and a weight for each of them")
    sizes = {**factoring.sizes, LANES: 2}
    for (name, terms), shape in zip(body.weights.items(), shapes, strict=True):
        wanted = tuple(math.prod(sizes[factor] for factor in term.strip("()").split()) for term in terms)
        if shape != wanted:
            raise ValueError(f"its weight '{name}' must be [{', '.join(terms)}], which is {list(wanted)}")
    return replace(factoring, routed=EXPERT)


def _product_flops(call: Call, body: ExpertBody, product: Step) -> float:
    matrices = call.operand(slots_of(body)[product.args[1]])
    return 2.0 * math.prod(call.operand(CHOSEN)) * math.prod(matrices[1:])


def flops(call: Call) -> float:
    """Of the chosen experts alone."""
    body = body_of(call)
    return sum(_product_flops(call, body, product) for product in body.products)


def backward_flops(call: Call, needs: Sequence[bool]) -> float:
    """Each product has one in backward for each of its operands that needs a gradient."""
    body = body_of(call)
    trained = body.downstream({name for name, slot in slots_of(body).items() if needs[slot]})
    return sum(
        _product_flops(call, body, each) * len(trained.intersection(each.args)) for each in body.products
    )
