"""Makes every random draw one fixed number, so that a whole tensor and its shards can be compared."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from shardplan.compat.dispatch import TorchDispatchMode, name_of, named_arguments, schema_of

UNIFORM = 0.25

_DRAWS: dict[str, Callable[[Mapping[str, Any]], Any]] = {
    **dict.fromkeys(("rand", "randn", "exponential", "cauchy", "log_normal"), lambda given: UNIFORM),
    "geometric": lambda given: 1,
    "poisson": lambda given: given["self"].round(),
    "uniform": lambda given: given.get("from", 0) * (1 - UNIFORM) + given.get("to", 1) * UNIFORM,
    "normal": lambda given: given.get("mean", 0) + given.get("std", 1) * UNIFORM,
    "bernoulli": lambda given: given.get("p", given["self"]) > UNIFORM,
    "randint": lambda given: given.get("low", 0),
    "random": lambda given: given.get("from", 0),
    "randperm": lambda given: torch.arange(given["n"]),
    "multinomial": lambda given: given["self"].topk(given["num_samples"]).indices,
}


def draws(function: Any, args: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether this call of an operator takes random numbers."""
    if _has_dropout(function):
        return bool(named_arguments(function, args, kwargs).get("dropout_p"))
    return torch.Tag.nondeterministic_seeded in function.tags


def _has_dropout(function: Any) -> bool:
    return any(argument.name == "dropout_p" for argument in schema_of(function).arguments)


class FixedNoise(TorchDispatchMode):
    count = 0
    """How many operators have drawn random numbers."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in getattr(function, "tags", ()):
            return function(*args, **(kwargs or {}))
        self.count += draws(function, args, kwargs or {})
        given = named_arguments(function, args, kwargs)
        name = name_of(function).removesuffix("_").removesuffix("_like").removesuffix("_functional")
        if name == "native_dropout":
            kept = given["train"] is False or 1 - given["p"] > UNIFORM
            scale = 1 if given["train"] is False else kept and 1 / (1 - given["p"])
            return given["input"] * scale, torch.full_like(given["input"], kept, dtype=torch.bool)
        if _has_dropout(function):
            return function(**given | {"dropout_p": 0.0})
        given = {"p": 0.5} | given if name_of(function) == "bernoulli_" else given
        result = function(*args, **(kwargs or {}))
        if name not in _DRAWS or not isinstance(result, Tensor):
            return result
        value = _DRAWS[name](given)
        return result.copy_(value) if isinstance(value, Tensor) else result.fill_(value)
