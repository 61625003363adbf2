"""The pass that frees each buffer after the last instruction that touches it."""

from collections.abc import Iterable, Sequence

from shardplan.step.ir import Buffer, Instruction


def free_dead_buffers(instructions: Sequence[Instruction], lasting: Iterable[Buffer]) -> None:
    """Sets each instruction's `frees`. The `lasting` buffers outlive them all."""
    live = set(lasting)
    for instruction in reversed(instructions):
        if dead := {*instruction.reads, *instruction.writes} - live:
            instruction.frees = dead
            live |= dead
