"""Shows a recorder what torch's function modes do not: calls of modules, Functions, `checkpoint` and seeds.

The patches last for one forward pass, and only the recording thread meets them.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from shardplan.compat import pytree
from shardplan.compat.checkpointing import current_pack_hook, intercepting_checkpoints, noticing_pack_hooks
from shardplan.compat.functions import intercepting_functions, unpatched_apply, wrap_backward
from shardplan.compat.modules import call_with_hooks, has_backward_hooks, intercepting_calls
from shardplan.compat.patches import current_patches, replaced
from shardplan.frontend.recording.checkpointing.checkpointed_call import (
    checkpointed,
    checkpointed_module,
    is_checkpointed,
    reentrant,
)
from shardplan.frontend.recording.generators import noticing_generator_calls
from shardplan.frontend.recording.hf_recording import Transformers
from shardplan.frontend.recording.opaque.eager import Obstacle
from shardplan.frontend.recording.opaque.opaque_call import OpaqueCall
from shardplan.frontend.recording.opaque.probing import NotOpaqueError
from shardplan.frontend.recording.recorder import Recorder, recording
from shardplan.frontend.recording.tape import tensors_in

_OWN_BACKWARD = "has a backward of its own"
_LOCK = threading.RLock()
"""Recordings share their caches and one fake mode, so they run one at a time."""


@contextmanager
def intercepting(recorder: Recorder, model: nn.Module, opaque: Mapping[str, Obstacle]) -> Iterator[None]:
    """Patches torch for one recorded forward pass. `opaque` has the modules that run their own Python."""
    paths, library = _Paths(model), Transformers(model)

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if recording() is not recorder:
            return call_with_hooks(module, *args, **kwargs)
        if is_checkpointed(module):
            return checkpointed_module(recorder, module, partial(enter, module, args, kwargs))
        return enter(module, args, kwargs)

    def enter(module: nn.Module, args: Any, kwargs: Any) -> Any:
        path = paths.of_call(module, recorder.modules[-1])
        recorder.modules.append(recorder.modules[-1] if path is None else path)
        try:
            obstacle = opaque.get(path) if path is not None else None
            if not obstacle and has_backward_hooks(module):
                obstacle = Obstacle(recorder.modules[-1], "has a backward hook")
            if obstacle and recorder.eager is None:
                result = _opaque_module(recorder, module, obstacle, args, kwargs, is_own=path is not None)
                if recorder.eager is None:
                    return result
            return library.call(module, args, kwargs)
        finally:
            recorder.modules.pop()

    with (
        _LOCK,
        _in_either_direction(library),
        intercepting_calls(call, _hooks_with_whole_weights),
        noticing_pack_hooks(_notice_pack_hook),
        noticing_generator_calls(_notice_generator_call),
        recorder.on_this_thread(),
    ):
        recorder.for_backward = partial(_with_whole_weights, library)
        with replaced(recorder, "patches", current_patches()):
            yield


@contextmanager
def _in_either_direction(library: Transformers) -> Iterator[None]:
    """The patches that the model's code needs also when an eager pass's backward runs it."""
    with (
        intercepting_checkpoints(_checkpoint, _without_reentry),
        intercepting_functions(_apply, recording),
        library.patched(),
    ):
        yield


def _with_whole_weights(
    library: Transformers, recorder: Recorder, function: Callable[..., Any]
) -> Callable[..., Any]:
    """Wraps an eager pass's custom backward or hook, which may call the model's modules, as reversible layers do."""

    def in_backward(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if recorder.patches:  # forward waits for this, maybe on another thread
                stack.enter_context(recorder.patches())
            else:
                stack.enter_context(_LOCK)
                stack.enter_context(_in_either_direction(library))
            with recorder.resumed():
                return function(*args, **kwargs)

    return in_backward


def _hooks_with_whole_weights(hooks: Any) -> Any:
    """A module's backward hooks may read its weights."""
    recorder = recording()
    return pytree.tree_map(partial(recorder.for_backward, recorder), hooks) if recorder else hooks


