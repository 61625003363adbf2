"""Refuses a backward that needs a trained weight which has changed since its forward pass."""

from collections.abc import Callable, Mapping, Set
from typing import Any
from weakref import WeakSet

from shardplan.errors import InputError
from shardplan.runtime.training.checksums import shard_checksum
from shardplan.runtime.training.saving import keeps_graph

_AWAITING_BACKWARD: WeakSet["WeightWatch"] = WeakSet()


class WeightWatch:
    def __init__(self, parameters: Mapping[str, Any]) -> None:
        """To be made when the pass has just run."""
        self._parameters = parameters
        self._versions = {name: p._version for name, p in parameters.items() if p.requires_grad}
        self._names = {id(parameters[name]): name for name in self._versions}
        self._checksums: dict[str, int] = {}
        _AWAITING_BACKWARD.add(self)

    def lacks(self, parameter: Any) -> bool:
        return id(parameter) in self._names and self._names[id(parameter)] not in self._checksums

    def remember(self, parameter: Any, checksum: int) -> None:
        self._checksums[self._names[id(parameter)]] = checksum

    def check(self, reads: Callable[[], Set[str]]) -> None:
        """When a backward reaches an output, with the nodes whose values it needs."""
        parameters = self._parameters
        changed = {name for name, then in self._versions.items() if parameters[name]._version != then}
        changed |= {
            name for name, then in self._checksums.items() if shard_checksum(parameters[name]) != then
        }
        if name := min(changed and changed & reads(), default=None):
            raise InputError(f"'{name}' was modified in place between this forward pass and its backward.")
        if not keeps_graph():
            _AWAITING_BACKWARD.discard(self)


def before_data_access(parameter: Any) -> None:
    """A write through `.data` leaves no trace in the parameter's version, so its values are compared."""
    if watches := [watch for watch in _AWAITING_BACKWARD if watch.lacks(parameter)]:
        checksum = shard_checksum(parameter)
        for watch in watches:
            watch.remember(parameter, checksum)
