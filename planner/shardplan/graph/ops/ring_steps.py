"""Who computes what in ring attention, and the bytes that a member holds meanwhile.

Member `r` of `n` has block `r` of the sequence. Under a causal mask later blocks have more keys to see, so each member
swaps the late half of its block with its *mirror*, `n - 1 - r`. It attends within its own block while that travels.
What is left is between halves of different blocks, needs no mask, and is the same amount on every member.
`runtime/ops/ring_attention.py` makes and frees its buffers as `RingLoad` counts them; change the two together.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from shardplan.graph.dtypes import ITEMSIZE
from shardplan.graph.nodes import Call
from shardplan.graph.ops import work
from shardplan.graph.ops.visibility import BLOCKS, MASK, Reach, has

HEAD_ALIGNMENT = 8
"""CUDA's fused kernels take only heads whose width is a multiple of this."""


def ring_length(call: Call) -> int:
    """A ring runs this attention exactly if its size divides this number, which is 0 if none does at any length."""
    query, key, value = (call.operand(slot) for slot in range(3))
    if has(call, MASK) or has(call, BLOCKS) or call.attrs.get("softcap") is not None:
        return 0
    if call.attrs.get("dropout_p") or call.attrs.get("unfused") or key != value or key[3] % HEAD_ALIGNMENT:
        return 0
    if query[0] != key[0] or not query[2] or not key[2]:
        return 1
    if (call.attrs.get("window") or key[2]) < key[2]:
        return 1
    if not call.attrs.get("is_causal"):
        return math.gcd(query[2], key[2])
    return key[2] // 2 if query[2] == key[2] and key[2] % 2 == 0 else 1


@dataclass(frozen=True, slots=True)
class Ring:
    members: int
    is_causal: bool

    def mirror(self, member: int) -> int:
        return self.members - 1 - member

    def behind(self, member: int, steps: int) -> int:
        """The member whose keys this one has after so many steps.

        The second half of an even ring runs backwards, so that all meet their mirror's keys in the same step.
        """
        return self._place((self._place(member) - steps) % self.members)

    def _place(self, member: int) -> int:
        """Its own inverse."""
        half = self.members // 2
        return member if self.members % 2 or member < half else half + self.mirror(member)

    def pairs(self, member: int, step: int) -> list[tuple[int, int]]:
        """Which of a member's parts of the queries sees which part of the keys that it has in this step."""
        if not self.is_causal:
            return [(0, 0)]
        owner = self.behind(member, step)
        queries, keys = (member, self.mirror(member)), (owner, self.mirror(owner))
        return [(row, column) for row in (0, 1) for column in (0, 1) if queries[row] > keys[column]]

    def starts(self, member: int, block: int) -> list[int]:
        """Where a member's parts begin in the sequence: its block, or its early half and its mirror's late half."""
        late = [self.mirror(member) * block + block // 2] if self.is_causal else []
        return [member * block, *late]

    def most_pairs(self, step: int) -> int:
        """Of any member."""
        return 2 if self.is_causal and step and 2 * step != self.members else 1


class StepShares(NamedTuple):
    """The scores that the busiest member computes under segments, as shares of those without any."""

    own: float
    """Of a causal block with itself."""
    steps: tuple[float, ...]
    """For each step, in whole pairs of parts."""


@lru_cache(maxsize=256)
def step_shares(ring: Ring, reach: Reach) -> StepShares:
    block, members = reach.tokens // ring.members, range(ring.members)
    part = block // (1 + ring.is_causal)

    def within(start: int) -> float:
        """Between the tokens of one block. Only its first and its last segment can reach out of it."""
        stop = start + block
        first, last = reach.segment_at(start), reach.segment_at(stop - 1)
        before = (start - first.start) * (min(first.stop, stop) - start)
        after = 0 if ring.is_causal else (last.stop - stop) * (stop - max(last.start, start))
        return reach.scores(start, stop) - before - after

    def between(queries: int, keys: int) -> float:
        """Two parts share at most one segment."""
        if queries == keys:
            return within(queries)
        early, late = sorted((queries, keys))
        shared = reach.segment_at(late)
        return max(early + part - max(shared.start, early), 0) * (min(shared.stop, late + part) - late)

    def of_step(member: int, step: int) -> float:
        queries, keys = ring.starts(member, block), ring.starts(ring.behind(member, step), block)
        return sum(between(queries[row], keys[column]) for row, column in ring.pairs(member, step))

    own = max(within(member * block) for member in members) / (block**2 / 2)
    steps = (max(of_step(member, step) for member in members) / part**2 for step in members)
    return StepShares(own, tuple(steps))


@dataclass(frozen=True, slots=True)
class RingLoad:
    call: Call
    """With one member's shapes."""
    ring: Ring

    @property
    def query_bytes(self) -> int:
        """Also those of the result."""
        return work.result_bytes(self.call)

    @property
    def key_bytes(self) -> int:
        """With the values."""
        return 2 * work.operand_bytes(self.call, 1)

    @property
    def sum_bytes(self) -> int:
        """Of the result, or of the queries' gradient, while the steps add to it in at least float32."""
        return work.elements(self.call) * max(ITEMSIZE[self.call.dtype], 4)

    @property
    def stash_bytes(self) -> int:
        """Each query's log-sum-exp."""
        return self.sum_bytes // self.call.shape[-1]

    @property
    def forward_swaps(self) -> tuple[int, int]:
        """The bytes that go to the mirror before the steps, and after them."""
        return (self.query_bytes + self.key_bytes) // 2, (self.query_bytes + self.stash_bytes) // 2

    @property
    def backward_swaps(self) -> tuple[int, int]:
        before = 3 * self.query_bytes + self.key_bytes + self.stash_bytes
        return before // 2, (self.query_bytes + self.key_bytes) // 2

    def forward_workspace_bytes(self) -> int:
        """What forward holds at its fullest moment, beyond the result and the stash."""
        sums, queries, keys = self.sum_bytes, self.query_bytes, self.key_bytes
        if not self.ring.is_causal:
            return sums + 2 * keys
        swapped = self.forward_swaps[0]
        return sums + max(2 * swapped + queries, swapped + (sums + queries) // 2 + 2 * keys) - queries

    def backward_workspace_bytes(self) -> int:
        """What backward holds at its fullest moment, beyond the operands' gradients."""
        # The keys at hand and the next; and of their gradients this step's, the own, the last step's and those to come.
        buffers = {2: 3, 3: 5}.get(self.ring.members, 6)
        steps = self.sum_bytes + buffers * self.key_bytes
        if not self.ring.is_causal:
            return steps
        swapped, made = self.backward_swaps
        return swapped + max(swapped, steps + made)
