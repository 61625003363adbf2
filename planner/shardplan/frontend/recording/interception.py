"""Shows a recorder what torch's function modes do not: calls of modules, Functions, `checkpoint` and seeds.

The patches last for one forward pass, and other threads go straight through them.
"""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.modules import module as modules
from torch.utils import _pytree as pytree

from shardplan.frontend.export.tracing import model_line
from shardplan.frontend.recording.checkpointing.checkpointed_call import (
    COMPOSABLE,
    checkpointed,
    checkpointed_module,
    is_checkpointed,
    reentrant,
)
from shardplan.frontend.recording.function_apply import APPLY_IS_C, refuse_unseen_apply, unpatched_apply
from shardplan.frontend.recording.generators import state_functions
from shardplan.frontend.recording.opaque.eager import Obstacle
from shardplan.frontend.recording.opaque.opaque_call import OpaqueCall
from shardplan.frontend.recording.opaque.probing import NotOpaqueError
from shardplan.frontend.recording.recorder import Recorder
from shardplan.frontend.recording.tape import tensors_in

_LOCK = threading.RLock()
_THREAD = threading.local()
_MISSING = object()
_RUNNING: list[Recorder] = []
"""Those whose forward pass holds the lock."""
_TORCH_CHECKPOINT: Any = torch.utils.checkpoint
# However `checkpoint` was imported, and also as 2.14's decorator, it calls what `_ENTRY` names.
if torch.__version__ >= "2.14":
    _CHECKPOINT, _ENTRY = _TORCH_CHECKPOINT._checkpoint_impl, (_TORCH_CHECKPOINT, "_checkpoint_impl")
    _GENERATOR = "_checkpoint_without_reentrant_generator_impl"
else:
    _CHECKPOINT = _TORCH_CHECKPOINT.checkpoint.__wrapped__
    _ENTRY = _CHECKPOINT, "__dynamo_disable"
    vars(_CHECKPOINT).setdefault("__dynamo_disable", None)  # torch sets it on first use
    _GENERATOR = "_checkpoint_without_reentrant_generator"
_WITHOUT_REENTRY = getattr(_TORCH_CHECKPOINT, _GENERATOR)


def recording() -> Recorder | None:
    """The recorder that the caller's code is running under."""
    recorder: Recorder | None = getattr(_THREAD, "recorder", None)
    return None if recorder is None or recorder.is_paused else recorder


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Raises if there is no such attribute, as another version of a library may have it."""
    getattr(owner, name)
    before = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if before is _MISSING else setattr(owner, name, before)


@contextmanager
def intercepting(
    recorder: Recorder, model: nn.Module, opaque: Mapping[str, Obstacle], caller: Callable[..., Any]
) -> Iterator[None]:
    """`opaque` has the modules that run their own Python. `caller` calls any other, given torch's way to."""
    paths = _Paths(model)
    with _LOCK, ExitStack() as stack:
        call_module: Any = nn.Module._call_impl
        push_hooks: Any = saved_tensors_hooks.__enter__

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if recording() is not recorder:
                return call_module(module, *args, **kwargs)
            if is_checkpointed(module):
                return checkpointed_module(recorder, module, partial(enter, module, args, kwargs))
            return enter(module, args, kwargs)

        def enter(module: nn.Module, args: Any, kwargs: Any) -> Any:
            path = paths.of_call(module, recorder.modules[-1])
            recorder.modules.append(recorder.modules[-1] if path is None else path)
            try:
                obstacle = opaque.get(path) if path is not None else None
                obstacle = obstacle or _backward_hooks(module, recorder.modules[-1])
                if obstacle and recorder.eager is None:
                    run = partial(call_module, module)
                    result = _opaque_module(
                        recorder, module, obstacle, run, args, kwargs, is_own=path is not None
                    )
                    if recorder.eager is None:
                        return result
                return caller(call_module, module, args, kwargs)
            finally:
                recorder.modules.pop()

        def enter_hooks(hooks: Any) -> None:
            if recording() is recorder and recorder.eager is None and _is_users(hooks.pack_hook):
                with recorder.paused():
                    recorder.go_eager(Obstacle(recorder.modules[-1], "hooks its saved tensors", model_line()))
            push_hooks(hooks)

        stack.enter_context(replaced(nn.Module, "_call_impl", call))
        stack.enter_context(_in_either_direction(recorder))
        stack.enter_context(replaced(saved_tensors_hooks, "__enter__", enter_hooks))
        for owner, name, function in state_functions():
            stack.enter_context(replaced(owner, name, partial(_handle_generator, function)))
        for name in ("_get_backward_hooks", "_get_backward_pre_hooks"):
            stack.enter_context(replaced(nn.Module, name, _wrapping_hooks(getattr(nn.Module, name))))
        stack.enter_context(_on_this_thread(recorder))
        _RUNNING.append(recorder)
        stack.callback(_RUNNING.pop)
        recorder.for_backward = with_whole_weights
        yield


