"""A pipeline: where the model's blocks are cut into chunks, and what each chunk recomputes."""

import math
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Self

from shardplan.sharding.recompute import Recompute


def can_run(stages: int, interleave: int, passes: int) -> bool:
    """Interleaving takes the micro-batches in rounds of one for each stage."""
    return interleave == 1 or passes % stages == 0


def most_in_flight(stages: int, interleave: int, stage: int) -> int:
    """The forwards that wait for their backward in the steady state."""
    later = stages - 1 - stage
    return 1 + (later if interleave == 1 else (interleave - 1) * stages + 2 * later)


@dataclass(frozen=True, slots=True)
class Pipeline:
    """Chunk `c` runs on stage `c % stages`."""

    stages: int
    cuts: tuple[int, ...]
    """The first block of each chunk but the first. The last chunk may have only the head."""
    blocks: int
    recompute: Recompute = field(default_factory=Recompute)
    """As it is asked for: see `recomputing` for what a number means."""
    recomputes: tuple[Recompute, ...] = ()
    """By chunk."""

    @property
    def chunk_count(self) -> int:
        return len(self.cuts) + 1

    @property
    def interleave(self) -> int:
        return self.chunk_count // self.stages

    @property
    def spans(self) -> list[range]:
        """The blocks of each chunk."""
        return [range(start, stop) for start, stop in pairwise((0, *self.cuts, self.blocks))]

    @property
    def longest(self) -> int:
        return max(map(len, self.spans))

    def chunks_of(self, stage: int) -> range:
        return range(stage, self.chunk_count, self.stages)

    def recomputing(self, recompute: Recompute, *, tapered: bool) -> Self:
        """A number holds in each chunk or, if `tapered`, in the one that keeps most blocks in flight.

        The others then recompute just so much that they keep no more than it.
        """
        lengths = [len(span) for span in self.spans]
        if tapered:
            flying = [most_in_flight(self.stages, self.interleave, stage) for stage in range(self.stages)]
            pairs = list(zip(lengths, flying * self.interleave, strict=True))
            length, passes = max(pairs, key=math.prod)
            kept = max(length - recompute.blocks, 0) * passes
            counts = [max(length - kept // passes, 0) for length, passes in pairs]
        else:
            counts = [min(recompute.blocks, length) for length in lengths]
        each = tuple(Recompute(count, recompute.selective and count > 0) for count in counts)
        asked = replace(recompute, blocks=self.longest) if counts == lengths else recompute
        return replace(self, recompute=asked, recomputes=each)
