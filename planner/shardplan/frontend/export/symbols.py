"""Gives torch's anonymous size symbols their names: `batch` and `seq`."""

import contextlib
from collections.abc import Mapping
from typing import Any

import sympy
from torch import Tensor

from shardplan.compat.tracers import Mod
from shardplan.errors import InputError
from shardplan.graph.sizes import Dim, Symbolic, evaluate


class UnknownSizeError(Exception):
    """A size or a number depends on the values in a tensor."""


class Symbols:
    def __init__(self, fakes: Mapping[str, Tensor], open_dims: Mapping[str, Mapping[int, str]]) -> None:
        places: list[tuple[str, Any]] = [
            (name, fakes[path].shape[dim]) for path, dims in open_dims.items() for dim, name in dims.items()
        ]
        environments = (size.node.shape_env for _, size in places if not isinstance(size, int))
        self._environment: Any = next(environments, None)
        expressions = [(name, _expression(size)) for name, size in places]
        # A size that the model fixed in one input is fixed in all that share its name.
        self.fixed = {name: int(value) for name, value in expressions if value.is_Integer}
        self._names: dict[Any, Any] = {}
        for name, value in expressions:
            if value.is_Symbol:
                named = self.fixed.get(name, sympy.Symbol(name, integer=True, positive=True))
                self._names.setdefault(value, sympy.sympify(named))
        self.names = sorted({str(value) for value in self._names.values() if value.is_Symbol})
        self._texts: dict[Any, Any] = {}

    def shape(self, fake: Tensor) -> tuple[Dim, ...]:
        return tuple(size if isinstance(size, int) else self._text(_expression(size)) for size in fake.shape)

    def attribute(self, value: Any) -> Any:
        text = self._text(_expression(value))
        return Symbolic(text) if isinstance(text, str) else text

    def _text(self, expression: Any) -> Any:
        if expression not in self._texts:
            if not expression.free_symbols <= self._names.keys():
                raise UnknownSizeError
            named = expression.xreplace(self._names)
            self._texts[expression] = str(named) if named.free_symbols else evaluate(str(named), {})
        return self._texts[expression]

    def guards(self, example: Mapping[str, int]) -> tuple[str, ...]:
        """Returns the trace's conditions on the sizes. Like torch, we take a size of 1 to act as any other."""
        if self._environment is None:
            return ()
        found = []
        for guard in self._environment.guards:
            expression = self._environment.simplify(guard.expr)
            if expression.free_symbols <= self._names.keys() and not _only_excludes_one(expression):
                found += self._written(expression, example)
        return tuple(guard for guard in dict.fromkeys(found) if evaluate(guard, example))

    def _written(self, guard: Any, example: Mapping[str, int]) -> list[str]:
        """A guard that a graph cannot say gives way to stronger ones, which fix its sizes: the batch last."""
        if not isinstance(text := self._text(guard), str):
            return []
        with contextlib.suppress(InputError):
            evaluate(text, example)
            return [text]
        symbol = max(guard.free_symbols, key=lambda symbol: str(self._names[symbol]))
        name = str(self._names[symbol])
        rest = guard.xreplace({symbol: sympy.Integer(example[name])})
        return [f"Eq({name}, {example[name]})", *self._written(rest, example)]


def _expression(size: Any) -> Any:
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


def _only_excludes_one(expression: Any) -> bool:
    """Conditions such as `batch != 1` or `batch*seq >= 2`, which torch adds while it works out strides."""
    ones, twos = (dict.fromkeys(expression.free_symbols, sympy.Integer(size)) for size in (1, 2))
    is_unequal = isinstance(expression, sympy.Ne)
    try:
        if expression.has(Mod if is_unequal else sympy.Eq) or expression.xreplace(ones) != sympy.false:
            return False
        return is_unequal or bool(expression.xreplace(twos) == sympy.true)
    except ZeroDivisionError:  # it divides by a count of chunks, and such short inputs have none
        return False
