"""Records a model with towers so that its tape does not depend on the number or the sizes of the images.

Such a model's Python reads grids and lengths, and loops over them to make positions, orders and masks. Once a module
has read an integer, those *tables* are computed at once, and reach the tape only as tensors.
"""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardplan.frontend.huggingface.hf_attention import hugging_face_parts
from shardplan.frontend.recording.call_templates import Parts, UnrecordableError, decode
from shardplan.frontend.recording.handles import Handle, Meta, become
from shardplan.frontend.recording.inference import Inferred, infer
from shardplan.frontend.recording.opaque.trials import READS
from shardplan.frontend.recording.recorder import Recorder
from shardplan.frontend.recording.special_calls import SPECIAL_CALLS
from shardplan.frontend.recording.tape import INPUTS, PLAN, WEIGHTS, Entry, Kind, TapeStep, tensors_in
from shardplan.frontend.recording.towers.joined_patches import JoinedPatches, joined_patches
from shardplan.graph.analysis.structure import layer_of

_INTEGER_READS = frozenset({"item", "tolist", "__int__", "__index__"})
_NEVER_AT_ONCE = frozenset({"", *SPECIAL_CALLS, *READS}) - {
    *_INTEGER_READS,
    "tensor",
    "as_tensor",
    "new_tensor",
}
_AUGMENTED = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_WRITES = frozenset({"__setitem__", *(f"__i{name}__" for name in _AUGMENTED.split())})


def has_towers(model: nn.Module) -> bool:
    """Whether it is, or holds, one of transformers' language models with an encoder of images or sound."""
    for part in hugging_face_parts(model):
        config = part.config
        if len(config.sub_configs) > 1 and any(
            n in config.sub_configs for n in ("text_config", "llm_config")
        ):
            return True
    return False


def recorder_class(model: nn.Module) -> type[Recorder]:
    return TowerRecorder if has_towers(model) else Recorder


