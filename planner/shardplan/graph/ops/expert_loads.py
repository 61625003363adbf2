"""One device's part of an experts operator: its rows, and the bytes that they take at each moment."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from shardplan.graph.dtypes import ITEMSIZE
from shardplan.graph.nodes import Call
from shardplan.graph.ops import work
from shardplan.graph.ops.experts_op import CHOSEN, DOWN, GATE, TOKENS, UP, WEIGHTS, is_gated

INDEX_BYTES = ITEMSIZE["int64"]


@dataclass(frozen=True, slots=True)
class Load:
    call: Call
    """With this device's shapes."""
    members: int
    """The devices among which rows are dispatched, this one included."""
    sent: int
    """The rows of its tokens whose experts lie on those devices."""
    received: int
    """The rows that its own experts work on."""
    pieces: int = 1
    """One, or two halves of its tokens that take turns. The rows above, and their bytes, are those of one piece."""

    @staticmethod
    def fullest(whole: Call, call: Call, members: int, pieces: int = 1) -> "Load":
        """At the stated imbalance, or with all tokens picking this device's experts if that gives fewer rows."""
        experts, own, choices = whole.operand(UP)[0], call.operand(UP)[0], whole.operand(CHOSEN)[-1]
        tokens = math.ceil(math.prod(call.shape[:-1]) / pieces)

        def rows(tokens: int, among: int) -> int:
            stated: float = whole.attrs.get("imbalance", 1) * tokens * choices * among / max(experts, 1)
            return min(math.ceil(round(stated, 6)), tokens * most_chosen(choices, among, experts))

        pooled = min(tokens * members, math.prod(whole.shape[:-1]))
        return Load(call, members, rows(tokens, min(own * members, experts)), rows(pooled, own), pieces)

    @property
    def experts(self) -> int:
        return self.call.operand(UP)[0]

    @property
    def entering(self) -> int:
        """The products that read the rows: up, and perhaps the gate."""
        return 1 + is_gated(self.call)

    @property
    def regroups(self) -> bool:
        """Rows arrive by sender, and the products need them by expert."""
        return self.members > 1 and self.experts > 1

    @property
    def sent_bytes(self) -> int:
        return self.sent * self.call.shape[-1] * ITEMSIZE[self.call.dtype]

    @property
    def rows_bytes(self) -> int:
        return self.received * self.call.shape[-1] * ITEMSIZE[self.call.dtype]

    @property
    def inner_bytes(self) -> int:
        """Of the rows at the experts' inner width."""
        return self.received * self.call.operand(UP)[1] * ITEMSIZE[self.call.dtype]

    @property
    def product_flops(self) -> float:
        return 2.0 * self.received * math.prod(self.call.operand(UP)[1:])

    @property
    def _weight_itemsize(self) -> int:
        return ITEMSIZE[self.call.dtypes[WEIGHTS] or self.call.dtype]

    @property
    def count_bytes(self) -> int:
        """Of the all-to-all that tells each member how many rows to expect, once for all pieces."""
        return self.pieces * self.members * self.experts * INDEX_BYTES

    @property
    def exchanged_row_bytes(self) -> int:
        """Of an all-to-all of a piece's rows, their results, or the gradients of either."""
        return max(self.sent_bytes, self.rows_bytes)

    @property
    def exchanged_weight_bytes(self) -> int:
        return max(self.sent, self.received) * self._weight_itemsize

    def exchanged_bytes(self, needs: Sequence[bool]) -> tuple[int, int]:
        """Of all of one piece's all-to-alls: forward its weights, rows and results, and backward their gradients."""
        rows, weights = self.exchanged_row_bytes, self.exchanged_weight_bytes
        return weights + 2 * rows, rows * (any(needs) + needs[TOKENS]) + weights * needs[WEIGHTS]

    def stash_bytes(self, needs: Sequence[bool]) -> int:
        """The rows, what the activation reads, each row's weight, and the orders of the rows."""
        each = self.rows_bytes * keeps_rows(needs) + self.entering * self.inner_bytes
        each += self.received * (self._weight_itemsize + self.regroups * INDEX_BYTES)
        return self.pieces * each + math.prod(self.call.operand(CHOSEN)) * INDEX_BYTES

    def forward_workspace_bytes(self) -> int:
        """What forward holds at its fullest moment, beyond the result and the stash."""
        result = work.result_bytes(self.call)
        moments = [
            self.inner_bytes + self.rows_bytes,
            self._moving_bytes,
            self.sent_bytes + result // self.pieces,
        ]
        if self.pieces > 1:  # the other half is on its way meanwhile, and then the two are joined
            moments = [*(moment + self.sent_bytes + self.rows_bytes for moment in moments), 2 * result]
        return max(moments) - result

    def backward_workspace_bytes(self, needs: Sequence[bool]) -> int:
        """What backward holds at its fullest moment, beyond the operands' gradients."""
        made = [work.operand_bytes(self.call, slot) * need for slot, need in enumerate(needs)] + [0]
        inner, rows, entering, total = self.inner_bytes, self.rows_bytes, self.entering, sum(made)
        tokens = made[TOKENS] // self.pieces
        # Up to the start of the rows' way back, and from its end.
        computing = [
            made[DOWN] + rows + inner,
            made[DOWN] + (entering + 1) * inner,
            made[DOWN] + entering * inner + max(entering * rows, self._moving_bytes) * needs[TOKENS],
        ]
        finishing = [
            made[DOWN] + entering * inner + self.sent_bytes * needs[TOKENS] + tokens,
            total - made[TOKENS] + tokens - made[GATE] + entering * inner,
            total - made[TOKENS] + tokens + inner,
        ]
        if self.pieces == 1:
            return max(self._moving_bytes, *computing, *finishing) - total
        travelling = self.sent_bytes + rows
        # The second half's gradient of a matrix is made whole, and then added to the first's.
        second = max(self._moving_bytes, computing[0], *(each - made[DOWN] for each in computing))
        moments = [travelling + max(self._moving_bytes, *computing), total + entering * inner + made[UP]]
        if needs[TOKENS]:  # each half finishes while the other's rows go back
            waiting = entering * inner + travelling
            moments += waiting + made[DOWN] + second, waiting + max(finishing)
            moments += total + entering * inner + self.sent_bytes, total + made[TOKENS]
        else:
            moments += travelling + max(finishing), total + second
        return max(moments) - total

    @property
    def _moving_bytes(self) -> int:
        """Rows on their way between tokens and experts are in two buffers at once."""
        dispatching = self.sent_bytes + self.rows_bytes * (self.members > 1)
        return max(dispatching, 2 * self.rows_bytes * self.regroups)


def most_chosen(choices: int, among: int, experts: int) -> int:
    """How many of a token's choices can fall `among` so many of the experts, which caps any imbalance."""
    return choices if among == experts else min(choices, among)


def keeps_rows(needs: Sequence[bool]) -> bool:
    """Only the gradients of the matrices that read the rows need them."""
    return needs[UP] or any(needs[GATE:])
