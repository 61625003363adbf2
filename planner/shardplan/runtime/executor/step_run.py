"""The executor: one rank takes the actions of its stage's table, in order. No pipeline is one stage."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from shardplan.pricing.routes import Routes
from shardplan.resharding import shard_shape
from shardplan.runtime.comm.groups import Collective
from shardplan.runtime.comm.stage_links import Works
from shardplan.runtime.comm.together import raise_together
from shardplan.runtime.executor.batch_parts import InputPart
from shardplan.runtime.executor.layers.layer_run import Observer
from shardplan.runtime.executor.layers.micro_batch import MicroBatch
from shardplan.runtime.executor.local_chunk import LocalChunk, Totals
from shardplan.runtime.executor.local_stage import LocalStage
from shardplan.runtime.executor.parameter_buckets import BucketRunner, deliver_rest
from shardplan.runtime.executor.pipeline_backward import with_backward
from shardplan.runtime.executor.state import State, StepState
from shardplan.runtime.ops.interpreter import torch_dtype
from shardplan.step.ir import Receive, Send, SumTied
from shardplan.step.lower import StageProgram
from shardplan.step.schedules import BACKWARDS, FORWARDS, GATHERS, REDUCTIONS, Action, Phase, early_receives
from shardplan.step.unblocking import unblocking_receives

_FORWARD_PHASES = (*GATHERS, *FORWARDS)
_BACKWARD_PHASES = (*BACKWARDS, Phase.WEIGHT, *REDUCTIONS)


@dataclass(frozen=True)
class MicroBatchInputs:
    """One micro-batch's inputs, and the program for their sizes."""

    parts: Mapping[str, InputPart]
    routes: Routes
    """Of the whole model."""
    program: StageProgram
    chunks: Mapping[int, LocalChunk]
    seed: tuple[int, ...]


@dataclass(frozen=True)
class _InFlight:
    """A micro-batch in one chunk, between its forward and its backward."""

    run: MicroBatch
    received: dict[int, Tensor]
    sent: dict[int, Tensor]
    outputs: dict[str, Tensor]


@dataclass(frozen=True)
class _Seeds:
    """Where backward starts."""

    gradients: Sequence[Mapping[str, Tensor | float]] = ()
    """By micro-batch, its outputs' gradients."""
    retain: bool = False


