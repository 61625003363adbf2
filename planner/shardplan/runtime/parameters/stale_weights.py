"""Refuses to compute with a weight's old values: in a backward that needs them, or through a view that is a copy.

A write through `.data` leaves no trace in a parameter's version, so checksums of the values are compared.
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
    """Watches the weights from a forward pass to its backward. Only those with a `.data` in use get a checksum."""

    def __init__(self, parameters: Mapping[str, Any], ends: Iterable[int]) -> None:
        """Notes the weights just after a forward pass. `ends` are its outputs from which no other is computed."""
        self._parameters, self._ends = parameters, set(ends)
        self._versions = {name: version_of(p) for name, p in parameters.items()}
        self.unaliased = names = {id(p): name for name, p in parameters.items()}
        aliased = [names.pop(key) for key in _ALIASES.values() if key in names] if self._ends else ()
        self.checksums = {name: shard_checksum(parameters[name]) for name in aliased}
        _AWAITING_BACKWARD.add(self)

    def check(self, output: int, reads: Callable[[], Set[str]]) -> None:
        """Raises if a backward that has reached this output needs a changed weight. `reads` names what it needs."""
        parameters = self._parameters
        changed = {name for name, then in self._versions.items() if version_of(parameters[name]) != then}
        changed |= {n for n, then in self.checksums.items() if shard_checksum(parameters[n]) != then}
        if name := min(changed and changed & reads(), default=None):
            raise InputError(f"'{name}' was modified in place between this forward pass and its backward.")
        if not keeps_graph():
            self._ends.discard(output)
        if not self._ends:
            _AWAITING_BACKWARD.discard(self)


def note_alias(parameter: Any, data: Tensor) -> None:
    """Takes the parameter's checksum for pending backward passes, before the loop gets or sets its `.data`."""
    _ALIASES[data] = id(parameter)
    if watches := [watch for watch in _AWAITING_BACKWARD if id(parameter) in watch.unaliased]:
        checksum = shard_checksum(parameter)
        for watch in watches:
            watch.checksums[watch.unaliased.pop(id(parameter))] = checksum


class OldViewError(InputError):
    """The model read a stale view. Running the call eagerly would not help, so it is not tried."""


class OldViews:
    """The views of parameters that outlive `parallelize` or a call. Each is a copy, and may become stale."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        """Notes the parameters' memory, so it must be made before they are sharded."""
        self._parameters = parameters
        real = {name: p for name, p in parameters.items() if p.numel() and not p.is_meta}
        self._copies = WeakIdKeyDictionary({p.untyped_storage(): (name, None) for name, p in real.items()})

    def add(self, name: str, memory: Any) -> None:
        """Notes the storage of a view that the model's Python still holds after a call."""
        self._copies[memory] = name, shard_checksum(self._parameters[name])

    def refuse(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self._copies else ():
            if type(tensor) is Tensor and not tensor.is_sparse and tensor.untyped_storage() in self._copies:
                name, then = self._copies[tensor.untyped_storage()]
                if then != shard_checksum(self._parameters[name]):
                    when = "before parallelize" if then is None else "in an earlier call"
                    raise OldViewError(
                        f"The model reads a view of '{name}' that was made {when}, and so no longer follows it. "
                        "Make the view in each forward, or clone it."
                    )
