"""Replaces an operator that has no rule by torch's own expansion of it, if all of that has rules."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from shardplan.compat import pytree
from shardplan.compat.dispatch import OpOverload, detect_fake_mode, schema_of
from shardplan.compat.tracers import core_aten_decompositions, decomposition_table
from shardplan.graph.nodes import Node
from shardplan.graph.ops.operators import OPERATORS
from shardplan.graph.passes.spelling import SPELLINGS


def is_known(target: OpOverload, fake: Any) -> bool:
    """Whether the operator has a rule, or will after the passes."""
    kind = Node("", str(target), (), (), "").kind
    if not isinstance(fake, Tensor):
        has_rule = kind in OPERATORS and OPERATORS[kind].has_results
        return has_rule or kind in ("split", "split_with_sizes", "topk", "sort", "max", "min")
    return kind in OPERATORS or kind in SPELLINGS or schema_of(target).is_mutable


def decomposition(target: OpOverload, leaves: list[Any], structure: pytree.TreeSpec) -> fx.GraphModule | None:
    """A graph with one placeholder for each leaf of the operator's arguments."""

    def call(*given: Any) -> Any:
        args, kwargs = pytree.tree_unflatten(list(given), structure)
        return target(*args, **kwargs)

    fakes = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    mode = detect_fake_mode(fakes)
    if mode is None:
        return None
    for table in _tables():
        try:
            with mode:
                module = make_fx(call, table)(*fakes)
        except Exception:  # a decomposition may refuse symbolic sizes; the operator then stays whole
            continue
        module.graph.eliminate_dead_code()
        parts = [node for node in module.graph.nodes if isinstance(node.target, OpOverload)]
        tensors = [node for node in parts if isinstance(node.meta.get("val"), Tensor | list | tuple)]
        closed = not any(node.op == "get_attr" for node in module.graph.nodes)
        if closed and all(is_known(node.target, node.meta["val"]) for node in tensors):
            return module
    return None


@cache
def _tables() -> list[dict[Any, Any]]:
    """Composite operators expand by themselves; the others need torch's tables, of which we take the least."""
    single = torch.empty(0)
    return [
        {op: parts for op, parts in table.items() if isinstance(op, OpOverload) and not is_known(op, single)}
        for table in ({}, core_aten_decompositions(), decomposition_table)
    ]