class StepRun:
    """One step, or one call of the model. `names` are the nodes that it gives back, beside the loss."""

    def __init__(
        self,
        stage: LocalStage,
        state: State,
        batches: Sequence[MicroBatchInputs],
        totals: Totals,
        names: Sequence[str],
        observer: Observer | None,
    ) -> None:
        self._stage, self._state, self._batches, self._totals = stage, state, batches, totals
        groups = self._groups = stage.groups
        self._analysis, self._observer = stage.analysis, observer
        self._makers = {name: stage.maker(name) for name in (self._analysis.graph.loss, *names)}
        self._gradients = _Gradients(stage, state)
        self._step = StepState(replace(state, deliver=self._gradients.deliver))
        self._actions = batches[0].program.actions(len(batches))
        self._backwards = {action[1:]: action for action in self._actions if action.phase in BACKWARDS}
        self._training, self._seeds = torch.is_grad_enabled(), _Seeds()
        self._in_flight: dict[tuple[int, int], _InFlight] = {}
        self._unfinished: dict[tuple[int, int], MicroBatch] = {}
        """Between their backward and their weights' gradients."""
        table = batches[0].program.table  # a plan for CPUs may run on GPUs
        self._table = table if stage.device.type == "cpu" else table._replace(synchronizes=True)
        self._arriving: dict[Action, tuple[dict[int, Tensor], Works]] = {}
        self._buckets: dict[int, BucketRunner] = {}
        """By chunk, for the gathers and reductions of once a step."""
        self._outputs: list[dict[str, Tensor]] = [{} for _ in batches]
        """By micro-batch, apart from autograd."""
        # In a larger stage the other ranks would be waiting in a collective, so there an error is raised at once.
        self._defers_errors = 1 < groups.stages == dist.get_world_size() and groups.backend != "fake"
        self._error: Exception | None = None

    def step(self, weights: Sequence[float]) -> tuple[Tensor, list[dict[str, Tensor]]]:
        """Gives the weighted sum of the micro-batches' losses, and each one's outputs."""
        loss, groups = self._analysis.graph.loss, self._groups
        self._seeds = _Seeds([{loss: weight} for weight in weights])
        with self._stage.updating_buffers(self._state):
            self._run_phases(*_FORWARD_PHASES, *(_BACKWARD_PHASES if self._training else ()))
        if self._training and self._analysis.facts[self._analysis.index[loss]].needs_gradient:
            self._finish_gradients()
        self._state.done()
        found = [self._with_placeholders(number) for number in range(len(self._batches))]
        total = torch.stack([each[loss] * weight for each, weight in zip(found, weights, strict=True)]).sum(0)
        return groups.from_stage(total, self._stage.places[self._makers[loss]]), found

    def count(self) -> list[dict[str, Tensor]]:
        """Runs counting forwards, which end before the loss. Gives each one's outputs that this stage makes."""
        del self._makers[self._analysis.graph.loss]
        self._run_phases(*_FORWARD_PHASES)
        return self._outputs

    def forward(self) -> dict[str, Tensor]:
        """The outputs of a single micro-batch. The user's backward from them takes the rest of the table."""
        with self._stage.updating_buffers(self._state):
            self._run_phases(*_FORWARD_PHASES)
        found, analysis = self._with_placeholders(0), self._analysis
        # The outputs keep this run alive, even after their backward, and it must not keep the inputs.
        self._batches, self._outputs = [replace(self._batches[0], parts={})], []
        if not self._training:
            return found
        if self._groups.stages == 1:  # no gradient comes from another stage, so autograd can go straight on
            flight, end = self._in_flight.pop((0, 0)), self._end_backward
            return {name: flight.run.differentiable(made, end) for name, made in flight.outputs.items()}
        flowing = {name: found[name] for name in found if analysis.facts[analysis.index[name]].needs_gradient}
        return found | (with_backward(analysis, flowing, self._backward_from) if flowing else {})

    def _backward_from(self, gradients: Mapping[str, Tensor], reached: Set[str], retain: bool) -> None:
        self._seeds, self._gradients.reached = _Seeds([gradients], retain), reached
        self._run_phases(*_BACKWARD_PHASES)
        self._seeds = _Seeds()
        self._end_backward()

    def _end_backward(self) -> None:
        self._finish_gradients()
        self._state.done()

    def _run_phases(self, *phases: Phase) -> None:
        """The table's actions of these phases."""
        links, early = self._stage.links, early_receives(self._table, len(self._batches))
        unblocking = unblocking_receives(self._table, len(self._batches), phases)
        for action in self._actions:
            later, others = early.get(action), unblocking.get(action, [])
            if action.phase in phases:
                self._run_action(action, [later, *others] if later and later.phase in phases else others)
            elif action.phase in BACKWARDS:
                self._start_receives(others)
                if not self._training:
                    links.wait_for_sends(action[1:])
        links.wait_for_sends()
        if self._defers_errors:
            error, self._error = self._error, None
            raise_together(error, self._stage.device)

    def _finish_gradients(self) -> None:
        deliver_rest(self._batches[0].routes, self._step, self._groups)
        for instruction in self._batches[0].program.tied:
            assert isinstance(instruction, SumTied)
            self._gradients.sum_tied(instruction)
        self._gradients.release()

    def _run_action(self, action: Action, later: Sequence[Action]) -> None:
        """The receives of the `later` actions begin with this one."""
        batch, links = self._batches[action.micro_batch], self._stage.links
        chunk, body = batch.chunks[action.chunk], batch.program.body(action)
        flows, backward = action.phase in FORWARDS + BACKWARDS, action.phase in BACKWARDS
        self._start_receives([action, *later] if flows else later)
        if action.phase is Phase.WEIGHT:
            if run := self._unfinished.pop(action[1:], None):
                self._guarded(partial(run.weight_gradients, body))
        elif not flows:
            if action.chunk not in self._buckets:
                self._buckets[action.chunk] = BucketRunner(chunk, self._step)
            for instruction in body:
                self._buckets[action.chunk].run(instruction)
        else:
            (received, works), send = self._arriving.pop(action), body[-1]
            assert isinstance(send, Send)
            links.finish_receive(list(received.values()), works, action.chunk, backward=backward)
            if backward:  # this micro-batch's activations, and the previous gradients, have long been taken
                links.wait_for_sends(action[1:], (Phase.BACKWARD, action.chunk))
            made = self._guarded(
                partial(self._backward if backward else self._forward, action, received, send)
            )
            made = made or [chunk.empty(index).zero_() for index in send.nodes]
            links.send(
                made,
                action.chunk,
                (Phase.BACKWARD, action.chunk) if backward else action[1:],
                backward=backward,
            )

    def _start_receives(self, actions: Sequence[Action]) -> None:
        """All buffers are allocated before the waiting sends, or any receive, start."""
        buffers = {}
        for action in actions:
            if action not in self._arriving:
                batch = self._batches[action.micro_batch]
                receive = batch.program.body(action)[0]
                assert isinstance(receive, Receive)
                buffers[action] = {index: batch.chunks[action.chunk].empty(index) for index in receive.nodes}
        self._stage.links.start_sends()
        for action, tensors in buffers.items():
            backward = action.phase in BACKWARDS
            works = self._stage.links.start_receive(list(tensors.values()), action.chunk, backward=backward)
            self._arriving[action] = tensors, works

    def _guarded(self, work: Callable[[], list[Tensor] | None]) -> list[Tensor] | None:
        """A stage of one rank that fails, as on a token beyond the vocabulary, sends zeros until all can raise."""
        try:
            if self._error is None:
                return work()
        except Exception as error:
            if not self._defers_errors:
                raise
            self._error = error
        self._in_flight.clear()
        self._unfinished.clear()
        return None

    def _forward(self, action: Action, received: dict[int, Tensor], send: Send) -> list[Tensor]:
        batch = self._batches[action.micro_batch]
        chunk, analysis = batch.chunks[action.chunk], batch.chunks[action.chunk].analysis
        for index, tensor in received.items():
            tensor.requires_grad_(self._training and analysis.facts[index].needs_gradient)
        forward = batch.program.body(action)
        backward = batch.program.body(self._backwards[action[1:]]) if self._training else []
        run = MicroBatch(chunk, forward, backward, self._step, self._totals, batch.seed, self._observer)
        own = {name: analysis.index[name] for name, maker in self._makers.items() if maker == action.chunk}
        made = self._stage.forward(run, self._state, batch.parts, {*own.values(), *send.nodes}, received)
        sent = {index: made[index].to(chunk.dtype(index)).contiguous() for index in send.nodes}
        outputs = {name: made[index] for name, index in own.items()}
        self._outputs[action.micro_batch] |= {name: tensor.detach() for name, tensor in outputs.items()}
        if self._training:
            self._in_flight[action[1:]] = _InFlight(run, received, sent, outputs)
        return [tensor.detach() for tensor in sent.values()]

    def _backward(self, action: Action, gradients: dict[int, Tensor], send: Send) -> list[Tensor]:
        seeds, is_reached = self._seeds, self._gradients.is_reached
        flight = self._in_flight[action[1:]] if seeds.retain else self._in_flight.pop(action[1:])
        nodes, whole = self._analysis.nodes, flight.run.chunk.whole
        pairs = [
            (flight.sent[index], gradient)
            for index, gradient in gradients.items()
            if is_reached(nodes[whole[index]].name)
        ]
        for name, seed in seeds.gradients[action.micro_batch].items():
            if (end := flight.outputs.get(name)) is not None:
                pairs.append((end, seed if isinstance(seed, Tensor) else torch.full_like(end, seed)))
        if pairs := [(end, gradient) for end, gradient in pairs if end.requires_grad]:
            flight.run.backward(*zip(*pairs, strict=True), retain=seeds.retain)
            if flight.run.chunk.routes.splits_backward:
                self._unfinished[action[1:]] = flight.run
        arrived = [flight.received[index] for index in send.nodes]
        made = [torch.zeros_like(each) if each.grad is None else each.grad.contiguous() for each in arrived]
        for tensor in arrived:
            tensor.grad = None
        return made

    def _with_placeholders(self, number: int) -> dict[str, Tensor]:
        """A micro-batch's outputs. Those that other stages make only have the right shape."""
        routes, groups, found = self._batches[number].routes, self._groups, self._outputs[number]
        for name in self._makers.keys() - found.keys():
            index = self._analysis.index[name]
            layout = routes.sharding.strategy(index).output
            dtype = torch_dtype(self._analysis.nodes[index].dtype)
            shape = shard_shape(routes.prices.call(index).shape, layout, groups.mesh_shape, groups.rank)
            found[name] = torch.zeros((), dtype=dtype, device=self._stage.device).expand(shape)
        return {name: found[name] for name in self._makers}