@contextmanager
def _in_either_direction(recorder: Recorder) -> Iterator[None]:
    """The patches that the model's code needs also when an eager pass's backward runs it."""
    with ExitStack() as stack:
        stack.enter_context(replaced(_SingleLevelFunction, "apply", classmethod(_apply)))
        if APPLY_IS_C:
            stack.enter_context(replaced(torch.autograd.Function, "apply", classmethod(_apply)))
            stack.enter_context(replaced(BackwardCFunction, "__init__", _new_context))
        stack.enter_context(replaced(*_ENTRY, _checkpoint))
        for owner in filter(None, (torch.utils.checkpoint, sys.modules.get(COMPOSABLE))):
            stack.enter_context(replaced(owner, _GENERATOR, _without_reentry))
        stack.enter_context(recorder.library_patches())
        yield


def _without_reentry(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """torch's generator yields once, around the function's first run."""
    if (recorder := recording()) is None:
        return _WITHOUT_REENTRY(function, *args, **kwargs)
    if recorder.eager is None:
        return (nothing for nothing in [None])
    return _WITHOUT_REENTRY(partial(_now_or_in_backward, recorder, function), *args, **kwargs)


def _checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (recorder := recording()) is None:
        return _CHECKPOINT(function, *args, **kwargs)
    function = partial(_now_or_in_backward, recorder, function)
    return checkpointed(recorder, partial(_CHECKPOINT, function, *args, **kwargs))


def _now_or_in_backward(
    recorder: Recorder, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return (function if recording() is recorder else with_whole_weights(recorder, function))(*args, **kwargs)


def has_users_saved_tensor_hooks() -> bool:
    """Those of a checkpoint count too: it takes the tensors that it has dropped from a second call."""
    pack, _ = torch._C._autograd._top_saved_tensors_default_hooks(False) or (None, None)
    return pack is not None and (_is_users(pack) or pack.__module__ == torch.utils.checkpoint.__name__)


def _is_users(pack_hook: Any) -> bool:
    """torch's hooks and ours only move saved tensors, which the plan decides. Others may change them."""
    return not str(getattr(pack_hook, "__module__", "")).startswith(("torch.", "shardplan."))


@contextmanager
def _on_this_thread(recorder: Recorder) -> Iterator[None]:
    before, _THREAD.recorder = getattr(_THREAD, "recorder", None), recorder
    try:
        yield
    finally:
        _THREAD.recorder = before


def with_whole_weights(recorder: Recorder, function: Callable[..., Any]) -> Callable[..., Any]:
    """For an eager pass's custom backward or hook, which may call the model's modules, as reversible layers do."""

    def in_backward(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if recorder not in _RUNNING:  # else forward waits for this, maybe on another thread
                stack.enter_context(_LOCK)
                stack.enter_context(_in_either_direction(recorder))
            with _on_this_thread(recorder), recorder.resumed():
                return function(*args, **kwargs)

    return in_backward


def _wrapping_hooks(listing: Callable[[nn.Module], Any]) -> Callable[[nn.Module], Any]:
    """A module's backward hooks may read its weights."""

    def wrapped(module: nn.Module) -> Any:
        hooks, recorder = listing(module), recording()
        return pytree.tree_map(partial(with_whole_weights, recorder), hooks) if recorder else hooks

    return wrapped


def _handle_generator(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The draws that were put off must come before this."""
    if (recorder := recording()) and recorder.eager is None:
        recorder.draws.state_is_handled = True
        if recorder.draws.deferred:
            with recorder.paused():
                recorder.go_eager(
                    Obstacle(recorder.modules[-1], "saves or seeds torch's generator", model_line())
                )
    return function(*args, **kwargs)


class _Paths:
    """A shared module has several paths. A call takes one inside its caller, and each of those in turn."""

    def __init__(self, model: nn.Module) -> None:
        self._paths: dict[int, list[str]] = {}
        self._calls: Counter[tuple[int, str]] = Counter()
        for path, module in model.named_modules(remove_duplicate=False):
            self._paths.setdefault(id(module), []).append(path)

    def of_call(self, module: nn.Module, caller: str) -> str | None:
        paths = self._paths.get(id(module), [])
        if len(paths) < 2:
            return paths[0] if paths else None
        paths = [path for path in paths if path.startswith(f"{caller}.")] or paths
        self._calls[id(module), caller] += 1
        return paths[(self._calls[id(module), caller] - 1) % len(paths)]


def _backward_hooks(module: nn.Module, path: str) -> Obstacle | None:
    hooks = module._backward_hooks, module._backward_pre_hooks
    everyones = modules._global_backward_hooks, modules._global_backward_pre_hooks
    return Obstacle(path, "has a backward hook") if any(hooks) or any(everyones) else None


def _opaque_module(
    recorder: Recorder,
    module: nn.Module,
    obstacle: Obstacle,
    run: Callable[..., Any],
    args: Any,
    kwargs: Any,
    *,
    is_own: bool,
) -> Any:
    """Its result or, if it cannot be put off, nothing, and the pass is then eager."""
    with recorder.paused():
        if is_own and not recorder.modules[-1]:
            return recorder.go_eager(obstacle)
        what = f"'{recorder.modules[-1] or 'forward'}'"
        try:
            recorder.reasons[what] = f"{what} is opaque, since it {obstacle.cause}"
            return recorder.opaque(OpaqueCall(run, args, kwargs, what, module))
        except NotOpaqueError as error:
            return recorder.go_eager(obstacle.in_caller(recorder.modules[-2], str(error)))


def _new_context(context: Any) -> None:
    if recording():
        refuse_unseen_apply(context)


def _apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Every `Function.apply` ends here, also one that was bound to another name long before."""
    if (recorder := recording()) is None:
        return unpatched_apply(function, *args, **kwargs)
    run = partial(_apply_recorded, recorder, function, args, kwargs)
    return checkpointed(recorder, run) if function is torch.utils.checkpoint.CheckpointFunction else run()


def _apply_recorded(recorder: Recorder, function: Any, args: Any, kwargs: Any) -> Any:
    apply = partial(unpatched_apply, function)
    if function is torch.utils.checkpoint.CheckpointFunction and recorder.eager is None:
        return reentrant(recorder, args[0], args[2:])
    with recorder.paused():
        if recorder.eager is None:
            what = f"{function.__name__} in '{recorder.modules[-1] or 'forward'}'"
            try:
                recorder.reasons[what] = f"{what} is opaque, since it has a backward of its own"
                return recorder.opaque(OpaqueCall(apply, args, kwargs, what, function))
            except NotOpaqueError as error:
                reason = f"calls {function.__name__}, and {error}"
                recorder.go_eager(Obstacle(recorder.modules[-1], reason, model_line()))
        assert recorder.eager is not None
        args, kwargs = pytree.tree_map_only(Tensor, recorder.eager.real, (args, kwargs))
    result = apply(*args, **kwargs)
    for tensor in tensors_in(result):
        if isinstance(node := tensor.grad_fn, function._backward_cls):
            node._get_user_fn = partial(with_whole_weights, recorder, type(node)._get_user_fn(node))
    return result
