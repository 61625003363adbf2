"""Typed caches that live on an object, such as a workload, and are freed with it.

`functools.cache` would keep every workload alive for as long as a server runs.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cached_property, wraps
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_MISSING: Any = object()


class CacheOwner:
    @cached_property
    def cached_results(self) -> defaultdict[Hashable, dict[Hashable, Any]]:
        """By function, and then by key."""
        return defaultdict(dict)


def cached_by(
    key: Callable[..., tuple[CacheOwner, *tuple[Hashable, ...]]],
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Caches a function. From its arguments, `key` gives the cache's owner and all else that the result depends on."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @wraps(function)
        def lookup(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            parts = key(*args, **kwargs)
            results: dict[Hashable, Result] = parts[0].cached_results[function]
            if (found := results.get(parts[1:], _MISSING)) is _MISSING:
                found = results[parts[1:]] = function(*args, **kwargs)
            return found

        return lookup

    return decorate


def cached(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Caches a function of positional arguments, of which the first owns the cache."""
    return cached_by(lambda *args: args)(function)
