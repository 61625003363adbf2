"""Values for tensors on the meta device, from the model's own initialisers.

One tensor at a time is made whole, from a seed of its own, while all others stay on the meta device and draw
nothing. Its values therefore depend on no plan, mesh or rank.
"""

import inspect
import math
import threading
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook

from shardplan.compat.modules import buffer_table, parameter_table, tensor_tables
from shardplan.compat.stored_weights import INIT_EACH_METHOD, RESET_METHODS
from shardplan.compat.tensors import version_of
from shardplan.errors import InputError
from shardplan.frontend.huggingface.adapters import base_model
from shardplan.frontend.huggingface.hf_attention import hugging_face_parts
from shardplan.frontend.tracebacks import describe_failure
from shardplan.runtime.ops.randomness import seeded
from shardplan.runtime.weights.constructors import constructor_writes
from shardplan.runtime.weights.tensor_names import plain_name

SMALL_ELEMENTS = 1 << 20


@contextmanager
def without_weights() -> Iterator[None]:
    """Modules that this thread builds here have their weights on the meta device, but for what only `__init__` makes.

    That is their buffers, and each parameter of at most 2^20 elements whose module has no `reset_parameters`.
    """

    def to_meta(module: Module, name: str, parameter: Parameter | None) -> Any:
        if parameter is None or parameter.is_meta or threading.get_ident() != thread:
            return None
        if parameter.numel() <= SMALL_ELEMENTS and not any(hasattr(module, reset) for reset in RESET_METHODS):
            return None
        if id(parameter) not in made:  # a weight that is tied by passing it around stays tied
            made[id(parameter)] = _on_meta(parameter)
            weakref.finalize(parameter, made.pop, id(parameter))
        return made[id(parameter)]

    made: dict[int, Any] = {}
    thread = threading.get_ident()  # torch calls the hook for every thread's modules
    with register_module_parameter_registration_hook(to_meta):
        yield


class Initialiser:
    def __init__(self, model: Module, seed: int, device: torch.device) -> None:
        self._model, self._seed, self._device = model, seed, device
        self._hugging_face = hugging_face_parts(model)
        # transformers and peft write to their own weights more often than their initialisers do.
        parts = (path for path, module in model.named_modules() if module in self._hugging_face)
        self._uncounted = tuple(path and f"{path}." for path in parts)
        self._writes = {name: version_of(tensor) for name, tensor in model.named_parameters()}
        names = defaultdict(list)
        for name, tensor in model.named_parameters(remove_duplicate=False):
            names[id(tensor)].append(name)
        self._aliases = {its[0]: its for its in names.values()}

    @contextmanager
    def hiding(self) -> Iterator[None]:
        """Puts meta tensors in place of all the model's, so that initialisers cannot overwrite what it has."""
        with ExitStack() as stack, torch.no_grad():
            for module in self._model.modules():
                for table in tensor_tables(module):
                    stand_ins = {key: _on_meta(item) for key, item in table.items() if item is not None}
                    stack.enter_context(patch.dict(table, stand_ins))
            yield

    def whole(self, name: str, like: Tensor) -> Tensor:
        """Returns the first values of one tensor. It must be called while `hiding`."""
        aliases = self._aliases.get(name, [name])
        writes = {alias: constructor_writes(self._model, alias) for alias in aliases}
        # A tied weight is that of the module whose own was not replaced.
        owner = next((alias for alias in aliases if not any(write.replaces for write in writes[alias])), name)
        lost = [w.line for its in writes.values() for w in its if len(aliases) == 1 or not w.replaces]
        if like.is_floating_point():
            value, count = self._run(owner, like, torch.nan)
            complete = not value.isnan().any()
        else:
            value, count = self._run(owner, like, 0)
            complete = torch.equal(value, self._run(owner, like, 1)[0])
        if not complete:
            kind = type(self._model.get_submodule(name.rpartition(".")[0])).__name__
            raise InputError(
                f"'{name}' is on the meta device, and nothing gives it values. Set it in a reset_parameters method "
                f"of {kind}, or build the model under shardplan.without_weights(), which keeps buffers and small "
                "parameters as the constructor made them."
            )
        count += sum(self._run(alias, like, 0)[1] - 1 for alias in aliases if alias != owner)
        is_counted = not f"{name}.".startswith(self._uncounted)
        if lost or (is_counted and self._writes.get(name, 0) > count):
            raise InputError(
                f"'{name}' was initialised {f'in {lost[0]}' if lost else 'by code outside its initialisers'}, and the "
                "meta device has lost those values. Move that code to a method named init_weights, which is run again."
            )
        return value

    def _run(self, name: str, like: Tensor, filler: float) -> tuple[Tensor, float]:
        """Runs the initialisers on a tensor full of `filler`. Returns it, and how often they wrote to it."""
        path, _, key = name.rpartition(".")
        owner = self._model.get_submodule(path)
        table = parameter_table(owner) if isinstance(like, Parameter) else buffer_table(owner)
        dtype = torch.promote_types(like.dtype, torch.float32) if like.is_floating_point() else like.dtype
        blank = torch.full(like.shape, filler, dtype=dtype, device=self._device)
        blank = Parameter(blank, like.requires_grad) if isinstance(like, Parameter) else blank
        stream = seeded(self._device, self._seed, zlib.crc32(plain_name(name).encode()))
        with patch.dict(table, {key: blank}), stream, torch.device(self._device):
            for initialise in self._initialisers(path):
                try:
                    initialise()
                except Exception as error:  # the model's own code can raise anything
                    raise InputError(f"Cannot initialise '{name}': {describe_failure(error)}") from error
            value: Tensor = table[key]
        if value.is_meta or value.shape != like.shape:
            return blank.detach(), 0
        return value.detach(), version_of(blank) if value is blank else math.inf

    def _initialisers(self, path: str) -> Iterator[Callable[[], object]]:
        """Yields the initialisers as constructors run them: a module's own, then those of the modules around it."""
        steps = path.split(".") if path else []
        paths = (".".join(steps[:end]) for end in range(len(steps), -1, -1))
        chain: list[Any] = list(map(self._model.get_submodule, paths))
        handled = 0
        for depth, module in enumerate(chain):
            if reset := next(filter(None, (_method(module, name) for name in RESET_METHODS)), None):
                yield reset
            is_hugging_face = module in self._hugging_face
            if each := _method(module, INIT_EACH_METHOD, module):
                # transformers gives each module to the nearest model around it; `Module.apply` to all of them.
                first = handled if is_hugging_face else 0
                yield from (partial(each, inner) for inner in chain[first : depth + 1])
                handled = depth + 1
            if not is_hugging_face and (own := _method(module, "init_weights")):
                yield own
        for module in chain:  # peft comes after the model is built
            if hasattr(type(module), "reset_lora_parameters"):
                for adapter, config in base_model(self._model).peft_config.items():
                    yield partial(module.reset_lora_parameters, adapter, config.init_lora_weights)


def _method(module: Module, name: str, *arguments: object) -> Callable[..., object] | None:
    """Returns the class's own method, not one that a wrapper passes through, if it takes these arguments."""
    if not callable(getattr(type(module), name, None)):
        return None
    method: Callable[..., object] = getattr(module, name)
    try:
        inspect.signature(method).bind(*arguments)
    except TypeError:
        return None
    return method


def _on_meta(tensor: Tensor) -> Tensor:
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return Parameter(empty, tensor.requires_grad) if isinstance(tensor, Parameter) else empty
