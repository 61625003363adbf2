"""Finds how many tokens an image or a recording becomes, by running the model's own tower without its weights."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardplan.compat.dispatch import FakeTensor, FakeTensorMode
from shardplan.compat.huggingface import collecting_for_one_trace, using_experts
from shardplan.compat.patches import original, patched
from shardplan.errors import ShardplanError
from shardplan.frontend.huggingface.hf_attention import hugging_face_parts
from shardplan.frontend.silence import quiet
from shardplan.frontend.tracebacks import describe_failure

PROBE_TOKENS = 11
_MERGES = (
    Tensor.masked_scatter,
    Tensor.masked_scatter_,
    torch.masked_scatter,
    Tensor.__setitem__,
    Tensor.index_put,
)
_CHECK, _FIND = "torch_compilable_check", "get_placeholder_mask"


class Features(NamedTuple):
    """What a tower hands to the language model."""

    tokens: int
    width: int


class Stopped(NamedTuple):
    """A tower did not take its input."""

    calls: int
    """How far it got, in calls of torch."""
    cause: str


class _Merged(BaseException):
    """Ends the pass. It is no Exception, so that the model's own handlers let it through."""


class _UntilMerged(TorchFunctionMode):
    """Stops a forward pass where it writes features among the tokens' embeddings."""

    calls = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += 1
        if function in _MERGES and _is_embedded(args[0]):
            _stop_at(features=(kwargs or {}).get("values", args[-1]))
        if function in (Tensor.__getitem__, Tensor.__setitem__) and isinstance(args[0], FakeTensor):
            args = (args[0], _by_position(args[1]), *args[2:])
        return function(*args, **(kwargs or {}))


def _stop_at(**named: Any) -> None:
    """Ends the pass if one of the named arguments holds a tower's features."""
    for name, value in named.items():
        if name.endswith("features") and isinstance(value, FakeTensor) and value.dim() > 1:
            raise _Merged(Features(value.shape[:-1].numel(), value.shape[-1]))


def _stopping(find: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a model's search for its placeholders, which would refuse the count that we made up."""

    def stop_or_find(*args: Any, **named: Any) -> Any:
        _stop_at(**inspect.signature(find).bind(*args, **named).arguments)
        return find(*args, **named)

    return stop_or_find


def _is_embedded(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.shape[:-1] == (1, PROBE_TOKENS)


def _by_position(index: Any) -> Any:
    """Replaces masks by positions, since a fake tensor does not look at the values of its index."""
    parts: list[Any] = []
    for part in index if isinstance(index, tuple) else (index,):
        is_mask = type(part) is Tensor and part.dtype == torch.bool
        parts += part.nonzero(as_tuple=True) if is_mask else [part]
    return tuple(parts)


def merged_features(model: Any, inputs: Mapping[str, Tensor]) -> Features | Stopped | None:
    """Runs one sample of PROBE_TOKENS tokens until its features are merged. Returns None if they never are.

    Only the weights are fake, so that whatever the model works out from grids, sizes and masks has its values.
    """
    with FakeTensorMode(allow_non_fake_inputs=True):
        state = (*model.named_parameters(), *model.named_buffers())
        weights = {name: torch.empty(tensor.shape, dtype=tensor.dtype) for name, tensor in state}
    one, until = torch.ones((), dtype=model.dtype), _UntilMerged()
    given = {name: one.expand(tensor.shape) if tensor.is_meta else tensor for name, tensor in inputs.items()}
    with (
        quiet(),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        collecting_for_one_trace(model, hugging_face_parts(model)),
        contextlib.ExitStack() as stack,
    ):
        for code in {sys.modules[type(module).__module__] for module in model.modules()}:
            if hasattr(code, _CHECK):  # it would refuse the count of placeholders too
                stack.enter_context(patched(code, _CHECK, lambda *args, **kwargs: None))
        for part in hugging_face_parts(model):  # a grouped product of fake tensors must be in bfloat16
            stack.enter_context(using_experts(part.config, "batched_mm"))
        for kind in {type(part) for part in hugging_face_parts(model) if hasattr(part, _FIND)}:
            stack.enter_context(patched(kind, _FIND, _stopping(original(kind, _FIND))))
        try:
            with until:
                torch.func.functional_call(model, weights, kwargs=given)
        except _Merged as merged:
            features: Features = merged.args[0]
            return features
        except ShardplanError:
            raise
        except Exception as error:  # the model's own code can raise anything
            return Stopped(until.calls, describe_failure(error))
    return None
