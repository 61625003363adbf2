"""The parameters of other stages, which a rank does not hold."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.nn import Module, Parameter


class Absent:
    """While one is not among the model's parameters it is a plain attribute, so `layer.weight.shape` always works."""

    def __init__(self) -> None:
        self._places: list[tuple[Module, str, Parameter]] = []
        self._are_listed = True

    def add(self, module: Module, key: str, stand_in: Parameter) -> None:
        self._places.append((module, key, stand_in))

    def set_listed(self, listed: bool) -> None:
        """Whether the model names them, in their first order."""
        for module, key, stand_in in self._places if listed != self._are_listed else ():
            module._parameters[key] = stand_in if listed else None
            vars(module).pop(key, None) if listed else vars(module).update({key: stand_in})
        self._are_listed = listed

    @contextmanager
    def listed(self, listed: bool = True) -> Iterator[None]:
        before = self._are_listed
        self.set_listed(listed)
        try:
            yield
        finally:
            self.set_listed(before)
