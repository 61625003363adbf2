"""Mends what DTensor does silently wrong with a loop's parameters and gradients. Other meshes are left alone."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardplan.compat import pytree
from shardplan.compat.dispatch import schema_of
from shardplan.compat.distributed import ITEM, RANDOM_OPERATORS, handle_operator, local_shard, run_unhandled
from shardplan.compat.optimizers import FUSED_ADAM_STEPS
from shardplan.compat.patches import original
from shardplan.runtime.dtensors import is_ours, replicated
from shardplan.runtime.parameters.sharded_parameter import ShardedParameter, like

aten = torch.ops.aten
_TORCHS_FORMAT: Callable[[DTensor, str], str] = original(DTensor, "__format__")
_SLICES = (aten.select.int, aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default)


@cache
def install_handlers() -> None:
    for handler, operators in (
        (_item, [ITEM]),
        (_slice, _SLICES),
        (_draw, RANDOM_OPERATORS - {aten.native_dropout.default}),
        (_fill, [aten.fill_.Tensor]),
        (_accumulate, [aten.add_.Tensor, aten.sub_.Tensor]),
        (_fused_step, FUSED_ADAM_STEPS),
    ):
        for operator in operators:
            handle_operator(operator, handler)
    DTensor.__format__ = _format  # type: ignore[method-assign, assignment]


def _wholes(tree: Any) -> Any:
    return pytree.tree_map_only(DTensor, lambda tensor: tensor.detach().full_tensor(), tree)


def _draw(op_call: Any, args: Any, kwargs: Any) -> Any:
    """Draws the whole tensor. On the CPU torch gives every shard the same numbers, and uneven ones drift apart."""
    if not (isinstance(args[0], DTensor) and is_ours(args[0]) and args[0].is_cpu):
        return run_unhandled(op_call, args, kwargs)
    drawn = like(args[0], op_call(*_wholes(args), **kwargs))
    return args[0].copy_(drawn) if schema_of(op_call).is_mutable else drawn


def _fill(op_call: Any, args: Any, kwargs: Any) -> Any:
    """Fills with a tensor's value, for which torch has no rule. `gradient[:3] = 0` needs one."""
    if not (isinstance(args[0], DTensor) and is_ours(args[0])):
        return run_unhandled(op_call, args, kwargs)
    return args[0].fill_(args[1].item())


def _accumulate(op_call: Any, args: Any, kwargs: Any) -> Any:
    """Allows `loss += penalty` where the loss is plain and the penalty comes from parameters."""
    total, term = args
    if isinstance(total, DTensor) or not is_ours(term):
        return run_unhandled(op_call, args, kwargs)
    if term.grad_fn:
        term.register_hook(partial(_adopt, term.device_mesh))
    return op_call(total, _wholes(term), **kwargs)


def _fused_step(op_call: Any, args: Any, kwargs: Any) -> Any:
    """Updates the shards at once where each parameter's tensors lie alike. DTensor takes milliseconds to see that."""
    *lists, steps = args
    others = (*steps, *kwargs.values())
    if any(isinstance(each, DTensor) for each in others) or not _lie_alike([each for each in lists if each]):
        return run_unhandled(op_call, args, kwargs)
    return op_call(*([local_shard(tensor) for tensor in each] for each in lists), steps, **kwargs)


def _lie_alike(lists: list[list[Any]]) -> bool:
    first = lists[0][0]
    if type(first) is not DTensor or not is_ours(first):
        return False
    return all(
        type(tensor) is DTensor
        and tensor.device_mesh is first.device_mesh
        and tensor.placements == members[0].placements
        for members in zip(*lists, strict=True)
        for tensor in members
    )


def _adopt(mesh: DeviceMesh, gradient: Tensor) -> Tensor:
    return gradient if isinstance(gradient, DTensor) else replicated(gradient, mesh)


def _item(op_call: Any, args: Any, kwargs: Any) -> Any:
    """Reads the whole of a number such as `gradient.norm()`. torch would give this rank's part as if it were."""
    (tensor,) = args
    if not is_ours(tensor):
        return run_unhandled(op_call, args, kwargs)
    is_whole = all(placement.is_replicate() for placement in tensor.placements)
    return op_call(local_shard(tensor) if is_whole else _wholes(tensor))


def _format(tensor: DTensor, spec: str) -> str:
    is_number = spec and not tensor.dim() and is_ours(tensor)
    return format(tensor.item(), spec) if is_number else _TORCHS_FORMAT(tensor, spec)


def _slice(op_call: Any, args: Any, kwargs: Any) -> Any:
    """Makes a slice writable. Along a sharded dimension torch slices a copy, so `weight[3].zero_()` is lost."""
    base, result = args[0], run_unhandled(op_call, args, kwargs)
    if not is_ours(base):
        return result
    memory, shards = local_shard(base).untyped_storage(), map(local_shard, pytree.tree_leaves(result))
    if all(type(s) is Tensor and s.untyped_storage() is memory for s in shards):
        return result
    return _gathered_views(result, base, lambda whole: op_call(whole, *args[1:], **kwargs))


def _gathered_views(result: Any, base: DTensor, views: Callable[[Tensor], Any]) -> Any:
    """Wraps each tensor of `result`. `views` makes the same result from the whole of `base`."""
    parts, structure = pytree.tree_flatten(result)
    for place, part in enumerate(parts):
        parts[place] = made = _GatheredView.around(part)
        made._of = base
        made._view = lambda whole, place=place: pytree.tree_leaves(views(whole))[place]  # type: ignore[misc]
    return pytree.tree_unflatten(parts, structure)


class _GatheredView(ShardedParameter):
    """A view whose writes are made on the whole tensor, of which each rank then keeps its shard."""

    _of: DTensor
    _view: Callable[[Tensor], Tensor]

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, rest, kwargs = args[0], args[1:], kwargs or {}
        if type(first) is cls and schema_of(function).is_mutable:
            whole, rest, kwargs = _wholes((first._of, rest, kwargs))
            first._sharded = like(first._sharded, function(first._view(whole), *rest, **kwargs))
            first._of.detach().copy_(like(first._of, whole))
            return first
        inner, named = pytree.tree_map_only(lambda t: type(t) is cls, lambda t: t._sharded, (args, kwargs))
        result = function(*inner, **named)
        if type(first) is not cls or not function.is_view:
            return result
        return _gathered_views(result, first._of, lambda whole: function(first._view(whole), *rest, **kwargs))

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._sharded)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._sharded.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self._sharded.clone()
