"""Schedules are tables: the actions that each stage takes in a step, in order. No pipeline is one stage."""

from collections import Counter
from enum import StrEnum
from functools import lru_cache
from typing import Literal, NamedTuple

from shardplan.sharding.pipeline import most_in_flight


class Phase(StrEnum):
    """A lone stage gathers and reduces behind its first and last micro-batch. A pipeline has phases for that."""

    GATHER = "gather"
    FIRST_FORWARD = "first forward"
    FORWARD = "forward"
    BACKWARD = "backward"
    LAST_BACKWARD = "last backward"
    REDUCTION = "reduction"
    TIED = "tied gradients"
    OPTIMIZER = "optimizer"


FORWARDS = (Phase.FIRST_FORWARD, Phase.FORWARD)
BACKWARDS = (Phase.BACKWARD, Phase.LAST_BACKWARD)


class Action(NamedTuple):
    """One phase of one chunk. Chunk `c` runs on stage `c % stages`."""

    phase: Phase
    chunk: int
    micro_batch: int = 0


def schedule_name(interleave: int) -> Literal["1f1b", "interleaved-1f1b"]:
    return "interleaved-1f1b" if interleave > 1 else "1f1b"


@lru_cache(maxsize=256)
def schedule(stages: int, interleave: int, micro_batches: int, stage: int) -> tuple[Action, ...]:
    """One stage's whole step."""
    actions = _one_forward_one_backward(stages, interleave, micro_batches, stage)
    chunks = range(stage, stages * interleave, stages)
    if stages == 1:
        actions[0] = actions[0]._replace(phase=Phase.FIRST_FORWARD)
        actions[-1] = actions[-1]._replace(phase=Phase.LAST_BACKWARD)
    else:
        actions[:0] = (Action(Phase.GATHER, chunk) for chunk in chunks)
        actions += (Action(Phase.REDUCTION, chunk) for chunk in reversed(chunks))
        actions.append(Action(Phase.TIED, stage))
    return (*actions, *(Action(Phase.OPTIMIZER, chunk) for chunk in chunks))


def _one_forward_one_backward(stages: int, interleave: int, micro_batches: int, stage: int) -> list[Action]:
    """Forward until the pipeline is full, and then alternately. Interleaving takes a micro-batch a stage in each round.

    A short last round is laid out as a full one, so that all stages agree on the order.
    """

    def rounds(phase: Phase, chunks: range) -> list[Action]:
        return [
            Action(phase, chunk, number)
            for first in range(0, micro_batches, stages)
            for chunk in chunks
            for number in range(first, first + stages)
        ]

    chunks = range(stage, stages * interleave, stages)
    forwards, backwards = rounds(Phase.FORWARD, chunks), rounds(Phase.BACKWARD, chunks[::-1])
    ahead = min(most_in_flight(stages, interleave, stage) - 1, len(forwards))
    steady = [action for pair in zip(forwards[ahead:], backwards, strict=False) for action in pair]
    actions = [*forwards[:ahead], *steady, *backwards[len(forwards) - ahead :]]
    return [action for action in actions if action.micro_batch < micro_batches]


def phase_counts(stages: int, interleave: int, micro_batches: int, stage: int) -> Counter[tuple[Phase, int]]:
    """How often a stage runs each phase of each chunk, without a table of all micro-batches."""
    counts = Counter(action[:2] for action in schedule(stages, interleave, 1, stage))
    for chunk in range(stage, stages * interleave, stages):
        counts[Phase.FORWARD, chunk] += micro_batches - 1
        counts[Phase.BACKWARD, chunk] += micro_batches - 1
    return +counts


def held_at_first_backward(stages: int, interleave: int, micro_batches: int, stage: int) -> list[int]:
    """The micro-batches in flight in each of a stage's chunks."""
    counts, left = [0] * interleave, most_in_flight(stages, interleave, stage)
    for first in range(0, min(micro_batches, left), stages):
        for chunk in range(interleave):
            taken = min(stages, micro_batches - first, left)
            counts[chunk], left = counts[chunk] + taken, left - taken
    return counts


def filling_micro_batches(stages: int, interleave: int, micro_batches: int, stage: int) -> int:
    """Enough micro-batches for a stage to get as full as with all: it fills, gains its gradients, and goes on."""
    enough = 3 * stages if interleave > 1 or stages == 1 else stages - stage + 1
    return min(micro_batches, enough)