class TowerRecorder(Recorder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.tables = WeakIdKeyDictionary()
        """The tensors that were computed at once."""
        self.masked: set[int] = set()
        """The results of `activation[mask]`, whose sizes no graph can hold."""
        self._reading: set[str] = set()
        self._writable: WeakSet[Any] = WeakSet()
        """The storages of the tables that the tape has not met."""
        self._from_buffers: set[int] = set()
        self._input_views: dict[int, Tensor] = {}

    def _is_reading(self) -> bool:
        """Whether the running module has read an integer, or the tower has that it is a part of, outside its layers."""
        path = self.modules[-1]
        if path in self._reading or not self._reading or layer_of(path):
            return path in self._reading
        callers = (caller for caller in self.modules if caller in self._reading)
        return any(
            not any(f"{text}.".startswith(f"{c}.".lstrip(".")) for text in self._texts) for c in callers
        )

    @cached_property
    def _texts(self) -> list[str]:
        """The paths of the language models."""
        parts = hugging_face_parts(self.model)
        configs = {id(part.config.get_text_config()) for part in parts if part.config.sub_configs}
        return [
            path for path, each in self.model.named_modules() if each in parts and id(each.config) in configs
        ]

    def source_of(self, tensor: Tensor, otherwise: tuple[Kind, str] = (Kind.OUTSIDE, "")) -> int:
        if type(tensor) is Tensor and tensor.layout == torch.strided:
            self._writable.discard(tensor.untyped_storage())
        value = super().source_of(tensor, otherwise)
        if self.kind_of(tensor) is Kind.BUFFER:
            self._from_buffers.add(value)
        elif tensor in self.tables:
            self.tape.depends[value] |= INPUTS
        return value

    def _describe(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Other modules get a table's sizes as they get an input's, so that those are not fixed."""
        is_passed_on = self.eager is None and not self._is_reading()
        if is_passed_on and name in ("shape", "size") and args[0] in self.tables:
            args = self.handle(self.source_of(args[0])), *args[1:]
        return super()._describe(function, name, args, kwargs)

    def _note(self, name: str, operands: Any, tensors: Any, found: Inferred) -> Any:
        results, written, returned = super()._note(name, operands, tensors, found)
        storages = self.tape.storages
        if any(storages[value] in self._from_buffers for value in operands):
            self._from_buffers.update(storages[value] for value in (*results, *written))
        return results, written, returned

    def record(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        may_run = self._is_reading() and name not in _NEVER_AT_ONCE and not name.endswith("=")
        if may_run and (result := self._at_once(function, name, args, kwargs)) is not NotImplemented:
            return result
        if name == "cat" and (result := self._joined(*args, **kwargs)) is not None:
            self._reading.add(self.modules[-1])  # its loop has used the images' sizes
            return result
        steps = len(self.tape.steps)
        try:
            result = super().record(function, name, args, kwargs)
        except UnrecordableError as error:
            is_masked = name == "__getitem__" and "size depends on values" in str(error)
            if not is_masked or (result := self._masked(function, *args)) is None:
                raise
        if len(self.tape.steps) == steps and name and name not in SPECIAL_CALLS:
            made = [] if name in READS else [each for each in tensors_in(result) if type(each) is Tensor]
            is_count = (
                name in _INTEGER_READS and not args[0].is_floating_point() and args[0].dtype != torch.bool
            )
            if made or is_count:
                self._reading.add(self.modules[-1])
                self._note_tables(made, [])
        return result

    def _at_once(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Computes a call on tables and inputs. Returns NotImplemented if it must go on the tape."""
        if self._keeps_rows(name, args, kwargs):
            return NotImplemented
        parts = Parts(self.tape.identity)
        template = parts.encode_call(args, kwargs)
        if "out" in kwargs or kwargs.get("requires_grad") or not all(map(self._is_table, parts.tensors)):
            return NotImplemented
        writes = name in _WRITES or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
        if writes and any(
            self._real(each).untyped_storage() not in self._writable for each in parts.tensors[:1]
        ):
            return NotImplemented
        tensors = list(map(self._real, parts.tensors))
        args, kwargs = decode(template, tensors, map(int, parts.sizes), parts.numbers, self.device)
        result = function(*args, **kwargs)
        if name not in READS:
            self._note_tables(tensors_in(result), tensors)
        return result

    def _keeps_rows(self, name: str, args: Any, kwargs: Any) -> bool:
        """Whether the call converts pixels, or reshapes each of their rows. On the tape, it needs no other rank's."""
        if (
            name not in ("view", "reshape", "to")
            or type(args[0]) is not Handle
            or not args[0].is_floating_point()
        ):
            return False
        if name == "to":
            given = (each for each in (*args[1:], *kwargs.values()) if isinstance(each, torch.dtype | Tensor))
            return all(isinstance(each, torch.dtype) and each.is_floating_point for each in given)
        sizes = args[1:]
        is_plain = len(sizes) > 1 and all(type(size) is int for size in sizes) and sizes[0] == -1
        return is_plain and math.prod(sizes[1:]) == math.prod(args[0].shape[1:])

    def _joined(self, tensors: Any, dim: Any = 0, **rest: Any) -> Tensor | None:
        """Notes a join of each image's patches as one lookup, if it is one. The loop's own steps are then dead."""
        is_matrix = (
            type(each) is Handle and each.dim() == 2 and each.is_floating_point() for each in tensors
        )
        if rest or dim != 0 or not all(is_matrix):
            return None
        if (found := joined_patches(self.tape, [self.value_of(each) for each in tensors])) is None:
            return None
        if found.convolution:
            return self._embedded(found, found.convolution)
        index, (_, width), merged = (
            found.rows.flatten(),
            self.tape.metas[found.root].shape,
            found.rows.shape[1],
        )
        self.tables[index := index.to(self.device)] = None
        rows = super().record(Tensor.__getitem__, "__getitem__", (self.handle(found.root), index), {})
        rows = super().record(Tensor.reshape, "reshape", (rows, -1, merged, width), {})
        rows = super().record(Tensor.transpose, "transpose", (rows, 1, 2), {})
        return super().record(Tensor.flatten, "flatten", (rows, 1), {})  # type: ignore[no-any-return]

    def _embedded(self, found: JoinedPatches, convolution: TapeStep) -> Tensor | None:
        """Crops the pixels instead of the convolution's result, if each of its patches has pixels of its own."""
        entry, tape = convolution.entry, self.tape
        operands = list(map(self.handle, entry.operands))
        (pixels, *others), kwargs = decode(
            entry.template, operands, convolution.sizes, convolution.numbers, self.device
        )
        height, width = tape.metas[entry.operands[1]].shape[2:]
        if (
            kwargs
            or others[2:5] != [(height, width), (0, 0), (1, 1)]
            or entry.mode != self.mode()
            or any(tape.storages[value] in tape.written for value in entry.operands)
            or not self._is_table(pixels)
        ):
            return None
        images, _, rows, columns = tape.metas[found.root].shape
        patches = self._real(pixels).unfold(2, height, height).unfold(3, width, width).movedim(1, 3)
        patches = patches[torch.unravel_index(found.rows[:, 0], (images, rows, columns))].contiguous()
        self.tables[patches] = None
        embedded = super().record(entry.function, "conv2d", (patches, *others), {})
        tape.steps[-1] = (step := tape.steps[-1])._replace(entry=step.entry._replace(module=entry.module))
        return super().record(Tensor.flatten, "flatten", (embedded, 1), {})  # type: ignore[no-any-return]

    def _note_tables(self, made: list[Tensor], operands: list[Tensor]) -> None:
        given = [operand.untyped_storage() for operand in operands]
        for tensor in made:
            if not any(tensor is operand for operand in operands):
                self.tables[tensor] = None
            if not any(tensor.untyped_storage() is storage for storage in given):
                self._writable.add(tensor.untyped_storage())

    def _is_table(self, tensor: Any) -> bool:
        """Whether its values follow from the inputs alone, and no write to them waits on the tape."""
        tape = self.tape
        changed = tape.written & tape.sources.keys() | self.writes.assigned.keys()
        if tensor.requires_grad:
            return False
        if type(tensor) is not Handle:
            is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_meta
            others = (tape.sources[value].tensor for value in changed)
            return (
                is_plain
                and not self.kind_of(tensor)
                and not any(
                    type(o) is Tensor and o.untyped_storage() is tensor.untyped_storage() for o in others
                )
            )
        storage = tape.storages[self.value_of(tensor)]
        is_lazy = storage in self._from_buffers or storage in changed
        return not is_lazy and not tape.depends[storage] & (PLAN | WEIGHTS)

    def _real(self, tensor: Any) -> Tensor:
        """Returns a table's values. Handles that do not view a source become real, so that writes reach them."""
        if type(tensor) is not Handle:
            return tensor  # type: ignore[no-any-return]
        tape, value = self.tape, tensor.value
        if (storage := tape.storages[value]) in tape.sources:
            if value not in self._input_views:
                (self._input_views[value],) = self.evaluate([value])
                self.tables[self._input_views[value]] = None
            return self._input_views[value]
        sharing = {each: handle for each, handle in self.alive().items() if tape.storages[each] == storage}
        for handle, real in zip(sharing.values(), self.evaluate(list(sharing)), strict=True):
            become(handle, real.detach())
        self._note_tables(list(sharing.values()), [])
        return tensor

    def _masked(self, function: Any, tensor: Tensor, key: Any) -> Tensor | None:
        """Notes `tensor[key]`, where the key has one mask that needs no plan. Returns None for any other key."""
        tape, pieces = self.tape, list(key) if isinstance(key, tuple) else [key]
        places = [at for at, piece in enumerate(pieces) if isinstance(piece, Tensor)]
        if len(places) != 1 or tape.depends_of([mask := self.value_of(pieces[places[0]])]) & (PLAN | WEIGHTS):
            return None
        (values,) = self.evaluate([mask])
        index = torch.zeros((), dtype=torch.int64).expand(int(values.count_nonzero()))
        pieces[places[0] : places[0] + 1] = [index] * values.dim()
        operands, like, parts = (self.value_of(tensor), mask), Parts(tape.identity), Parts(tape.identity)
        template = like.encode_call((tensor, tuple(pieces)), {})
        metas = tape.metas[operands[0]], *[Meta.of(index)] * values.dim()
        sizes, numbers = tuple(map(int, like.sizes)), tuple(like.numbers)
        found = infer(function, template, metas, sizes, numbers, self.mode(), None)
        if not isinstance(found, Inferred):
            return None
        template = parts.encode_call((tensor, key), {})
        results, _, (result,) = self._note("__getitem__", operands, parts.tensors, replace(found, saves=(1,)))
        expressions = tuple(size.expression for size in parts.sizes)
        entry = Entry(function, template, operands, expressions, results, (), self.modules[-1], found.mode)
        tape.steps.append(TapeStep(entry, parts.numbers, sizes))
        self.masked.update(results)
        return result  # type: ignore[no-any-return]