def _without_reentry(plain: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """torch's generator yields once, around the function's first run."""
    if (recorder := recording()) is None:
        return plain(function, *args, **kwargs)
    if recorder.eager is None:
        return (nothing for nothing in [None])
    return plain(partial(_now_or_in_backward, recorder, function), *args, **kwargs)


def _checkpoint(plain: Any, /, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (recorder := recording()) is None:
        return plain(function, *args, **kwargs)
    function = partial(_now_or_in_backward, recorder, function)
    return checkpointed(recorder, partial(plain, function, *args, **kwargs))


def _now_or_in_backward(
    recorder: Recorder, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    run = function if recording() is recorder else recorder.for_backward(recorder, function)
    return run(*args, **kwargs)


def has_users_saved_tensor_hooks() -> bool:
    """The hooks of a checkpoint count too: it takes the tensors that it has dropped from a second call."""
    pack = current_pack_hook()
    return pack is not None and (_is_users(pack) or pack.__module__ == CheckpointFunction.__module__)


def _is_users(pack_hook: Any) -> bool:
    """torch's hooks and ours only move saved tensors, which the plan decides. Others may change them."""
    return not str(getattr(pack_hook, "__module__", "")).startswith(("torch.", "shardplan."))


def _notice_pack_hook(pack_hook: Any) -> None:
    if (recorder := recording()) and recorder.eager is None and _is_users(pack_hook):
        recorder.go_eager(recorder.obstacle("hooks its saved tensors"))


def _notice_generator_call() -> None:
    """The draws that were put off must come before this call."""
    if (recorder := recording()) and recorder.eager is None:
        recorder.draws.state_is_handled = True
        if recorder.draws.deferred:
            recorder.go_eager(recorder.obstacle("saves or seeds torch's generator"))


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


def _opaque_module(
    recorder: Recorder, module: nn.Module, obstacle: Obstacle, args: Any, kwargs: Any, *, is_own: bool
) -> Any:
    """Returns the module's result. If its call cannot be put off, returns nothing, and the pass is then eager."""
    with recorder.paused():
        if is_own and not recorder.modules[-1]:
            return recorder.go_eager(obstacle)
        what, run = f"'{recorder.modules[-1] or 'forward'}'", partial(call_with_hooks, module)
        try:
            return recorder.opaque(OpaqueCall(run, args, kwargs, what, module), obstacle.cause)
        except NotOpaqueError as error:
            return recorder.go_eager(obstacle.in_caller(recorder.modules[-2], str(error)))


def _apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Every `Function.apply` ends here, also one that was bound to another name long before."""
    if (recorder := recording()) is None:
        return unpatched_apply(function, *args, **kwargs)
    run = partial(_apply_recorded, recorder, function, args, kwargs)
    return checkpointed(recorder, run) if function is CheckpointFunction else run()


def _apply_recorded(recorder: Recorder, function: Any, args: Any, kwargs: Any) -> Any:
    apply = partial(unpatched_apply, function)
    if function is CheckpointFunction and recorder.eager is None:
        return reentrant(recorder, args[0], args[2:])
    with recorder.paused():
        if recorder.eager is None:
            what = f"{function.__name__} in '{recorder.modules[-1] or 'forward'}'"
            try:
                return recorder.opaque(OpaqueCall(apply, args, kwargs, what, function), _OWN_BACKWARD)
            except NotOpaqueError as error:
                recorder.go_eager(recorder.obstacle(f"calls {function.__name__}, and {error}"))
        assert recorder.eager is not None
        args, kwargs = pytree.tree_map_only(Tensor, recorder.eager.real, (args, kwargs))
    result = apply(*args, **kwargs)
    for tensor in tensors_in(result):
        wrap_backward(tensor.grad_fn, function, partial(recorder.for_backward, recorder))
    return result
