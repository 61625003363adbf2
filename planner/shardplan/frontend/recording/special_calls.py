"""The calls that a recorder cannot simply note: those that read values, or that speak to autograd."""

from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from shardplan.compat import pytree
from shardplan.compat.dispatch import AUTOGRAD_ATTRIBUTES
from shardplan.frontend.recording.bag_calls import record_lookup
from shardplan.frontend.recording.call_templates import Parts, UnrecordableError, decode
from shardplan.frontend.recording.handles import Handle
from shardplan.frontend.recording.opaque.opaque_call import OpaqueCall
from shardplan.frontend.recording.opaque.probing import NotOpaqueError
from shardplan.frontend.recording.opaque.trials import READS
from shardplan.frontend.recording.tape import PLAN, Kind
from shardplan.frontend.tracebacks import model_line

if TYPE_CHECKING:
    from shardplan.frontend.recording.recorder import Recorder


def read_values(
    recorder: "Recorder", function: Any, name: str, template: Any, parts: Parts, error: Exception | None
) -> Any:
    """A call that fake tensors could not make, with this error, or one that only reads."""
    tape, operands = recorder.tape, list(map(recorder.value_of, parts.tensors))
    known = [not tape.depends_of([value]) & PLAN for value in operands]
    if not recorder.writes.statistics.isdisjoint(operands):
        raise UnrecordableError("reads a batch norm's statistics after it has run")
    writes = name.endswith(("_", "=")) and name not in (*READS, "__getitem__", "__contains__")
    gives_number = name in (*READS, "equal", "allclose", "is_nonzero", "__contains__")
    trained = recorder.trains and recorder.mode().grad and any(tape.metas[v].requires_grad for v in operands)
    if all(known) and not writes and (gives_number or not trained):
        tensors = recorder.evaluate(operands)
        tensors = [tensor.cpu() for tensor in tensors] if name in READS else tensors
        args, kwargs = decode(template, tensors, map(int, parts.sizes), parts.numbers, recorder.device)
        return function(*args, **kwargs)
    metas = [tape.metas[value] for value in operands]
    scalars = [at for at, meta in enumerate(metas) if known[at] and not (meta.shape or meta.requires_grad)]
    if numbers := [slot for slot in scalars if slot or not hasattr(Tensor, name)]:  # as in x[:, :length]
        given: list[Any] = list(parts.tensors)
        for slot, tensor in zip(numbers, recorder.evaluate([operands[at] for at in numbers]), strict=True):
            given[slot] = tensor.item()
        args, kwargs = decode(template, given, parts.sizes, parts.numbers, recorder.device)
        return recorder.record(function, name, args, kwargs)
    if gives_number or "DataDependent" in type(error).__name__:
        raise UnrecordableError("reads the values in a tensor")
    if "DynamicOutputShape" in type(error).__name__:
        raise UnrecordableError("makes a tensor whose size depends on values")
    cause = next(iter(str(error).splitlines()), "")[:200]
    raise UnrecordableError(f"calls {name}, which fails without real tensors: {cause}")


def _detached(recorder: "Recorder", function: Any, args: Any, kwargs: Any) -> Any:
    tape, value = recorder.tape, recorder.value_of(args[0])
    if tape.metas[tape.storages[value]].requires_grad or tape.storages[value] not in tape.sources:
        return recorder.record(Tensor.detach, "", args, {})
    alias = recorder.record(torch.ops.aten.alias.default, "", args, {})  # a graph can write through this
    recorder.writes.hidden.add(alias.value)
    return alias


def _set_data(recorder: "Recorder", function: Any, args: Any, kwargs: Any) -> None:
    target, given = args
    changes_weight = recorder.kind_of(target) is Kind.PARAMETER and target.shape != given.shape
    if type(target) is Handle or target.requires_grad or changes_weight:
        raise UnrecordableError("sets the data of an activation or of a trained weight")
    copy = recorder.record(torch.clone, "", (recorder.record(Tensor.detach, "", (given,), {}),), {})
    recorder.writes.assign(recorder.source_of(target), copy.value, recorder.modules[-1])


