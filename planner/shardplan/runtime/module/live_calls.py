"""One call of a parallelized model: run its Python on a tape, run the tape under the plan, and hand back values."""

import gc
import math
import warnings
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardplan.compat import pytree
from shardplan.compat.autograd import keeps_graph
from shardplan.compat.dispatch import without_dispatch_modes
from shardplan.compat.patches import VersionError
from shardplan.errors import InputError
from shardplan.frontend.arguments import Arguments
from shardplan.frontend.export.tracing import loss_of, required_loss
from shardplan.frontend.recording.forward_pass import Owed, check_checkpoints, record
from shardplan.frontend.recording.handles import Handle
from shardplan.frontend.recording.interception import has_users_saved_tensor_hooks
from shardplan.frontend.recording.opaque.eager import Obstacle, note_obstacle
from shardplan.frontend.recording.opaque.probing import Probes
from shardplan.frontend.recording.opaque.snapshot import Snapshot
from shardplan.frontend.recording.recorder import Recorder
from shardplan.frontend.recording.script import Script
from shardplan.frontend.recording.tape import Kind, Tape
from shardplan.frontend.recording.towers.slotted_tape import Share, SlottedTape, slotted
from shardplan.frontend.recording.towers.tower_recorder import TowerRecorder, recorder_class
from shardplan.frontend.tracebacks import describe_failure, innermost_module
from shardplan.plans.reading import Reading
from shardplan.runtime.comm.together import gathered, raise_together
from shardplan.runtime.dtensors import as_dtensor
from shardplan.runtime.executor.batch_parts import batch_layout
from shardplan.runtime.executor.engine import Engine
from shardplan.runtime.executor.outputs import as_whole
from shardplan.runtime.executor.state import State
from shardplan.runtime.module.agreement import agree_on_call, bytes_of, frozen_in_any_stage
from shardplan.runtime.module.handing_back import HandBack
from shardplan.runtime.module.in_step import OtherRankError, OutOfStepError, Point, first_ranks_draws, meet
from shardplan.runtime.module.memory_checks import fits_eagerly, needs_whole_batch, require_room
from shardplan.runtime.module.padding import is_padded_on_the_right, needs_no_mask
from shardplan.runtime.module.variants import Purpose, Variants
from shardplan.runtime.module.whole_weights import WholeWeights
from shardplan.runtime.ops.randomness import seeded
from shardplan.runtime.parameters.shards import Shards
from shardplan.runtime.parameters.stale_weights import OldViewError

KEPT_SCRIPTS, KEPT_SEEDS = 64, 4096
SAMPLED_ELEMENTS = 1 << 16
_HOOKED = {"": Obstacle("", "is called under a checkpoint or hooks on its saved tensors", lasts=False)}


@dataclass
class ModelCall:
    function: Callable[..., Any]
    arguments: Arguments
    is_step: bool
    seed: tuple[int, ...]
    whole: Arguments | None = None
    """For a model of fixed batch: the step's arguments, of which `arguments` are the first micro-batch's."""
    local: Mapping[str, Tensor] = field(default_factory=dict)


class _Recorded(NamedTuple):
    script: Script
    tape: Tape
    """The tape that the script is of: the recorder's, or that with its towers in slots."""
    owed: Owed
    slotted: SlottedTape | None = None


class _Runnable(NamedTuple):
    engine: Engine
    numbers: Mapping[str, Mapping[str, float]]
    takes_whole_batch: bool


class _TapeError(Exception):
    """The model's Python failed on every rank before it had gone eager. Its cause may be only the handles."""


