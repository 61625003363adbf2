"""Operators that a graph may name, and that `passes/spelling.py` rewrites into those of the operator table."""

_GROUPS = (
    "view view_as reshape reshape_as _unsafe_view flatten unflatten squeeze unsqueeze",
    "expand expand_as broadcast_to",
    "transpose mT",
    "t numpy_T",
    "to _to_copy type_as",
    "contiguous",
    "lift_fresh_copy",
    "zeros zeros_like new_zeros zero empty empty_like new_empty",
    "ones ones_like new_ones",
    "full full_like new_full scalar_tensor",
    "rand rand_like",
    "randn randn_like",
    "bernoulli",
    "copy fill",
    "max min",
    "addmm baddbmm",
    "matmul mm",
    "select_scatter",
    "slice_scatter",
    "index_put",
    "cross_entropy",
)
SYNONYMS = {kind: group.split()[0] for group in _GROUPS for kind in group.split()}
"""For each operator, the first of its group. One rewrite serves a group."""