def _register_hook(recorder: "Recorder", function: Any, args: Any, kwargs: Any) -> Any:
    tensor, hook = args[0], kwargs.get("hook") or args[1]
    if type(tensor) is not Handle or not tensor.requires_grad:
        return function(tensor, hook)
    hooks: OrderedDict[int, Any] = OrderedDict()
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook

    def on_gradient(gradient: Tensor) -> Any:
        return hook(gradient) if hooks else None

    def hooked(value: Tensor) -> Tensor:
        value = value.view_as(value)
        if value.requires_grad:
            value.register_hook(on_gradient)
        return value

    what = f"A hook on a gradient in '{recorder.modules[-1] or 'forward'}' ({model_line()})"
    try:
        recorder.opaque(OpaqueCall(hooked, (tensor,), {}, what, [on_gradient, hook], is_hook=True))
    except NotOpaqueError as error:
        raise UnrecordableError(f"hooks a gradient, and {error}") from error
    return handle


def _from_data(recorder: "Recorder", function: Any, args: Any, kwargs: Any) -> Any:
    """Records `torch.tensor(...)`. Its numbers become an input of the graph, so they may differ between calls."""
    if function is Tensor.new_tensor:
        dtype = recorder.tape.metas[recorder.value_of(args[0])].dtype
        function, args, kwargs = torch.tensor, args[1:], {"dtype": dtype} | kwargs
    if any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves((args, kwargs))):
        return recorder.record(function, "", args, kwargs)
    made = function(*args, **kwargs | {"device": recorder.device})
    return made if made.requires_grad else recorder.record(torch.clone, "", (made,), {})


def _of_real_tensors(recorder: "Recorder", function: Any, args: Any, kwargs: Any) -> Any:
    is_real = isinstance(args[0], Tensor) and type(args[0]) is not Handle
    if not is_real or function.__name__ in ("grad", "backward"):
        raise UnrecordableError("asks autograd about an activation")
    return function(*args, **kwargs)


def _requires_grad(recorder: "Recorder", function: Any, args: Any, kwargs: Any) -> Any:
    wanted = (*args[1:], *kwargs.values(), True)[0]
    if args[0].requires_grad == wanted:
        return args[0]
    if function is not Tensor.requires_grad_:
        raise UnrecordableError("changes whether a tensor requires a gradient")
    return NotImplemented


def _embedding(recorder: "Recorder", function: Any, args: Any, kwargs: Any) -> Any:
    if kwargs.get("scale_grad_by_freq") or any(args[3:4]):
        raise UnrecordableError("scales gradients by how often each token occurs in the batch")
    if (result := record_lookup(recorder, function, args, kwargs)) is not NotImplemented:
        return result
    if kwargs.get("sparse") and kwargs.get("max_norm") is not None:  # its sharded gradient is dense
        return recorder.record(function, "", args, kwargs | {"sparse": False})
    return NotImplemented


_ROWS: dict[str, Callable[["Recorder", Any, Any, Any], Any]] = {
    "data,detach": _detached,
    "data =": _set_data,
    "register_hook": _register_hook,
    "tensor,as_tensor,new_tensor": _from_data,
    "grad,grad =,grad_fn,is_leaf,retain_grad,backward": _of_real_tensors,
    **dict.fromkeys(AUTOGRAD_ATTRIBUTES, _of_real_tensors),
    "requires_grad_,requires_grad =": _requires_grad,
    "embedding,embedding_bag": _embedding,
    "cuda": lambda recorder, function, args, kwargs: args[0],
}
SPECIAL_CALLS = {name: special for names, special in _ROWS.items() for name in names.split(",")}
"""By function's name. Each gives the call's result, or NotImplemented if it is to be noted as any other."""