class _Gradients:
    """Passes finished gradients on to the model.

    A pipeline's first wait until no stage can fail, and those of tied weights for the other stages' parts.
    """

    def __init__(self, stage: LocalStage, state: State) -> None:
        self._stage, self._state = stage, state
        self._held: dict[str, Tensor] = {}
        self.reached: Set[str] | None = None
        """The nodes that backward reaches, unless it starts from the loss. Stages send zeros for the others."""

    def is_reached(self, name: str) -> bool:
        return self.reached is None or name in self.reached

    def deliver(self, name: str, gradient: Tensor) -> None:
        if self._stage.groups.stages > 1:
            self._held[name] = self._held[name].add_(gradient) if name in self._held else gradient
        else:
            self._pass_on(name, gradient)

    def release(self) -> None:
        for name in list(self._held):
            self._pass_on(name, self._held.pop(name))

    def sum_tied(self, instruction: SumTied) -> None:
        name, groups = self._stage.analysis.nodes[instruction.call.node].name, self._stage.groups
        own, members = self._held.pop(name, None), len(instruction.stages)
        total = torch.zeros_like(self._state.shards[name]) if own is None else own.contiguous()
        if total.numel():
            dist.all_reduce(total, group=groups.across(instruction.stages))
        received_bytes = 2 * total.nbytes * (members - 1) // members
        for log in groups.logs:
            log.append(Collective("all_reduce", (0,), total.nbytes, received_bytes))
        self._pass_on(name, total)

    def _pass_on(self, name: str, gradient: Tensor) -> None:
        if self.is_reached(name):
            self._state.deliver(name, gradient)
