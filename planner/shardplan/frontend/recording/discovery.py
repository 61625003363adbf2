"""`capture` for any module: finds what no graph can hold, and makes the smallest module around it opaque."""

import contextlib
import gc
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardplan.compat import pytree
from shardplan.compat.functions import replace_aliases
from shardplan.compat.patches import VersionError
from shardplan.errors import InputError
from shardplan.frontend.arguments import Arguments, split_inputs
from shardplan.frontend.export.capture import capture_module, origin_of
from shardplan.frontend.export.plain_run import check_runs
from shardplan.frontend.export.tracing import NoLossError, required_loss
from shardplan.frontend.ops.attention import fused_attention
from shardplan.frontend.ops.bags import bag_lookup
from shardplan.frontend.recording.call_templates import decode
from shardplan.frontend.recording.eager_graph import eager_graph
from shardplan.frontend.recording.forward_pass import Owed, record
from shardplan.frontend.recording.handles import Handle, Meta
from shardplan.frontend.recording.inference import CPU
from shardplan.frontend.recording.opaque.eager import Obstacle, StoppedPass, note_obstacle
from shardplan.frontend.recording.opaque.probing import Probes
from shardplan.frontend.recording.opaque.small_sizes import made_up
from shardplan.frontend.recording.opaque.snapshot import Snapshot
from shardplan.frontend.recording.recorder import Recorder
from shardplan.frontend.recording.script import Script
from shardplan.frontend.recording.tape import PLAN, Kind, Source, Tape
from shardplan.frontend.recording.towers.slotted_tape import slotted
from shardplan.frontend.recording.towers.tower_recorder import TowerRecorder, recorder_class
from shardplan.frontend.refusal import CannotRunError, NoGraphError
from shardplan.frontend.silence import quiet
from shardplan.frontend.tracebacks import describe_failure, innermost_module
from shardplan.graph.graph import Graph
from shardplan.graph.ops.visibility import DOCUMENT_LENGTH
from shardplan.graph.passes.packing import with_document_length

_CAPTURING = threading.RLock()
"""Captures run one at a time: each resets the global generators, and may look at every object in the process."""


