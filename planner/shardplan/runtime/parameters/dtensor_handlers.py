"""Mends what DTensor does silently wrong with a loop's parameters and gradients. Other meshes are left alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from shardplan.runtime.parameters.dtensors import is_ours, replicated
from shardplan.runtime.parameters.sharded_parameter import ShardedParameter, like

aten = torch.ops.aten
_SLICES = (aten.select.int, aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default)


def install_handlers() -> None:
    handlers = DTensor._op_dispatcher._custom_op_handlers
    handlers[aten._local_scalar_dense.default] = _item
    handlers.update(dict.fromkeys(_SLICES, _slice))
    handlers.update(dict.fromkeys(DTensor._op_dispatcher._random_ops - {aten.native_dropout.default}, _draw))
    handlers[aten.fill_.Tensor] = _fill
    handlers.update(dict.fromkeys((aten.add_.Tensor, aten.sub_.Tensor), _accumulate))
    DTensor.__format__ = _format  # type: ignore[method-assign, assignment]


def _torchs_own(op_call: Any, args: Any, kwargs: Any) -> Any:
    handlers = DTensor._op_dispatcher._custom_op_handlers
    handler = handlers.pop(op_call, None)
    try:
        return op_call(*args, **kwargs)
    finally:
        handlers.update({op_call: handler} if handler else {})


def _wholes(tree: Any) -> Any:
    return pytree.tree_map_only(DTensor, lambda tensor: tensor.detach().full_tensor(), tree)


def _draw(op_call: Any, args: Any, kwargs: Any) -> Any:
    """On the CPU torch gives every shard the same numbers, and uneven shards put the ranks' generators out of step."""
    if not (isinstance(args[0], DTensor) and is_ours(args[0]) and args[0].is_cpu):
        return _torchs_own(op_call, args, kwargs)
    drawn = like(args[0], op_call(*_wholes(args), **kwargs))
    return args[0].copy_(drawn) if op_call._schema.is_mutable else drawn


def _fill(op_call: Any, args: Any, kwargs: Any) -> Any:
    """torch has no rule for it, and `gradient[:3] = 0` needs one."""
    if not (isinstance(args[0], DTensor) and is_ours(args[0])):
        return _torchs_own(op_call, args, kwargs)
    return args[0].fill_(args[1].item())


def _accumulate(op_call: Any, args: Any, kwargs: Any) -> Any:
    """torch fails on `loss += penalty` if the loss is plain and the penalty comes from parameters."""
    total, term = args
    if isinstance(total, DTensor) or not is_ours(term):
        return _torchs_own(op_call, args, kwargs)
    if term.grad_fn:
        term.register_hook(partial(_adopt, term.device_mesh))
    return op_call(total, _wholes(term), **kwargs)


def _adopt(mesh: DeviceMesh, gradient: Tensor) -> Tensor:
    return gradient if isinstance(gradient, DTensor) else replicated(gradient, mesh)


def _item(op_call: Any, args: Any, kwargs: Any) -> Any:
    """torch would give this rank's part of a number such as `gradient.norm()`, as if it were the whole."""
    (tensor,) = args
    is_whole = all(placement.is_replicate() for placement in tensor.placements)
    return op_call(
        tensor.detach().full_tensor() if is_ours(tensor) and not is_whole else tensor._local_tensor
    )


def _format(tensor: DTensor, spec: str) -> str:
    return (
        format(tensor.item(), spec)
        if spec and not tensor.dim() and is_ours(tensor)
        else format(str(tensor), spec)
    )


def _slice(op_call: Any, args: Any, kwargs: Any) -> Any:
    """Along a sharded dimension torch slices a gathered copy, so `weight[3].zero_()` would change nothing."""
    base, result = args[0], _torchs_own(op_call, args, kwargs)
    memory = base._local_tensor.untyped_storage()
    if not is_ours(base) or all(
        type(part._local_tensor) is Tensor and part._local_tensor.untyped_storage() is memory
        for part in pytree.tree_leaves(result)
    ):
        return result
    return _gathered_views(result, base, lambda whole: op_call(whole, *args[1:], **kwargs))


def _gathered_views(result: Any, base: DTensor, views: Callable[[Tensor], Any]) -> Any:
    """`views` makes the same result from the whole of `base`."""
    parts, structure = pytree.tree_flatten(result)
    for place, part in enumerate(parts):
        made = Tensor._make_wrapper_subclass(
            _GatheredView, part.shape, part.stride(), dtype=part.dtype, device=part.device
        )
        made._sharded, made._of = part, base
        made._view = lambda whole, place=place: pytree.tree_leaves(views(whole))[place]  # type: ignore[misc]
        parts[place] = made
    return pytree.tree_unflatten(parts, structure)


class _GatheredView(ShardedParameter):
    """A write to it is made on the whole tensor, of which each rank then keeps its shard."""

    _sharded: Any
    _of: DTensor
    _view: Callable[[Tensor], Tensor]
    _is_param = False

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if type(first) is cls and function._schema.is_mutable:
            whole, rest, kwargs = _wholes((first._of, args[1:], kwargs))
            first._sharded = like(first._sharded, function(first._view(whole), *rest, **kwargs))
            first._of.detach().copy_(like(first._of, whole))
            return first
        inner, named = pytree.tree_map_only(lambda t: type(t) is cls, lambda t: t._sharded, (args, kwargs))
        result = function(*inner, **named)
        if type(first) is not cls or not function.is_view:
            return result
        return _gathered_views(
            result, first._of, lambda whole: function(first._view(whole), *args[1:], **kwargs)
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._sharded)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._sharded.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self._sharded.clone()
