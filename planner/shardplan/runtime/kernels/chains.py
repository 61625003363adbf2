"""A chain of cheap operators, between products and collectives, as one compiled kernel."""

from collections.abc import Sequence

from torch import Tensor

from shardplan.graph.analysis.fanout import FAN_OUT
from shardplan.runtime.kernels.compiling import run_kernel
from shardplan.runtime.kernels.deferred import Application, Deferred
from shardplan.runtime.ops.local_code import local_code, plain


def run_chain(chain: Sequence[Application]) -> Tensor:
    """The last one's result. The chain has every application that its operands defer to."""
    # A fan-out is deferred or not by where its block lies, which must not make like blocks differ.
    chain = [each for each in chain if each.work.node.op != FAN_OUT]
    numbers = {each.work.index: number for number, each in enumerate(chain)}
    given: dict[int, tuple[int, Tensor]] = {}

    def place(operand: Tensor | None) -> int | None:
        """Results count up from 0, and the kernel's operands down from -1."""
        while isinstance(operand, Deferred) and operand.application.work.node.op == FAN_OUT:
            operand = operand.application.operands[0]
        if isinstance(operand, Deferred):
            return numbers[operand.application.work.index]
        return None if operand is None else given.setdefault(id(operand), (-1 - len(given), operand))[0]

    steps = [(each.work, tuple(map(place, each.operands)), each.needs_gradient) for each in chain]

    def compute(*operands: Tensor) -> Tensor:
        values = {-1 - slot: operand for slot, operand in enumerate(operands)}
        for number, (work, places, needs_gradient) in enumerate(steps):
            # The compiler fuses torch's own RMS norm.
            code = plain if work.node.kind == "rms_norm" else local_code(work.node)
            value = code(work, [None if p is None else values[p] for p in places], None)
            values[number] = value if needs_gradient else value.detach()
        return values[len(steps) - 1]

    kind = tuple(
        (work.node.op, work.node.shape, work.call.dtype, places, need) for work, places, need in steps
    )
    # A mean over a split dimension divides by its whole size.
    attrs = tuple((work.call.shape, work.whole.shapes, repr(work.call.attrs)) for work, _, _ in steps)
    return run_kernel(kind, attrs, compute, [operand for _, operand in given.values()])
