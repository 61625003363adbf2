"""The insides of transformers' models. transformers is imported only once there is such a model."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from shardplan.compat.modules import forward_hooks
from shardplan.compat.patches import original, patched, replaced

_HOOKED = "_output_capturing_hooks_installed"


def model_from_config(kind: Any, config: Any, **options: Any) -> Any:
    return original(kind, "_from_config").__get__(None, kind)(config, **options)


def takes_attention_function(model: Any) -> bool:
    return bool(original(model, "_supports_attention_backend") or original(model, "_supports_sdpa"))


def attention_implementation(config: Any) -> str:
    return str(original(config, "_attn_implementation"))


def using_attention(config: Any, name: str) -> AbstractContextManager[None]:
    """Unlike the public setter, this checks nothing and leaves the configs inside this one as they are."""
    return replaced(config, "_attn_implementation_internal", name)


def using_experts(config: Any, name: str) -> AbstractContextManager[None]:
    return replaced(config, "_experts_implementation_internal", name)


def apply_gate(block: Any, gate_and_up: Tensor) -> Tensor:
    """Returns what a gated block of experts computes between its two products."""
    gated: Tensor = original(block, "_apply_gate")(gate_and_up)
    return gated


def apply_post_expert_norm(block: Any, results: Tensor, experts: Tensor) -> Tensor:
    """Returns the rows' results after the norm that follows each row's expert."""
    normalized: Tensor = original(block, "_apply_post_expert_norm")(results, experts)
    return normalized


def intercepting_packing(find: Callable[[Any, Tensor], Any]) -> AbstractContextManager[None]:
    """On this thread, `find(transformers_own, positions)` says where packed documents lie. None means no packing."""
    from transformers import masking_utils

    name = "find_packed_sequence_indices"
    plain = original(masking_utils, name, parameters="position_ids")
    return patched(masking_utils, name, partial(find, plain))


@contextmanager
def intercepting_interfaces(
    attention: Callable[[Any], Any], experts: Callable[[Any], Any], mask: Callable[[str, Any], Any]
) -> Iterator[None]:
    """On this thread, these may wrap each function that a model looks up. `mask` is given its name too."""
    from transformers import AttentionMaskInterface
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    def choose(table: Any, wrap: Callable[[Any], Any], name: str, default: Any) -> Any:
        return wrap(original(table, "get_interface")(name, default))

    def choose_mask(table: Any, name: str) -> Any:
        return mask(name, original(AttentionMaskInterface, "__getitem__")(table, name))

    with ExitStack() as stack:
        for table, wrap in ((ALL_ATTENTION_FUNCTIONS, attention), (ALL_EXPERTS_FUNCTIONS, experts)):
            stack.enter_context(patched(table, "get_interface", partial(choose, table, wrap)))
        stack.enter_context(patched(AttentionMaskInterface, "__getitem__", choose_mask))
        yield


@dataclass(frozen=True, eq=False)
class KernelFunction:
    """One of transformers' functions that runs a package's kernel if it can, and otherwise plain PyTorch."""

    function: Callable[..., Any]
    fallback: Callable[..., Any]
    kernel: str
    package: str
    parameters: tuple[str, ...]
    """Those of the kernel, if that is installed. Other keywords never reach it."""
    devices: tuple[str, ...] | None
    """The types of device on which the kernel runs here. None is all."""

    def has_kernel(self, device_type: str) -> bool:
        return self.devices is None or device_type in self.devices


def kernel_functions(module: ModuleType) -> dict[str, KernelFunction]:
    """Those among a Python module's globals, by name."""
    if "transformers.integrations.hub_kernels" not in sys.modules:
        return {}
    found = {}
    for name in [
        name for name, value in vars(module).items() if callable(value) and not isinstance(value, type)
    ]:
        function = inner = original(module, name)
        if issubclass(type(function), nn.Module) and type(function).__name__ == "Func":
            inner = type(function).forward  # the `kernels` package wraps a function in a module
        elif type(function) is not FunctionType or not function.__closure__:
            continue
        if own := _kernel_function(function, inner):
            found[name] = own
    return found


@lru_cache(maxsize=1024)
def _kernel_function(function: Any, inner: Any) -> KernelFunction | None:
    if inner is not function:
        inner = inspect.getclosurevars(inner).nonlocals.get("func")
    if type(inner) is not FunctionType or not {"torch_function", "func_name"} <= {
        *inner.__code__.co_freevars
    }:
        return None
    held = inspect.getclosurevars(inner).nonlocals
    devices = held["supported_devices"] if held["is_new_implementation"] else ()
    fallback, parameters = held["torch_function"], held["applicable_params"]
    return KernelFunction(function, fallback, held["func_name"], held["package"], parameters, devices)


def collected_outputs() -> dict[str, Any]:
    """Returns the lists, by name, in which transformers' hooks collect the outputs of the running call."""
    if "transformers.modeling_utils" not in sys.modules:
        return {}
    from transformers.utils import output_capturing

    return original(output_capturing, "_active_collector").get() or {}


def is_collecting_hook(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


@contextmanager
def collecting_for_one_trace(model: nn.Module, parts: Sequence[Any]) -> Iterator[None]:
    """Keeps a trace's collected outputs from other threads, and takes off the hooks that it put on the `parts`.

    Under export, transformers collects in a global. It hooks a model only once, and a trace may hide layers from it.
    """
    from transformers.utils import output_capturing

    variable = original(output_capturing, "_active_collector")
    hooks = [(table, dict(table)) for table in map(forward_hooks, model.modules())]
    unhooked = [part for part in parts if not vars(part).get(_HOOKED)]
    try:
        with patched(variable, "set", original(variable, "context_var").set, parameters="value"):
            yield
    finally:
        if [part for part in unhooked if vars(part).pop(_HOOKED, False)]:
            for table, before in hooks:
                table.clear()
                table.update(before)
