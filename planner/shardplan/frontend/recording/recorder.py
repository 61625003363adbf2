"""Runs a forward pass on handles, and notes each operator on a tape instead of computing it.

Values that need no plan, such as masks and counters, are computed when Python asks for them. If it asks for any
other, the tape so far is computed unsharded and the pass goes on *eagerly*. Either way Python runs just once.
"""

import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardplan.compat import pytree
from shardplan.compat.dispatch import BOOKKEEPING_CALLS, in_functorch_transform
from shardplan.errors import InputError
from shardplan.frontend.recording.call_templates import Parts, UnrecordableError
from shardplan.frontend.recording.checkpointing.checkpoint_watch import CheckpointWatch
from shardplan.frontend.recording.generators import Draws
from shardplan.frontend.recording.handles import Handle, Meta, RecordedSize
from shardplan.frontend.recording.inference import Inferred, infer
from shardplan.frontend.recording.opaque.eager import Eager, Host, Obstacle, StoppedPass
from shardplan.frontend.recording.opaque.opaque_call import OpaqueCall
from shardplan.frontend.recording.opaque.probing import NotOpaqueError, Probes
from shardplan.frontend.recording.opaque.trials import READS
from shardplan.frontend.recording.special_calls import SPECIAL_CALLS, read_values
from shardplan.frontend.recording.tape import INPUTS, PLAN, WEIGHTS, Entry, Kind, Mode, Source, Tape, TapeStep
from shardplan.frontend.recording.writes import Writes
from shardplan.frontend.token_loops import CUTS, LOOPS, MAX_PIECES
from shardplan.frontend.tracebacks import model_line

_METADATA_NAMES = """
dim ndimension ndim dtype device layout requires_grad is_cuda is_cpu is_meta is_mps is_xpu is_sparse is_nested
is_quantized is_floating_point is_complex is_contiguous stride storage_offset element_size itemsize nbytes __len__
get_device result_type is_inference __hash__ is_signed shape size numel nelement
"""
_METADATA = frozenset({*_METADATA_NAMES.split(), *BOOKKEEPING_CALLS})
_SIZES = frozenset({"shape", "size", "numel", "nelement"})
_mode = cache(Mode)
_DEPENDS = {Kind.INPUT: INPUTS, Kind.PARAMETER: WEIGHTS, Kind.BUFFER: 0, Kind.OUTSIDE: 0}
_THREAD = threading.local()


def recording() -> "Recorder | None":
    """Returns the recorder that the caller's code is running under, unless that is paused."""
    recorder: Recorder | None = getattr(_THREAD, "recorder", None)
    return None if recorder is None or recorder.is_paused else recorder


