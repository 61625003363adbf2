"""The parameters of other stages, which a rank does not hold."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.nn import Module, Parameter


class Absent:
    """Each leaves a meta tensor as a plain attribute, so that `layer.weight.shape` works on every rank."""

    def __init__(self) -> None:
        self._places: list[tuple[Module, str, Parameter]] = []

    def add(self, module: Module, key: str, stand_in: Parameter) -> None:
        self._places.append((module, key, stand_in))
        module._parameters[key], vars(module)[key] = None, stand_in

    @contextmanager
    def restored(self) -> Iterator[None]:
        """In here the model names all its parameters, in their first order."""
        places, self._places = self._places, []
        for module, key, stand_in in places:
            module._parameters[key] = stand_in
            vars(module).pop(key, None)
        try:
            yield
        finally:
            for place in places:
                self.add(*place)
