"""A pipeline: where the model's blocks are cut into chunks, and what each chunk recomputes."""

import math
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import pairwise
from typing import Self

from shardplan.sharding.recompute import Recompute


class Schedule(StrEnum):
    """The order of a pipeline's actions, and where its chunks lie. step/schedules.py has the tables."""

    ONE_F_ONE_B = "1f1b"
    ZERO_BUBBLE = "zero-bubble"
    DUAL_PIPE_V = "dualpipe-v"

    @property
    def splits_backward(self) -> bool:
        """Whether the weights' gradients are computed apart, after the input's has been sent."""
        return self is not Schedule.ONE_F_ONE_B

    def stage_of(self, stages: int, chunk: int) -> int:
        """Chunks go to the stages in turn, or in a V down the stages and back."""
        return min(chunk, 2 * stages - 1 - chunk) if self is Schedule.DUAL_PIPE_V else chunk % stages

    def chunks_of(self, stages: int, interleave: int, stage: int) -> list[int]:
        if self is Schedule.DUAL_PIPE_V:
            return [stage, 2 * stages - 1 - stage]
        return list(range(stage, stages * interleave, stages))

    def can_run(self, stages: int, interleave: int, passes: int) -> bool:
        """Interleaving takes the micro-batches in rounds of one for each stage."""
        if self is Schedule.DUAL_PIPE_V:
            return interleave == 2 and passes >= 2 * stages
        return interleave == 1 or passes % stages == 0

    def most_in_flight(self, stages: int, interleave: int, stage: int) -> int:
        """The forwards that wait for their backward in the steady state."""
        if self is Schedule.DUAL_PIPE_V:
            return 2 * stages + 1
        later = stages - 1 - stage
        return 1 + (interleave - 1) * stages + later * (1 if self.splits_backward or interleave == 1 else 2)

    def held_at_first_backward(self, stages: int, interleave: int, passes: int, stage: int) -> list[int]:
        """The micro-batches in flight in each of a stage's chunks."""
        if self is Schedule.DUAL_PIPE_V:
            return [min(2 * stages - stage - (stage < stages - 1), passes), min(stage + 1, passes)]
        counts, left = [0] * interleave, self.most_in_flight(stages, interleave, stage)
        for first in range(0, min(passes, left), stages):
            for chunk in range(interleave):
                taken = min(stages, passes - first, left)
                counts[chunk], left = counts[chunk] + taken, left - taken
        return counts


@dataclass(frozen=True, slots=True)
class Pipeline:
    stages: int
    cuts: tuple[int, ...]
    """The first block of each chunk but the first. A chunk may have only the embedding, or the head."""
    blocks: int
    recompute: Recompute = field(default_factory=Recompute)
    """As it is asked for: see `recomputing` for what a number means."""
    recomputes: tuple[Recompute, ...] = ()
    """By chunk."""
    schedule: Schedule = Schedule.ONE_F_ONE_B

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

    @property
    def places(self) -> list[int]:
        """The stage of each chunk."""
        return [self.stage_of(chunk) for chunk in range(self.chunk_count)]

    @property
    def schedule_name(self) -> str:
        is_interleaved = self.schedule is Schedule.ONE_F_ONE_B and self.interleave > 1
        return "interleaved-1f1b" if is_interleaved else self.schedule.value

    def stage_of(self, chunk: int) -> int:
        return self.schedule.stage_of(self.stages, chunk)

    def chunks_of(self, stage: int) -> list[int]:
        return self.schedule.chunks_of(self.stages, self.interleave, stage)

    def can_run(self, passes: int) -> bool:
        return self.schedule.can_run(self.stages, self.interleave, passes)

    def held_at_first_backward(self, passes: int, stage: int) -> list[int]:
        return self.schedule.held_at_first_backward(self.stages, self.interleave, passes, stage)

    def recomputing(self, recompute: Recompute, *, tapered: bool, spares_last: bool = False) -> Self:
        """A number holds in each chunk or, if `tapered`, in the one that keeps most blocks in flight.

        The others then recompute just so much that they keep no more than it. With `spares_last`, the model's last
        block is recomputed only if all are, as Megatron's multi-token prediction layers are.
        """
        lengths = [len(span) for span in self.spans]
        if tapered:
            flying = [self.schedule.most_in_flight(self.stages, self.interleave, s) for s in self.places]
            pairs = list(zip(lengths, flying, strict=True))
            length, passes = max(pairs, key=math.prod)
            kept = max(length - recompute.blocks, 0) * passes
            counts = [max(length - kept // passes, 0) for length, passes in pairs]
        else:
            counts = [min(recompute.blocks, length) for length in lengths]
        if spares_last and counts != lengths:
            last = max(chunk for chunk, length in enumerate(lengths) if length)
            counts[last] = min(counts[last], lengths[last] - 1)
        each = tuple(Recompute(count, recompute.selective and count > 0) for count in counts)
        asked = replace(recompute, blocks=self.longest) if counts == lengths else recompute
        return replace(self, recompute=asked, recomputes=each)
