"""A model's arguments as named tensors, however the caller passed them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from torch import Tensor

from shardplan.compat import pytree
from shardplan.errors import InputError


def split_inputs(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional and keyword arguments from a tuple, a dict, or one tensor."""
    if isinstance(inputs, Tensor):
        return (inputs,), {}
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if isinstance(inputs, tuple | list):
        return tuple(inputs), {}
    raise InputError(f"Inputs are a tuple or a dict of the model's arguments, not {type(inputs).__name__}.")


@dataclass(frozen=True)
class Arguments:
    leaves: dict[str, Any]
    """Every tensor and plain value by its path, such as `input_ids` or `batch.images`."""
    structure: pytree.TreeSpec
    fixed: frozenset[str] = frozenset()
    """The tensors that have no batch, whatever their sizes suggest."""
    packed: bool = False
    """Whether attention's positions come from the arguments, so that a sample may hold several documents."""
    opened: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    """For tensors whose sizes would mislead: the symbol that each of their open dimensions stands for."""

    @staticmethod
    def bind(
        forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, strict: bool = True
    ) -> "Arguments":
        """Names a call's arguments. Unless `strict`, they need not suit `forward`, as a hook may change them."""
        signature = inspect.signature(forward)
        try:
            if strict:
                signature.bind(*args, **kwargs)
        except TypeError as error:
            name = getattr(forward, "__qualname__", "forward")
            raise InputError(f"The inputs do not match {name}: {error}.") from error
        names = [p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL]
        names += [f"args{index}" for index in range(len(args))]
        placed, structure = pytree.tree_flatten_with_path((tuple(args), dict(kwargs)))
        leaves = {}
        for path, leaf in placed:
            side, *steps = (getattr(step, fields(step)[0].name) for step in path)  # type: ignore[arg-type]
            steps[0] = steps[0] if side else names[steps[0]]
            leaves[".".join(map(str, steps))] = leaf
        return Arguments(leaves, structure)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, Tensor)}

    def filled(self, tensors: Mapping[str, Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns the call's args and kwargs, with these tensors in place of its own."""
        args, kwargs = pytree.tree_unflatten(list({**self.leaves, **tensors}.values()), self.structure)
        return args, kwargs
