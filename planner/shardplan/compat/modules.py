"""The tables in which a `torch.nn.Module` keeps its tensors, its children and its hooks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrize

from shardplan.compat.patches import original, patched

Table = dict[str, Any]
Hooks = dict[int, Callable[..., Any]]
CALL_METHOD = "_call_impl"
"""A class that has its own takes over a module's whole call, the running of its hooks included."""
TABLE_NAMES = ("_parameters", "_buffers", "_modules")
HookWrapper = every_module._WrappedHook
"""Holds a hook for `load_state_dict` as its `hook`."""
PARAMETRIZE_CACHE = parametrize, ["_cache", "_cache_enabled"]
"""The owner and the names of the globals in which `parametrize.cached()` keeps its results."""
parameter_table: Callable[[nn.Module], Table] = attrgetter("_parameters")
buffer_table: Callable[[nn.Module], Table] = attrgetter("_buffers")
tensor_tables: Callable[[nn.Module], tuple[Table, Table]] = attrgetter("_parameters", "_buffers")
child_table: Callable[[nn.Module], Table] = attrgetter("_modules")


def place_tensor(root: nn.Module, name: str, tensor: Tensor) -> None:
    """Adds a parameter or a buffer, and empty modules on its path. A name may be one that torch reserves."""
    *path, leaf = name.split(".")
    for part in path:
        root = child_table(root).setdefault(part, nn.Module())
    (parameter_table if isinstance(tensor, nn.Parameter) else buffer_table)(root)[leaf] = tensor


def forward_pre_hooks(module: nn.Module | None) -> Hooks:
    """Returns the module's own table or, for None, the table of the hooks that run for every module."""
    return every_module._global_forward_pre_hooks if module is None else module._forward_pre_hooks


def forward_hooks(module: nn.Module | None) -> Hooks:
    return every_module._global_forward_hooks if module is None else module._forward_hooks


def is_empty_hook_table(name: str, value: Any) -> bool:
    """Whether this attribute of a module is one of torch's tables of hooks, with none in it."""
    return name.endswith(("_hooks", "_kwargs", "_called")) and isinstance(value, dict) and not value


def has_backward_hooks(module: nn.Module) -> bool:
    """Those that run for every module count too."""
    own = module._backward_hooks or module._backward_pre_hooks
    return bool(own or every_module._global_backward_hooks or every_module._global_backward_pre_hooks)


def call_with_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the module as torch does, past its own `__call__` and past `intercepting_calls`."""
    return original(nn.Module, "_call_impl")(module, *args, **kwargs)


def call_as_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the module past its class's own CALL_METHOD, but not past `intercepting_calls`."""
    return nn.Module._call_impl(module, *args, **kwargs)


@contextmanager
def intercepting_calls(call: Callable[..., Any], listed: Callable[[Any], Any]) -> Iterator[None]:
    """On this thread, `call(module, ...)` makes each module's call, and its backward hooks pass through `listed`."""

    def listing(module: nn.Module, name: str) -> Any:
        return listed(original(nn.Module, name)(module))

    with ExitStack() as stack:
        stack.enter_context(patched(nn.Module, "_call_impl", call, parameters="self args kwargs"))
        for name in ("_get_backward_hooks", "_get_backward_pre_hooks"):
            stack.enter_context(patched(nn.Module, name, partialmethod(listing, name), parameters="self"))
        yield
