"""Which of a pass's sources it must take as copies, since they may change before its backward is over."""

from shardplan.frontend.recording.forward_pass import Owed
from shardplan.frontend.recording.recorder import Recorder
from shardplan.frontend.recording.tape import Kind
from shardplan.graph.analysis.structure import layer_of


def sources_to_copy(recorder: Recorder, owed: Owed, *, is_step: bool) -> set[int]:
    """By `id`: those that forward writes, and those that the loop or a hook is free to write before backward.

    It is free to where autograd would not have saved them. The graph may still read them then, since it
    recomputes layers and leaves out copies.
    """
    tape, writes = recorder.tape, recorder.writes
    values = set(owed.writes)
    has_effects = any(step.opaque and step.entry.template.backward_effects for step in tape.steps)
    if recorder.trains and (has_effects or not is_step):
        layers = {
            value: layer_of(source.name.rpartition(".")[0])
            for value, source in tape.sources.items()
            if source.kind is Kind.PARAMETER
        }
        trained = {layer for value, layer in layers.items() if layer and tape.metas[value].requires_grad}
        clones = (
            step.entry for step in tape.steps if getattr(step.entry.function, "__name__", "") == "clone"
        )
        cloned = {tape.storages[value] for entry in clones for value in entry.operands}
        for value in tape.sources.keys() - writes.saved.keys() - writes.statistics:
            is_exposed = value not in layers or layers[value] in trained or value in cloned
            if is_exposed and not tape.metas[value].requires_grad:
                values.add(value)
    return {id(tape.sources[value].tensor) for value in values}