class LiveCalls:
    def __init__(self, model: torch.nn.Module, reading: Reading, shards: Shards) -> None:
        self._model, self._reading, self._shards, self._device = model, reading, shards, shards.device
        origin = reading.graph.origin
        self.opaque = {path: Obstacle(path, cause) for path, cause in origin.get("opaque", {}).items()}
        self.opaque |= {"": Obstacle("", origin["eager"])} if "eager" in origin else {}
        self.variants = Variants(model, reading, shards)
        self.engine: Engine | None = None
        """The engine that ran the last call, or None if that was eager."""
        self.obstacle: Obstacle | None = None
        """The reason for the last eager call."""
        halves = {dtype for dtype in shards.computing.values() if dtype.itemsize == 2} - shards.built_in
        self._probes = Probes(self._device, next(iter(halves), None))
        self._scripts: dict[Hashable, Script] = {}
        self._seeds: dict[int, tuple[int, ...]] = {}
        self._recorder_class = recorder_class(model)
        self._without_slots: set[str] = set()
        """The digests of the scripts in slots that have no graph."""
        self._kinds: set[Hashable] = set()
        self._warned: set[Obstacle] = set()
        self._data_index = reading.plan.data_shard(torch.distributed.get_rank()).index
        self._needs_no_mask = needs_no_mask(reading.graph)
        self._fits_eagerly = fits_eagerly(reading)

    def run(self, call: ModelCall) -> Any:
        """Returns what the model returns or, for a step, its loss."""
        shards, tensors = self._shards, call.arguments.tensors
        kind = tuple(tensors), self._model.training, call.is_step
        if shards.groups.stages > 1:
            held = {n: p for n, p in shards.parameters.items() if shards.shows_all or shards.is_held(n)}
            frozen = frozen_in_any_stage(list(shards.parameters), held, self._device)
            for name, parameter in shards.parameters.items():
                if parameter.requires_grad == (name in frozen):
                    parameter.requires_grad_(name not in frozen and parameter.is_floating_point())
        with shards.absent.listed():
            call.local, before = shards.local(), None
            if kind not in self._kinds:
                frozen = {name for name, p in shards.parameters.items() if not p.requires_grad}
                modes = [module.training for module in self._model.modules()]
                agree_on_call((modes, frozen), tensors, self._data_index)
                before = Snapshot(self._model, contents=True)
            is_hooked = torch.is_grad_enabled() and has_users_saved_tensor_hooks()
            try:
                result = self._attempt(call, _HOOKED | self.opaque if is_hooked else self.opaque)
            except _TapeError as failure:
                result = self._retry(call, failure.args[0], before)
        self._kinds.add(kind)
        return result

    def _retry(self, call: ModelCall, error: Exception, before: Snapshot | None) -> Any:
        cause = f"fails on a tape: {describe_failure(error)}"
        obstacle = Obstacle(innermost_module(self._model, error), cause)
        if before is None or not self._fits_eagerly:
            raise error from None
        before.restore()
        return self._attempt(call, {"": obstacle})

    def _attempt(self, call: ModelCall, opaque: Mapping[str, Obstacle]) -> Any:
        device = self._device
        with ExitStack() as stack:
            stack.enter_context(first_ranks_draws(device))
            generator = hash(torch.get_rng_state().numpy().tobytes())
            call.seed = self._seeds.get(generator, call.seed)
            if device.type == "cuda":
                stack.enter_context(seeded(device, *call.seed))
            host = WholeWeights(self._shards, stack, fits_eagerly=self._fits_eagerly)
            recorder = self._recorder_class(
                self._model, host, self._probes, self._shards.computing, self._shards.parameters
            )
            try:
                result = record(recorder, self._model, call.function, call.arguments, opaque)
                result = required_loss(result) if call.is_step else result
                if recorder.eager is None:
                    with recorder.paused():
                        recorded = self._recorded(call, recorder, result)
            except (OtherRankError, OutOfStepError):
                raise
            except Exception as error:  # the model's own code can raise anything
                points = {point for point, _ in meet(Point.FAILED, 0, device, error)}
                if (
                    points == {Point.FAILED}
                    and not host.has_met
                    and not isinstance(error, OldViewError | VersionError)
                ):
                    raise _TapeError(error) from error
                raise
            if recorder.eager is None:
                found = self._engine(call, recorder, host, recorded)
                if isinstance(found, Obstacle) and recorded.slotted:
                    self._without_slots.update([recorded.script.digest] * found.lasts)
                    recorded = self._as_it_is(recorder, result)
                    found = self._engine(call, recorder, host, recorded)
                if not isinstance(found, Obstacle):
                    if recorder.draws.deferred:
                        self._note_draws(generator, call.seed)
                    stack.close()
                    back = HandBack(
                        recorder,
                        recorded.owed,
                        result,
                        self._shards,
                        is_step=call.is_step,
                        slotted=recorded.slotted,
                    )
                    return self._planned(call, recorded, back, found)
                with recorder.paused():
                    recorder.go_eager(found)
        assert host.obstacle is not None
        host.leave_views()
        return self._eager(call, recorder, result, host.obstacle)

    def _note_draws(self, generator: int, seed: tuple[int, ...]) -> None:
        """Advances torch's generator, as the draws would have. A loop that winds it back gets the same draws again."""
        torch.rand((), device="cpu")
        self._seeds[generator] = seed
        if len(self._seeds) > KEPT_SEEDS:
            del self._seeds[next(iter(self._seeds))]

    def _recorded(self, call: ModelCall, recorder: Recorder, result: Any) -> _Recorded:
        """With the towers in slots, if the call has any and they can be."""
        self._shards.old_views.refuse(source.tensor for source in recorder.tape.sources.values())
        if isinstance(recorder, TowerRecorder) and not call.whole:
            value = loss.value if type(loss := loss_of(result)) is Handle else None
            if (owed := Owed.of(recorder, value)).planned and call.is_step:
                gc.collect()  # a handle that only garbage holds is owed nothing
                owed = Owed.of(recorder, value)
            found = slotted(recorder, value, owed.planned, self._share(call))
            if found and not (found.bases and (call.is_step or set(owed.writes.values()) & found.moved)):
                script = Script.of(found.tape, value, found.results, recorder.writes.statistics)
                if script.digest not in self._without_slots:
                    return _Recorded(script, found.tape, owed, found)
        return self._as_it_is(recorder, result)

    def _share(self, call: ModelCall) -> Share:
        """If the text is split over the data-parallel ranks, each makes only its own samples' slots and tables."""
        reading, ranks = self._reading, self._reading.plan.data_shard(0).count
        texts = (tensor for path, tensor in call.arguments.tensors.items() if path.endswith("input_ids"))
        if not any(isinstance(tensor, DTensor) and len(tensor) % ranks == 0 for tensor in texts):
            return Share()

        def joined(part: Tensor) -> Tensor:
            shape, layout = (len(part) * ranks, *part.shape[1:]), batch_layout(reading, part.dim())
            return as_dtensor(part.to(self._device), shape, layout, self._shards.mesh)

        return Share(self._data_index, ranks, joined)

    def _as_it_is(self, recorder: Recorder, result: Any) -> _Recorded:
        tape, loss = recorder.tape, loss_of(result)
        value, key = loss.value if type(loss) is Handle else None, tape.key
        owed = Owed.of(recorder, value)
        if (script := self._scripts.get((key, value, owed.planned))) is None and owed.planned:
            gc.collect()  # a handle that only garbage holds is owed nothing
            owed = Owed.of(recorder, value)
            script = self._scripts.get((key, value, owed.planned))
        if script is None:
            if len(self._scripts) >= KEPT_SCRIPTS:
                self._scripts.clear()
            script = Script.of(tape, value, owed.planned, recorder.writes.statistics)
            self._scripts[key, value, owed.planned] = script
        return _Recorded(script, tape, owed)

    def _engine(
        self, call: ModelCall, recorder: Recorder, host: WholeWeights, recorded: _Recorded
    ) -> _Runnable | Obstacle:
        """A collective: finds what runs the script, or the reason why the call must go on eagerly."""
        script, tape = recorded.script, recorded.tape
        padded = call.is_step and self._needs_no_mask and not script.results
        padded = padded and is_padded_on_the_right(call.arguments.tensors)
        trains = call.is_step and torch.is_grad_enabled()
        everyone = meet(
            Point.RECORDED, (_checksum(script, tape) * 2 + trains) * 2 + padded, self._device, "has finished"
        )
        host.has_met = True
        if len({(point, tag // 2) for point, tag in everyone}) > 1:
            if all(point == Point.RECORDED for point, _ in everyone):
                agree_on_call(trains, call.arguments.tensors, self._data_index)
            return Obstacle("", "computes or keeps other tensors on some ranks than on others", lasts=False)
        profiles = [tape.steps[place].entry.template for place in script.opaque.values()]
        loud = [profile.what for profile in profiles if profile.backward_effects]
        if self._shards.groups.stages > 1 and loud:
            return Obstacle("", f"has a backward that all stages must see: {loud[0]}", lasts=False)
        if call.whole and (host.reads_inputs or script.results):
            raise InputError(
                "A model of fixed batch that reads or keeps tensors in Python cannot take several passes."
            )
        purpose = Purpose(call.is_step, all(tag % 2 for _, tag in everyone))
        with without_dispatch_modes(), torch.autocast(self._device.type, enabled=False):
            found = self.variants.find(script, tape, purpose, self._fits_eagerly)
        if found is None:
            return Obstacle("", "needs another graph in every call", lasts=False)
        variant, numbers = found
        if isinstance(variant.engine, Obstacle):
            return variant.engine
        shapes = [tuple(tensor.shape) for tensor in script.inputs(tape)]
        require_room(self._reading.plan, variant, shapes, is_step=call.is_step)
        at_once = call.is_step and not call.whole and needs_whole_batch(self._reading, variant, shapes)
        return _Runnable(variant.engine, numbers, at_once)

    def _planned(self, call: ModelCall, recorded: _Recorded, back: HandBack, found: _Runnable) -> Any:
        recorder, shards, self.engine = back.recorder, self._shards, found.engine
        script, tape = recorded.script, recorded.tape

        def read(tensor: Tensor) -> Tensor:
            return tensor.clone() if id(tensor) in back.copied else tensor

        names = (node.name for node in self.engine.graph.sources("input"))
        tensors = script.inputs(tape, call.whole.tensors if call.whole else {})
        inputs = {name: read(tensor).detach() for name, tensor in zip(names, tensors, strict=True)}
        buffers = {n: read(tape.sources[v].tensor) for kind, n, v in script.sources if kind is Kind.BUFFER}
        calls = {}
        for key, place in script.opaque.items():
            step = tape.steps[place]
            calls[key] = partial(step.opaque.results, profile=step.entry.template, mode=step.entry.mode)
        copies = {n: t.clone() for n, t in call.local.items() if id(shards.parameters[n]) in back.copied}
        delays_hooks = (
            call.is_step and shards.shows_all
        )  # so that all ranks run them; it shows the gradients first
        local, done = {**call.local, **copies}, (lambda: None) if delays_hooks else shards.show_gradients
        state = State(
            local,
            buffers,
            shards.deliver,
            call.seed,
            calls,
            found.numbers,
            done=done,
            filled=recorded.slotted.filled if recorded.slotted else {},
        )
        with torch.autocast(self._device.type, enabled=False):
            if call.is_step:
                self._check_checkpoints(recorder)
                recorder.checkpoints.calls.clear()
                with shards.hooks.delayed() if delays_hooks else nullcontext():
                    loss, *kept = self.engine.step(state, inputs, whole_batch=found.takes_whole_batch)
                back.after_step(loss, kept)
                return loss
            made = back.after_forward(self.engine.forward(state, inputs))
        recorder.checkpoints.start(recorder)
        self._check_in_backward(recorder, made)
        return back.returned

    def _check_in_backward(self, recorder: Recorder, outputs: Iterable[Any]) -> None:
        waiting = [recorder]  # emptied, since the loop may keep its losses

        def check(gradients: Any) -> None:
            if waiting:
                self._check_checkpoints(*waiting)
                if not keeps_graph():
                    waiting.pop().checkpoints.calls.clear()

        for output in outputs if recorder.checkpoints.calls else ():
            if isinstance(output, Tensor) and output.grad_fn:
                output.grad_fn.register_prehook(check)

    def _check_checkpoints(self, recorder: Recorder) -> None:
        if recorder.checkpoints.calls:
            refusal = None
            try:
                with self._shards.absent.listed():
                    check_checkpoints(recorder, self.opaque)
            except InputError as error:  # a rank sees only its own shards change
                refusal = error
            raise_together(refusal, self._device)

    def _eager(self, call: ModelCall, recorder: Recorder, result: Any, obstacle: Obstacle) -> Any:
        self.engine, loss = None, loss_of(result)
        meet(Point.FINISHED, 0, self._device, "has finished")
        values = gathered(None if loss is None else float(loss.detach()))
        if odd := next((rank for rank, v in enumerate(values) if not _agree(v, values[0])), None):
            raise InputError(
                f"The model's loss is {values[0]} on rank 0 and {values[odd]} on rank {odd}, for the same batch. "
                "Give all ranks the same attributes, hooks, arguments and seeds of the model's own generators."
            )
        obstacle = min(gathered(obstacle), key=lambda each: not each.lasts)  # all ranks must note the same
        self._note(obstacle)
        self._check_in_backward(recorder, pytree.tree_leaves(result))
        if not call.is_step:
            for leaf in pytree.tree_leaves(result):
                if isinstance(leaf, Tensor) and not recorder.kind_of(leaf):
                    as_whole(leaf)
            return result
        if result.requires_grad:
            result.backward()
        return result.detach()

    def _note(self, obstacle: Obstacle) -> None:
        self.obstacle, was_eager = obstacle, "" in self.opaque
        if obstacle.lasts:
            note_obstacle(self.opaque, obstacle)
        if not was_eager and ("" in self.opaque or not obstacle.lasts) and obstacle not in self._warned:
            self._warned.add(obstacle)
            warnings.warn(
                f"{obstacle}, so every rank computes the whole batch. That is right, but slow.", stacklevel=2
            )


def _agree(first: float | None, second: float | None) -> bool:
    is_close = first is not None and second is not None and math.isclose(first, second, rel_tol=1e-4)
    return is_close or repr(first) == repr(second)  # NaN is not close to itself


def _checksum(script: Script, tape: Tape) -> int:
    """Sums up what the ranks must agree on: the operators, their numbers, and a sample of each whole input."""
    inputs = script.inputs(tape)
    total = zlib.crc32(repr((script.digest, script.numbers(tape), [t.shape for t in inputs])).encode())
    for tensor in inputs:
        if not isinstance(tensor, DTensor):
            sample = tensor.detach().reshape(-1)[:: tensor.numel() // SAMPLED_ELEMENTS | 1]
            total = zlib.crc32(bytes_of(sample), total)
    return total