class Recorder(TorchFunctionMode):
    def __init__(
        self,
        model: torch.nn.Module,
        host: Host,
        probes: Probes,
        dtypes: Mapping[str, torch.dtype],
        parameters: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`dtypes` has the type in which each parameter computes, which is the type that the model's code sees.

        A caller that has just listed the model's `parameters` may pass them.
        """
        super().__init__()
        self.model, self.tape, self.device, self.is_paused = model, Tape(), probes.device, False
        self.eager: Eager | None = None
        self.in_backward = self.in_checkpoint = False
        self.for_backward: Callable[[Recorder, Any], Any] = lambda recorder, hook: hook
        """Wraps an eager pass's hook so that it finds whole weights. Holding the recorder would make a cycle."""
        self.patches: Callable[[], AbstractContextManager[None]] | None = None
        """While forward runs: the context in which autograd's threads meet the same patches."""
        self.writes, self.checkpoints = Writes(self.tape), CheckpointWatch()
        self.modules = [""]
        """The paths of the modules that are running."""
        self.reasons: dict[str, str] = {}
        """A sentence for each opaque call."""
        self.packs = False
        """Whether the positions that reached attention came from the inputs."""
        self.draws = Draws()
        self.trains = torch.is_grad_enabled()
        self._host, self._probes, self._dtypes = host, probes, dtypes
        self._names = {id(tensor): (Kind.BUFFER, name) for name, tensor in model.named_buffers()}
        named = parameters.items() if parameters else model.named_parameters()
        self._names |= {id(tensor): (Kind.PARAMETER, name) for name, tensor in named}
        self._device_type, self._reads_outside_gradients = self.device.type, False
        self._sources: dict[int, int] = {}
        self._handles: dict[int, weakref.ref[Handle]] = {}
        self._pieces: Counter[tuple[str, int]] = Counter()
        self._autocasts = _autocast_depth()

    @cached_property
    def _gradients(self) -> set[int]:
        return {id(weight.grad) for weight in self.model.parameters() if weight.grad is not None}

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    @contextmanager
    def on_this_thread(self) -> Iterator[None]:
        before, _THREAD.recorder = getattr(_THREAD, "recorder", None), self
        try:
            yield
        finally:
            _THREAD.recorder = before

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Makes the recorder active again, for the custom backwards and the hooks of an eager pass."""
        before = self.is_paused, self.in_backward
        self.is_paused, self.in_backward = False, True
        try:
            with self.on_this_thread(), self:
                yield
        finally:
            self.is_paused, self.in_backward = before

    @contextmanager
    def reopened(self) -> Iterator[None]:
        """Records again after forward, for a checkpointed function's second run. Former handles act as handles."""
        tape, tensors = self.tape, {value: reference() for value, reference in self._handles.items()}
        before = self.eager, self._sources, self._handles, self.draws, self._autocasts, tape.steps
        self._sources = self._sources | {id(t): value for value, t in tensors.items() if t is not None}
        self.eager, self._handles, self.draws, self._autocasts = None, {}, Draws(), _autocast_depth()
        if self.checkpoints.has_started:  # the sources hold what was written to them
            of_sources = {value for value, storage in enumerate(tape.storages) if storage in tape.sources}
            tape.steps = [step for step in tape.steps if of_sources.isdisjoint(step.entry.writes)]
        self.in_checkpoint = True
        try:
            yield
        finally:
            self.eager, self._sources, self._handles, self.draws, self._autocasts, tape.steps = before
            self.in_checkpoint = False

    def input(self, name: str, tensor: Tensor) -> Handle:
        return self.handle(self.source_of(tensor, (Kind.INPUT, name)))

    def handle(self, value: int) -> Handle:
        handle = self._handles[value]() if value in self._handles else None
        if handle is None:
            tape, meta = self.tape, self.tape.metas[value]
            handle = Handle.make(tape.identity, value, meta, self.device, meta.requires_grad and self.trains)
            self._handles[value] = weakref.ref(handle)
        return handle

    def alive(self) -> dict[int, Handle]:
        """The handles that Python still holds."""
        found = ((value, reference()) for value, reference in self._handles.items())
        return {value: handle for value, handle in found if type(handle) is Handle}

    def forget_handles(self, first: int) -> None:
        """Forgets the handles of the values from `first` on, whose steps were taken off the tape."""
        self._handles = {value: handle for value, handle in self._handles.items() if value < first}

    def detach(self, handle: Handle) -> None:
        """Detaches a handle in place. Its readers so far keep their gradient, and later ones have none."""
        detached = self.record(Tensor.detach, "", (handle,), {})
        self._handles[detached.value] = self._handles.pop(handle.value)
        handle.value = detached.value
        handle.requires_grad_(False)

    def kind_of(self, tensor: object) -> Kind | None:
        """Returns whether this is the model's parameter or its buffer, or None if it is neither."""
        return self._names[id(tensor)][0] if id(tensor) in self._names else None

    def source_of(self, tensor: Tensor, otherwise: tuple[Kind, str] = (Kind.OUTSIDE, "")) -> int:
        if self.eager is None and otherwise[0] is Kind.OUTSIDE and id(tensor) not in self._names:
            if id(tensor) in self._gradients:
                raise UnrecordableError("uses a parameter's gradient, which a step changes as it goes")
            tensor = self.writes.as_it_is_now(tensor)
        if (value := self._sources.get(id(tensor))) is None:
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
                raise UnrecordableError("reads a sparse, nested or quantized tensor")
            if self.eager is None:
                self.writes.refuse_aliases(tensor, self.tape.written)
            kind, name = self._names.get(id(tensor), otherwise)
            dtype = self._dtypes.get(name, tensor.dtype) if kind is Kind.PARAMETER else tensor.dtype
            meta = Meta.dense(tuple(tensor.shape), dtype, tensor.requires_grad)
            value = self._sources[id(tensor)] = self.tape.add(meta, _DEPENDS[kind])
            self.tape.sources[value] = Source(kind, name, tensor)
            self._reads_outside_gradients |= tensor.requires_grad and kind is not Kind.PARAMETER
        return value

    def value_of(self, tensor: Any) -> int:
        if type(tensor) is not Handle:
            source = self.source_of(tensor)
            return self.writes.assigned.get(source, source)
        if tensor.tape is not self.tape.identity:
            raise InputError(f"'{self.modules[-1] or 'forward'}' reads a tensor of a call that failed.")
        return tensor.value

    def mode(self) -> Mode:
        """A call under `no_grad` is noted as one with gradients, so that the two can share a graph."""
        kind, grad = self._device_type, torch.is_grad_enabled() or not self.trains
        if torch.is_autocast_enabled(kind):
            return _mode(grad, torch.get_autocast_dtype(kind))
        return _mode(grad, None, _autocast_depth() > self._autocasts)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return function(*args, **kwargs)
        name = function.__name__.partition(".")[0]
        if name == "__get__" or name == "__set__":
            name = getattr(function.__self__, "__name__", "") + " =" * (name == "__set__")
        self.is_paused = True
        try:
            if name in _METADATA or (name == "type" and len(args) + len(kwargs) == 1):
                return self._describe(function, name, args, kwargs)
            if self.eager is None:
                try:
                    return self.record(function, name, args, kwargs)
                except UnrecordableError as error:
                    self.go_eager(self.obstacle(str(error)))
            assert self.eager is not None
            return self.eager.call(function, name, args, kwargs)
        finally:
            self.is_paused = False

    def obstacle(self, reason: str, *, lasts: bool = True) -> Obstacle:
        """Returns an obstacle at the line of the model that is running."""
        return Obstacle(self.modules[-1], reason, model_line(), lasts=lasts)

    def go_eager(self, obstacle: Obstacle) -> None:
        if self.in_checkpoint:  # torch's own must see the function from its start
            raise StoppedPass(obstacle)
        with self.paused():
            self._host.go_eager(obstacle)
            self.checkpoints.seal(self)
            self.writes.place_hooks()
            self.eager = Eager(self, self._host, self._probes.half)
            self.eager.catch_up()
            self.checkpoints.start(self)

    def _describe(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        tensor = args[0] if args else None
        kind = self.kind_of(tensor)
        if kind is Kind.PARAMETER or (kind and self.eager is None):
            meta = self.tape.metas[self.value_of(tensor)]
            stand_in = Handle.make(None, -1, meta, self.device, args[0].requires_grad)
            return function(stand_in, *args[1:], **kwargs)
        result = function(*args, **kwargs)
        if name not in _SIZES or type(tensor) is not Handle:
            return result
        tape, value = tensor.tape, tensor.value
        sizes = [RecordedSize(size, tape, (None, value, dim)) for dim, size in enumerate(tensor.shape)]
        if name in ("numel", "nelement"):
            return math.prod(sizes)
        dim = args[1] if len(args) > 1 else kwargs.get("dim")
        return torch.Size(sizes) if dim is None else sizes[dim]

    def record(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Notes one call on the tape, while paused. Raises UnrecordableError if the pass must go on eagerly."""
        if in_functorch_transform():
            raise InputError(f"'{self.modules[-1] or 'forward'}' uses torch.func ({model_line()}).")
        if name in SPECIAL_CALLS:
            result = SPECIAL_CALLS[name](self, function, args, kwargs)
            if result is not NotImplemented:
                return result
        tape, parts = self.tape, Parts(self.tape.identity)
        if name in CUTS:
            self._count_pieces(args[0] if args else None)
        template = parts.encode_call(args, kwargs)
        operands, mode = tuple(map(self.value_of, parts.tensors)), self.mode()
        if name in READS:
            return read_values(self, function, name, template, parts, None)
        metas, sizes = tuple(map(tape.metas.__getitem__, operands)), tuple(map(int, parts.sizes))
        call = function, template, metas, sizes, tuple(parts.numbers)
        found = infer(*call, mode, self._probes.half)
        hidden = self.writes.hidden
        if hidden and isinstance(found, Inferred) and any(operands[at] in hidden for at, _ in found.writes):
            found = infer(*call, mode._replace(grad=False), self._probes.half)
        if not isinstance(found, Inferred):
            return read_values(self, function, name, template, parts, found)
        if self._reads_outside_gradients and any(r and r.meta.requires_grad for r in found.results):
            self._refuse_outside_gradients(operands)
        if found.random:
            self.draws.check()
        if found.random and not operands and not sizes:  # as for LayerDrop, it is drawn as in plain PyTorch
            drawn = function(*args, **kwargs)
            self.draws.drew()
            return self.record(torch.clone, "clone", (drawn,), {})
        results, written, returned = self._note(name, operands, parts.tensors, found)
        expressions = tuple([size.expression for size in parts.sizes]) if sizes else ()
        module = self.modules[-1]
        entry = Entry(function, template, operands, expressions, results, written, module, found.mode)
        tape.steps.append(TapeStep(entry, parts.numbers, sizes))
        return returned[0] if found.structure is None else pytree.tree_unflatten(returned, found.structure)

    def _count_pieces(self, whole: Any) -> None:
        """A graph would hold a loop over tokens unrolled, for one length only."""
        if type(whole) is Handle and self.tape.depends_of([whole.value]) & (INPUTS | PLAN):
            self._pieces[key := (self.modules[-1], whole.value)] += 1
            if self._pieces[key] > MAX_PIECES:
                raise UnrecordableError(LOOPS)

    def _refuse_outside_gradients(self, operands: Sequence[int]) -> None:
        for value in operands if self.trains else ():
            source = self.tape.sources.get(value)
            if source and source.kind is not Kind.PARAMETER and source.tensor.requires_grad:
                raise UnrecordableError("reads a tensor that requires a gradient and is not a parameter")

    def _note(
        self, name: str, operands: Sequence[int], tensors: Sequence[Tensor], found: Inferred
    ) -> tuple[tuple[int, ...], tuple[int, ...], list[Tensor | None]]:
        """Gives the values that a call makes, those that it writes to, and what it returns."""
        tape = self.tape
        self.draws.deferred |= found.random
        depends = tape.depends_of(operands) | PLAN * (found.random or "batch_norm" in name)
        written = self.writes.note(name, operands, found, depends, self.modules[-1])
        for value in written:
            if value not in tape.sources:
                self.handle(value).requires_grad_(tape.metas[value].requires_grad and self.trains)
        results: list[int] = []
        returned: list[Tensor | None] = []
        for result in found.results:
            if result is None:
                returned.append(None)
            elif result.is_operand and result.view_of is not None:
                results.append(operands[result.view_of])
                returned.append(tensors[result.view_of])
            else:
                base = None if result.view_of is None else operands[result.view_of]
                results.append(tape.add(result.meta, depends, base))
                returned.append(self.handle(results[-1]))
                if base in self.writes.hidden:
                    self.writes.hidden.add(results[-1])
        if found.saves:
            self.writes.note_saved([operands[slot] for slot in found.saves], [*results, *written])
        return tuple(results), written, returned

    def evaluate(self, values: Sequence[int]) -> list[Tensor]:
        """Computes values that need no plan."""
        if not values:
            return []
        tape, whole = self.tape, self._host.whole
        with torch.autocast(self.device.type, enabled=False):
            return tape.evaluate(values, lambda v: whole(tape.sources[v], tape.metas[v]), self.device)

    def opaque(self, call: OpaqueCall, cause: str | None = None) -> Any:
        """Notes a call that will run later. Raises NotOpaqueError if it must run now."""
        self.reasons[call.what] = f"{call.what} is opaque" + ("" if cause is None else f", since it {cause}")
        tape, mode = self.tape, Mode() if call.is_hook else self.mode()
        try:
            operands = tuple(map(self.value_of, call.given))
            self._refuse_outside_gradients(operands if mode.grad else ())
        except UnrecordableError as error:
            raise NotOpaqueError(f"it {error}") from error
        finally:
            call.given = []
        given = {*operands, *(source for source, new in self.writes.assigned.items() if new in operands)}
        for source in (tape.written & tape.sources.keys() | self.writes.assigned.keys()) - given:
            if call.state.reaches(tape.sources[source].tensor):
                raise NotOpaqueError(
                    "it can reach a tensor that the pass has changed, and that it is not given"
                )
        try:
            self._host.reads(call.state.tensors)
        except InputError as error:  # an eager pass sees whether it is really read
            raise NotOpaqueError("it can reach an old view of a parameter") from error
        profile = self._probes.profile(call, tape, operands, mode)
        if profile.draws:
            try:
                self.draws.check()
            except UnrecordableError as error:
                raise NotOpaqueError(f"the model {error}") from error
            self.draws.deferred = True
        entry = Entry(None, profile, operands, (), operands, (), self.modules[-1], mode)
        if call.is_hook:
            return self.writes.hook(TapeStep(entry, opaque=call))
        shapes = [tape.metas[value].shape for value in operands]
        results = tuple(tape.add(made.meta(shapes), PLAN) for made in profile.results)
        tape.steps.append(TapeStep(entry._replace(results=results), opaque=call))
        self.writes.note_saved(operands, results)
        handles = map(self.handle, results)
        leaves = [next(handles) if leaf is Tensor else leaf for leaf in profile.constants]
        return pytree.tree_unflatten(leaves, profile.structure)


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
