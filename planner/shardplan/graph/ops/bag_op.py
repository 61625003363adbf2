"""A lookup in a table that stays where it is stored: `nn.EmbeddingBag`, and `nn.Embedding` with a sparse gradient.

A *bag* is the ids whose rows are pooled into one row of the result. Either the last dimension of the ids is a bag, or
the ids are *ragged*: one list for the whole batch, in which each bag has a start and a length.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum

from shardplan.graph.dtypes import ITEMSIZE
from shardplan.graph.nodes import Call, Node
from shardplan.graph.ops.factors import Dims, Factoring, measure
from shardplan.graph.ops.work import result_bytes

BAG_LOOKUP = "bag_lookup"
TABLE, IDS, WEIGHTS, STARTS, LENGTHS = range(5)
ROWS, COLUMNS = "v", "d"
ID_BYTES = 8
RAGGED = "ids"
"""How the symbol begins that counts a batch's ragged ids."""


class BagMode(StrEnum):
    SUM = "sum"
    MEAN = "mean"
    MAX = "max"
    SINGLE = "single"
    """Each id is a bag, as in an embedding, which also returns the row of its padding."""


def is_ragged(call: Call) -> bool:
    return len(call.shapes) > STARTS


def takes_offsets(node: Node) -> bool:
    return node.kind == BAG_LOOKUP and len(node.inputs) > STARTS


def is_sparse_lookup(node: Node) -> bool:
    return node.kind == BAG_LOOKUP and bool(node.attrs.get("sparse"))


def factors(call: Call) -> Factoring:
    mode, given = BagMode(call.attrs["mode"]), call.operand(IDS)
    bags: Dims = tuple((f"b{dim}",) for dim in range(len(call.shape) - 1))
    ids: Dims = ((),) if is_ragged(call) else bags if mode is BagMode.SINGLE else (*bags, ())
    if len(given) != len(ids) or len(call.operand(TABLE)) != 2 or len(call.shapes) == LENGTHS:
        raise ValueError(
            "it takes a matrix, and either ids for each bag or a list of them with starts and lengths"
        )
    operands = [((ROWS,), (COLUMNS,)), ids, ids, bags, bags][: len(call.shapes)]
    factoring = measure(call, operands, (*bags, (COLUMNS,)))
    return replace(factoring, whole=frozenset({ROWS})) if mode is BagMode.MAX else factoring


def id_count(call: Call) -> int:
    """The ids that a device looks up. If the rows are split, all of them may be among one device's."""
    if is_ragged(call):
        return math.ceil(math.prod(call.shape[:-1]) * float(call.attrs.get("length", 1)))
    return math.prod(call.operand(IDS))


def rows_bytes(call: Call) -> int:
    """One row for each id."""
    return id_count(call) * call.shape[-1] * ITEMSIZE[call.dtype]


def moved_bytes(call: Call) -> int:
    return rows_bytes(call) + result_bytes(call) + 4 * ID_BYTES * id_count(call)


def saves(needs: Sequence[bool]) -> Sequence[int]:
    """Only the gradient of the ids' weights needs the table."""
    return range(TABLE if any(needs[WEIGHTS:]) else IDS, len(needs))


def stash_bytes(call: Call) -> int:
    """A maximum keeps the row that each element came from."""
    return ID_BYTES * math.prod(call.shape) if call.attrs["mode"] == BagMode.MAX else 0


def workspace_bytes(call: Call, needs: Sequence[bool]) -> int:
    """Backward lists each id's bag and row, and gives each id its bag's gradient."""
    if call.attrs["mode"] == BagMode.MAX:
        return result_bytes(call)
    lists = 2 + (is_ragged(call) or any(needs[WEIGHTS:]))
    return rows_bytes(call) * (1 + any(needs[WEIGHTS:])) + lists * ID_BYTES * id_count(call)
