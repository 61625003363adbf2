"""The parameters of other stages, which a rank does not hold."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.nn import Module

from shardplan.compat.modules import parameter_table


class Absent:
    """Takes them off the model's list of parameters, but leaves them as attributes, so `layer.weight.shape` works."""

    def __init__(self, model: Module, parameters: Iterable[Tensor]) -> None:
        ids, self._are_listed = set(map(id, parameters)), True
        self._places = [
            (module, key, parameter)
            for module in model.modules()
            for key, parameter in parameter_table(module).items()
            if id(parameter) in ids
        ]

    def set_listed(self, listed: bool) -> None:
        """Puts them on the list, in their first order, or takes them off."""
        for module, key, parameter in self._places if listed != self._are_listed else ():
            parameter_table(module)[key] = parameter if listed else None
            vars(module).pop(key, None) if listed else vars(module).update({key: parameter})
        self._are_listed = listed

    @contextmanager
    def listed(self, listed: bool = True) -> Iterator[None]:
        before = self._are_listed
        self.set_listed(listed)
        try:
            yield
        finally:
            self.set_listed(before)
