"""Refuses a backward that needs a weight which has changed since its forward pass.

A write through `.data` leaves no trace in a parameter's version, so the values of those that the loop can reach that
way are compared.
"""

from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardplan.compat.autograd import keeps_graph
from shardplan.compat.tensors import version_of
from shardplan.errors import InputError
from shardplan.runtime.parameters.checksums import shard_checksum

_AWAITING_BACKWARD: WeakSet["WeightWatch"] = WeakSet()
_ALIASES = WeakIdKeyDictionary()
"""For each `.data` that the loop still holds, its parameter's `id`."""


class WeightWatch:
    def __init__(self, parameters: Mapping[str, Any], ends: Iterable[int]) -> None:
        """Notes the weights just after a forward pass. `ends` are its outputs from which no other is computed."""
        self._parameters, self._ends = parameters, set(ends)
        self._versions = {name: version_of(p) for name, p in parameters.items()}
        self._names = {id(p): name for name, p in parameters.items()}
        aliased = {self._names[key] for key in _ALIASES.values() if key in self._names} if self._ends else ()
        self._checksums = {name: shard_checksum(parameters[name]) for name in aliased}
        _AWAITING_BACKWARD.add(self)

    def lacks(self, parameter: Any) -> bool:
        return id(parameter) in self._names and self._names[id(parameter)] not in self._checksums

    def remember(self, parameter: Any, checksum: int) -> None:
        self._checksums[self._names[id(parameter)]] = checksum

    def check(self, output: int, reads: Callable[[], Set[str]]) -> None:
        """Raises if a backward that has reached this output needs a changed weight. `reads` names what it needs."""
        parameters = self._parameters
        changed = {name for name, then in self._versions.items() if version_of(parameters[name]) != then}
        changed |= {n for n, then in self._checksums.items() if shard_checksum(parameters[n]) != then}
        if name := min(changed and changed & reads(), default=None):
            raise InputError(f"'{name}' was modified in place between this forward pass and its backward.")
        if not keeps_graph():
            self._ends.discard(output)
        if not self._ends:
            _AWAITING_BACKWARD.discard(self)


def note_alias(parameter: Any, data: Tensor) -> None:
    """Takes the parameter's checksum for pending backward passes, before the loop gets or sets its `.data`."""
    _ALIASES[data] = id(parameter)
    if watches := [watch for watch in _AWAITING_BACKWARD if watch.lacks(parameter)]:
        checksum = shard_checksum(parameter)
        for watch in watches:
            watch.remember(parameter, checksum)
