"""What a recorded pass changes in place, and which such changes a graph can follow."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from shardplan.frontend.recording.call_templates import UnrecordableError
from shardplan.frontend.recording.handles import Meta
from shardplan.frontend.recording.inference import Inferred
from shardplan.frontend.recording.opaque.snapshot import same_values
from shardplan.frontend.recording.tape import Kind, Tape, TapeStep

MOST_COPIED_BYTES = 16 << 20


def _memory(tensor: Tensor) -> int | None:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return tensor.untyped_storage().data_ptr() or None if is_plain else None


class Writes:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self.assigned: dict[int, int] = {}
        """For each source whose `.data` was set, the new value."""
        self.hidden: set[int] = set()
        """Views of a source through `.data` or `detach`. What is written to them carries no gradient."""
        self.statistics: set[int] = set()
        """The buffers that a batch norm updates where it runs, unseen by the tape."""
        self.saved: dict[int, list[tuple[int, Sequence[int]]]] = {}
        """By source: each view of it that a backward reads, with the results of the call that saved it."""
        self._overwritten: dict[int, str] = {}
        """The results of the calls whose saved tensors have changed since, with the module that changed them."""
        self.hooks: list[tuple[int, TapeStep]] = []
        """Tensors' hooks, each with the place on the tape that it is to take."""
        self._copies: dict[int, tuple[Tensor, list[Tensor]]] = {}

    def as_it_is_now(self, tensor: Tensor) -> Tensor:
        """A copy of a tensor that lies in a numpy array, which may change unseen before the tape runs."""
        if _memory(tensor) is None or tensor.untyped_storage().resizable() or tensor.requires_grad:
            return tensor
        if tensor.nbytes > MOST_COPIED_BYTES:  # such as weights in a mapped file
            return tensor
        _, copies = self._copies.setdefault(id(tensor), (tensor, []))
        if not copies or not same_values(copies[-1], tensor):
            copies.append(tensor.clone())
        return copies[-1]

    def refuse_aliases(self, tensor: Tensor, among: Iterable[int]) -> None:
        """Raises if the tensor shares memory with one of these sources, since the tape takes each to have its own."""
        others = [self._tape.sources[value].tensor for value in among if value in self._tape.sources]
        if others and (memory := _memory(tensor)) is not None:
            for other in others:
                if other is not tensor and _memory(other) == memory:
                    raise UnrecordableError("changes a tensor that shares its memory with another")

    def note_saved(self, values: Iterable[int], results: Sequence[int]) -> None:
        for value in values:
            if (storage := self._tape.storages[value]) in self._tape.sources:
                self.saved.setdefault(storage, []).append((value, results))

    def assign(self, source: int, value: int, module: str) -> None:
        """Notes that a source's `.data` was set. Views that were saved before keep the old memory."""
        self.assigned[source] = value
        for view, results in self.saved.get(source, ()):
            if view == source:
                self._overwritten |= dict.fromkeys(results, module)

    def overwriter(self, kept: Iterable[int]) -> str | None:
        """A module that changed what the backward of these values reads. Autograd then takes the new contents."""
        reached = self._tape.differentiated(kept) if self._overwritten else ()
        return next((self._overwritten[made] for made in reached if made in self._overwritten), None)

    def note(
        self, name: str, operands: Sequence[int], found: Inferred, depends: int, module: str
    ) -> tuple[int, ...]:
        """Gives the operands that the call writes to."""
        tape = self._tape
        if "batch_norm" in name or "instance_norm" in name:
            self._note_statistics(name, operands)
            return ()
        if not self.statistics.isdisjoint(operands):
            raise UnrecordableError("reads a batch norm's statistics after it has run")
        if not found.writes:
            return ()
        for slot, meta in found.writes:
            self._check(operands[slot], meta, name, grad=found.mode.grad)
        for slot, meta in found.writes:
            value, storage = operands[slot], tape.storages[operands[slot]]
            tape.depends[storage] |= depends
            tape.written.add(storage)
            for _, results in self.saved.get(storage, ()):
                self._overwritten |= dict.fromkeys(results, module)
            for each in (value, storage) if meta.requires_grad else ():
                tape.metas[each] = tape.metas[each]._replace(requires_grad=True)
        return tuple([operands[slot] for slot, _ in found.writes])

    def _note_statistics(self, name: str, operands: Sequence[int]) -> None:
        tape = self._tape
        for value in operands[1:]:
            source = tape.sources.get(storage := tape.storages[value])
            if not source or source.kind is Kind.PARAMETER:
                continue
            if "instance" in name or source.kind is not Kind.BUFFER or storage in tape.written:
                raise UnrecordableError("keeps running statistics other than in a batch norm's own buffers")
            self.statistics.add(value)

    def _check(self, value: int, after: Meta, name: str, *, grad: bool) -> None:
        tape = self._tape
        before, storage = tape.metas[value], tape.storages[value]
        if storage in tape.sources:
            self.refuse_aliases(tensor := tape.sources[storage].tensor, tape.sources)
            if any(copy is tensor for _, copies in self._copies.values() for copy in copies):
                raise UnrecordableError("changes a tensor that lies in a numpy array")
        if after[:2] != before[:2]:
            raise UnrecordableError("changes a tensor's shape in place")
        if after.requires_grad < before.requires_grad or (name == "requires_grad_" and value in tape.sources):
            raise UnrecordableError("changes whether a tensor requires a gradient")
        if any(tape.storages[step.entry.operands[0]] == storage for _, step in self.hooks):
            raise UnrecordableError("changes a tensor in place after it has hooked its gradient")
        if tape.metas[storage].requires_grad and not (grad and before.requires_grad):
            raise UnrecordableError("changes a tensor that has a gradient, and hides that from autograd")

    def hook(self, step: TapeStep) -> None:
        """A hook also acts on the gradient from the tensor's earlier readers, so it goes where the tensor was made."""
        tape, (value,) = self._tape, step.entry.operands
        entries = list(enumerate((each.entry for each in tape.steps), 1))
        made = next((place for place, entry in entries if value in entry.results), 0)
        views = {view for view, storage in enumerate(tape.storages) if storage == tape.storages[value]}
        changed = [place for place, entry in entries if not views.isdisjoint(entry.writes)]
        self.hooks.append((max([made, *changed]), step))

    def place_hooks(self) -> None:
        """Inserts the hooks' steps into the complete tape. A tensor's first hook runs first, so its step comes last."""
        for place, step in sorted(self.hooks, key=lambda hook: -hook[0]):
            self._tape.steps.insert(place, step)
        self.hooks.clear()
