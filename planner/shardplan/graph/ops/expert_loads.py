"""One device's part of an experts operator: its rows, and the bytes that they take at each moment."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from shardplan.graph.dtypes import ITEMSIZE
from shardplan.graph.nodes import Call
from shardplan.graph.ops import work
from shardplan.graph.ops.expert_body import FEATURES, ROWS, SCORE
from shardplan.graph.ops.expert_program import ARRIVED, VIEWS, BackwardOp, ExpertProgram, RowKernel
from shardplan.graph.ops.experts_op import CHOSEN, TOKENS, UP, WEIGHTS, slots_of
from shardplan.graph.ops.operators import OPERATORS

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


def most_chosen(choices: int, among: int, experts: int) -> int:
    """How many of a token's choices can fall `among` so many of the experts, which caps any imbalance."""
    return choices if among == experts else min(choices, among)


class RowTensors:
    """The sizes of a program's tensors under a load, and what they add up to."""

    def __init__(self, load: Load, program: ExpertProgram) -> None:
        self.load, self.program, call = load, program, load.call
        self.widths = {"": 1, FEATURES: call.shape[-1]}
        for terms, shape in zip(program.body.weights.values(), call.shapes[UP:], strict=True):
            self.widths.update(zip(terms, shape or (), strict=True))
        whole = {name: work.operand_bytes(call, slot) for name, slot in slots_of(program.body).items()}
        self.nbytes = {
            name: whole[weight]
            if weight
            else self.widths[width] * ITEMSIZE[dtype] * (load.received if by_row else 1)
            for name, (width, by_row, dtype, weight) in program.tensors.items()
        }

    def call(self, name: str, operands: Sequence[str]) -> Call:
        """An elementwise step, as the operator table reads it."""
        tensors = [self.program.tensors[each] for each in (*operands, name)]
        *shapes, shape = ((self.load.received if t.by_row else 1, self.widths[t.width]) for t in tensors)
        return Call(tuple(shapes), tuple(t.dtype for t in tensors[:-1]), shape, tensors[-1].dtype, {})

    def scratch_bytes(self, kernel: RowKernel) -> int:
        """A SLOPE makes its operator's result again, and then takes what that one's backward does."""
        if kernel.step.op != BackwardOp.SLOPE:
            return 0
        attrs = dict(kernel.step.attrs)
        step, wanted = attrs["of"], attrs["of"].args[attrs["slot"]]
        needs = [name == wanted for name in step.operands]
        workspace = OPERATORS[step.op].workspace_bytes(self.call(step.name, step.operands), needs)
        return self.nbytes[step.name] + workspace

    def stash_bytes(self) -> int:
        """What the program keeps, and the orders of the rows."""
        return self.load.pieces * sum(self.nbytes[name] for name in self.program.kept) + self._order_bytes

    @property
    def _order_bytes(self) -> int:
        load = self.load
        return (
            load.pieces * load.received * load.regroups + math.prod(load.call.operand(CHOSEN))
        ) * INDEX_BYTES

    def forward_workspace_bytes(self) -> int:
        """What forward holds at its fullest moment, beyond the result and the stash."""
        return _Sweep(self).forward()

    def backward_workspace_bytes(self) -> int:
        """What backward holds at its fullest moment, beyond the operands' gradients."""
        return _Sweep(self).backward()


class _Sweep:
    """Makes and frees bytes as the runtime does. A piece's generator yields where the runtime's does."""

    def __init__(self, tensors: RowTensors) -> None:
        self._tensors, self._load, self._program = tensors, tensors.load, tensors.program
        self._held = self._peak = self._combined = 0
        self._collected: set[str] = set()

    def forward(self) -> int:
        return self._in_turns([self._forward() for _ in range(self._load.pieces)])

    def backward(self) -> int:
        return self._in_turns([self._backward() for _ in range(self._load.pieces)])

    def _in_turns(self, pieces: list[Iterator[None]]) -> int:
        list(zip_longest(*pieces))
        if len(pieces) > 1:  # their tokens are joined
            self._swap(self._combined, self._combined)
        return self._peak - self._held

    def _swap(self, made: int, freed: int = 0) -> None:
        self._peak = max(self._peak, self._held + made)
        self._held += made - freed

    def _forward(self) -> Iterator[None]:
        self._swap(self._tensors.nbytes[SCORE])
        yield from [None] * (self._load.members > 1)
        yield from self._spread(ROWS)
        yield from self._run(self._program.forward)
        yield from self._combine()

    def _backward(self) -> Iterator[None]:
        yield from self._spread(ARRIVED)
        yield from self._run(self._program.backward)

    def _spread(self, name: str) -> Iterator[None]:
        load, rows = self._load, self._tensors.nbytes[name]
        self._swap(load.sent_bytes)
        if load.members > 1:
            self._swap(rows)
            yield
            self._swap(0, load.sent_bytes)
        self._swap(rows * load.regroups, rows * load.regroups)

    def _combine(self) -> Iterator[None]:
        load, result = self._load, work.result_bytes(self._load.call) // self._load.pieces
        self._swap(load.rows_bytes * load.regroups, load.rows_bytes * load.regroups)
        if load.members > 1:
            self._swap(load.sent_bytes)
            yield
            self._swap(0, load.rows_bytes)
        self._swap(result, load.sent_bytes)
        self._combined += result

    def _run(self, kernels: Sequence[RowKernel]) -> Iterator[None]:
        nbytes, views = self._tensors.nbytes, set()
        for kernel in kernels:
            step, stays = kernel.step, kernel.into
            if step.op in VIEWS:
                views.add(step.name)
            elif step.op == BackwardOp.RETURN:
                stays = step.args[0]
                yield from self._combine()
            elif step.op == BackwardOp.COLLECT:
                stays = None if step.args[1] in self._collected else step.args[0]
                self._collected.add(step.args[1])
            elif kernel.into is None:
                scratch = self._tensors.scratch_bytes(kernel)
                self._swap(nbytes[step.name] + scratch, scratch)
            for name in kernel.frees:
                self._held -= 0 if name == stays or name in views else nbytes[name]