class _NoValues:
    """A host for a model that may have no weights. What Python reads of missing values is made up."""

    def whole(self, source: Source, meta: Meta) -> Tensor:
        if not source.tensor.is_meta:
            return source.tensor.detach().to(CPU)
        blank = made_up(meta, CPU, torch.Generator().manual_seed(0), weight=source.kind is not Kind.INPUT)
        return blank if blank.is_floating_point() else torch.ones_like(blank)

    def go_eager(self, obstacle: Obstacle) -> None:
        raise StoppedPass(obstacle)

    def reads(self, tensors: Sequence[Tensor]) -> None:
        """Nothing is sharded yet, so every view is up to date."""

    def _only_when_eager(self, *given: Any, **named: Any) -> NoReturn:
        raise AssertionError("no pass goes on eagerly")

    weight = origin = wrote = assign = _only_when_eager


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """A capture runs the model's Python, but is no step of its training."""
    state = Snapshot(model, contents=True)
    try:
        with quiet(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        state.restore()


def capture_any(model: nn.Module, example_inputs: Any, name: str | None = None) -> Graph:
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    with _CAPTURING:
        replace_aliases()
        return _discover(model, example_inputs, name)


def _discover(model: nn.Module, example_inputs: Any, name: str | None) -> Graph:
    arguments = Arguments.bind(model.forward, *split_inputs(example_inputs))
    name, probes, opaque = name or type(model).__name__, Probes(CPU, None), dict[str, Obstacle]()
    while "" not in opaque:
        try:
            return _attempt(model, arguments, name, probes, opaque)
        except StoppedPass as stop:
            obstacle = stop.obstacle
        except (NoLossError, CannotRunError, VersionError):
            raise
        except NoGraphError as error:
            obstacle = Obstacle(error.module, f"has no form in a graph: {error.cause}")
        except Exception as error:  # the model's own code can raise anything, and may do so only on handles
            obstacle = Obstacle(innermost_module(model, error), f"fails on a tape: {describe_failure(error)}")
        if not opaque:
            with leaving_no_trace(model):
                check_runs(model, arguments)
        note_obstacle(opaque, obstacle)
    with leaving_no_trace(model):
        return eager_graph(model, arguments, name, opaque[""], _NoValues())


def _attempt(
    model: nn.Module, arguments: Arguments, name: str, probes: Probes, opaque: Mapping[str, Obstacle]
) -> Graph:
    with leaving_no_trace(model), torch.enable_grad():
        recorder = recorder_class(model)(model, _NoValues(), probes, {})
        result = record(recorder, model, model, arguments, opaque)
        loss = recorder.value_of(required_loss(result))
        returned = [leaf.value for leaf in pytree.tree_leaves(result) if type(leaf) is Handle]
        del result
        if Owed.of(recorder, loss).planned:
            gc.collect()
        kept = Owed.of(recorder, loss).planned
    others = [value for value in dict.fromkeys(returned) if value != loss and value not in kept]
    if towers := slotted(recorder, loss, [*kept, *others]):
        script = Script.of(towers.tape, loss, towers.results, recorder.writes.statistics)
        with contextlib.suppress(NoGraphError):
            graph = script.graph(towers.tape, script.numbers(towers.tape), model, {}, name)
            notes = _notes(recorder, towers.tape, script)
            graph = _described(graph, model, len(set(kept) - towers.moved), opaque, notes)
            return with_document_length(graph, _document_length(recorder))
    script = Script.of(recorder.tape, loss, [*kept, *others], recorder.writes.statistics)

    @cache
    def taped() -> Graph:
        graph = script.graph(recorder.tape, script.numbers(recorder.tape), model, {}, name)
        return _described(graph, model, len(kept), opaque, _notes(recorder, recorder.tape, script))

    if isinstance(recorder, TowerRecorder) and any(t.is_floating_point() for t in arguments.tensors.values()):
        # A tape's equal layers are traced once, but the model's own export would trace them all.
        with contextlib.suppress(NoGraphError):
            if "batch" in taped().symbols:
                return with_document_length(taped(), _document_length(recorder))
    direct = None
    has_bags = any(entry.function is bag_lookup for entry in script.entries)  # which only a tape makes
    if not (kept or script.opaque or has_bags):  # its own export also knows for which sizes its branches hold
        with contextlib.suppress(NoGraphError), leaving_no_trace(model):
            direct = capture_module(model, replace(arguments, packed=recorder.packs), name)
    if direct and ("batch" in direct.symbols or "batch" not in taped().symbols):
        return with_document_length(direct, _document_length(recorder))
    return with_document_length(taped(), _document_length(recorder))


def _document_length(recorder: Recorder) -> int | None:
    """Returns the length of equal documents that take as much attention as the example's, if those are known."""
    tape, values = recorder.tape, set[int]()
    for step in (step for step in tape.steps if step.entry.function is fused_attention):
        named = decode(step.entry.template, step.entry.operands, step.sizes, step.numbers, CPU)[1]
        if named.get(DOCUMENT_LENGTH) is not None:
            values.add(named["segments"])
    read = (
        tape.sources.get(v)
        for place in tape.needed(values, sizes=False)
        for v in tape.steps[place].entry.operands
    )
    if (
        not values
        or tape.depends_of(values) & PLAN
        or any(source and source.tensor.is_meta for source in read)
    ):
        return None
    lengths = []
    for segments in recorder.evaluate(sorted(values)):
        sizes = torch.cat([row.unique_consecutive(return_counts=True)[1] for row in segments])
        if len(sizes) == len(segments):
            return None
        lengths.append(round(int(sizes.square().sum()) / segments.numel()))
    return max(lengths)


def _described(
    graph: Graph, model: nn.Module, kept: int, opaque: Mapping[str, Obstacle], notes: Iterator[str]
) -> Graph:
    origin = origin_of(model) | {"kept": kept, "opaque": {path: o.cause for path, o in opaque.items()}}
    return replace(graph, origin=origin, warnings=tuple(notes))


def _notes(recorder: Recorder, tape: Tape, script: Script) -> Iterator[str]:
    """Yields one warning for each kind of opaque call, which names all the modules that make it."""
    alike: dict[tuple[str, str], dict[str, None]] = {}
    for (module, _), place in script.opaque.items():
        profile = tape.steps[place].entry.template
        how = "on each rank's own samples" if profile.split else "unsplit"
        text = recorder.reasons[profile.what].replace(f"'{module or 'forward'}'", "{}", 1)
        alike.setdefault((text, how), {})[f"'{module or 'forward'}'"] = None
    for (text, how), modules in alike.items():
        first, *more = modules
        also = f" So too: {', '.join(more)}." if more else ""
        yield f"{text.replace('{}', first, 1)}. It runs its own Python, {how}.{also}"
