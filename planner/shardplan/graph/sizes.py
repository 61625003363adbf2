"""Sizes that depend on the batch or the sequence, such as `batch*seq` or `seq + 1`."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from shardplan.errors import InputError

Dim = int | str
Shape = tuple[int, ...]

MAX_EXPRESSION_LENGTH = 300


@dataclass(frozen=True, slots=True)
class Symbolic:
    """An operator's attribute that is an expression over the graph's symbols."""

    expression: str


def _power(base: float, exponent: float) -> Any:
    if abs(exponent) > 16 or abs(base) > 2**64:
        raise OverflowError("the power is too large")
    return base**exponent


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}

# Spelled as torch's symbolic shapes print them.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Min": min,
    "Max": max,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Eq": operator.eq,
    "Ne": operator.ne,
    "ToFloat": float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "FloatPow": _power,
    "OpaqueUnaryFn_sqrt": math.sqrt,
}


def evaluate(expression: Dim, sizes: Mapping[str, int]) -> Any:
    """The value of an expression. Nothing but arithmetic on the symbols is ever run."""
    if isinstance(expression, int):
        return expression
    if expression in sizes:
        return sizes[expression]
    try:
        value = _value(_parse(expression), sizes)
        if not math.isfinite(value):
            raise ValueError("not a number")
        return value
    except (KeyError, SyntaxError, ValueError, TypeError, ArithmeticError) as error:
        known = ", ".join(sizes) or "none"
        raise InputError(
            f"Cannot work out the size {expression[:60]!r}: it must be arithmetic on whole numbers "
            f"and the graph's symbols ({known})."
        ) from error


def bind_shape(shape: tuple[Dim, ...], sizes: Mapping[str, int]) -> Shape:
    return tuple(int(evaluate(dim, sizes)) for dim in shape)


def bind_value(value: Any, sizes: Mapping[str, int]) -> Any:
    """An attribute with numbers in place of its expressions."""
    if isinstance(value, Symbolic):
        return evaluate(value.expression, sizes)
    if isinstance(value, tuple):
        return tuple(bind_value(item, sizes) for item in value)
    return value


def fixed_product(dims: tuple[Dim, ...]) -> int | None:
    """The product of the sizes, or None if one of them is an expression."""
    numbers = [dim for dim in dims if isinstance(dim, int)]
    return math.prod(numbers) if len(numbers) == len(dims) else None


def mentions(dim: Dim, symbol: str) -> bool:
    return isinstance(dim, str) and symbol in _names(dim)


@lru_cache(maxsize=1024)
def _names(expression: str) -> frozenset[str]:
    return frozenset(part.id for part in ast.walk(_parse(expression)) if isinstance(part, ast.Name))


@lru_cache(maxsize=1024)
def _parse(expression: str) -> ast.expr:
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise ValueError("too long")
    return ast.parse(expression.strip(), mode="eval").body


def _value(tree: ast.expr, sizes: Mapping[str, int]) -> Any:
    match tree:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name(name):
            return sizes[name]
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_value(operand, sizes))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _OPERATORS[type(op)](_value(left, sizes), _value(right, sizes))
        case ast.Call(ast.Name(name), arguments, []):
            return _FUNCTIONS[name](*(_value(argument, sizes) for argument in arguments))
    raise ValueError("not arithmetic")
