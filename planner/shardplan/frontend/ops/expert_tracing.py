"""Finds what a function does to each row, such as an expert's activation or norm, by running it on a few rows."""

import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardplan.compat import pytree
from shardplan.compat.dispatch import TorchDispatchMode, name_of, named_arguments, without_dispatch_modes
from shardplan.compat.modules import tensor_tables
from shardplan.graph.ops.expert_body import BodyOp
from shardplan.graph.ops.expert_program import is_elementwise

INPUT, WEIGHT, NUMBERS = "input", "weight", "numbers"
"""The leaves of a formula. NUMBERS says which expert each row is for."""
BOTH, HALVES = "both", ("gate", "up")
"""An input of the first name may be cut into inputs of the others."""
_READS = frozenset({"tolist", "numpy", "__array__", "data_ptr"})
_SAME_ROWS = frozenset({"view", "reshape", "unsqueeze", "squeeze", "alias", "contiguous", "expand_as"})
_FILLS = {"zeros_like": 0, "ones_like": 1}


class NoBodyError(Exception):
    """Says what a function does that is no step of an expert's body."""


@dataclass(frozen=True, eq=False)
class Formula:
    op: str
    args: tuple[Any, ...]
    """Formulas and numbers; an input's name, or a weight's tensor."""
    size: int
    """Its elements for each row."""
    attrs: tuple[tuple[str, Any], ...] = ()
    is_wide: bool = False
    """It follows from a conversion to float32."""

    @property
    def operands(self) -> list["Formula"]:
        return [arg for arg in self.args if isinstance(arg, Formula)]

    def leaves(self, op: str) -> list[Any]:
        found, waiting = {self: None}, [self]
        while waiting:
            new = [each for each in waiting.pop().operands if each not in found]
            found.update(dict.fromkeys(new))
            waiting += new
        return [each.args[0] for each in found if each.op == op]


def trace_rows(
    function: Callable[..., Tensor],
    inputs: Mapping[str, int],
    width: int,
    dtype: torch.dtype,
    owner: nn.Module | None = None,
) -> Formula:
    """The formula of a function of rows of these sizes, which must give rows of that `width`. Raises NoBodyError.

    An input named NUMBERS gets experts' numbers. The `owner`'s modules hold plain tensors meanwhile.
    """
    # A new thread has none of the caller's modes, so no capture or recording sees these rows.
    with ThreadPoolExecutor(1) as unobserved:
        return unobserved.submit(_trace, function, inputs, width, dtype, owner).result()


def _trace(
    function: Callable[..., Tensor],
    inputs: Mapping[str, int],
    width: int,
    dtype: Any,
    owner: nn.Module | None,
) -> Formula:
    rows = next(count for count in (3, 5, 7, 11) if count not in (width, *inputs.values()))
    tracer = _Tracer(rows, dtype)
    # Inference mode shows composite operators whole. With gradients on, a custom backward gives itself away.
    with torch.inference_mode(), torch.enable_grad(), ExitStack() as stack:
        given = [tracer.input(name, size) for name, size in inputs.items()]
        for table in _tables(owner):
            stack.enter_context(patch.dict(table, {name: tracer.stand_in(t) for name, t in table.items()}))
        try:
            with _Outsiders(tracer), tracer:
                result = function(*given)
            formula = tracer.formula(result)
        except NoBodyError:
            raise
        except Exception as error:  # the model's own code can raise anything
            raise NoBodyError(f"fails on a few rows: {error}") from error
    if result.shape != (rows, width) or formula.size != width:
        raise NoBodyError(f"does not give a vector of {width} for each row")
    return formula


def _tables(owner: nn.Module | None) -> Iterator[dict[str, Any]]:
    for module in owner.modules() if owner else ():
        yield from filter(None, tensor_tables(module))


class _Outsiders(TorchFunctionMode):
    """Puts a stand-in for each tensor that the function did not get or make, which may be fake or sharded."""

    def __init__(self, tracer: "_Tracer") -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in _READS:
            raise NoBodyError("reads the values in a tensor")
        self._tracer.called = function.__name__
        args, kwargs = pytree.tree_map_only(Tensor, self._tracer.stand_in, (args, kwargs or {}))
        result = function(*args, **kwargs)
        self._tracer.own.update((id(leaf), leaf) for leaf in pytree.tree_leaves(result))
        return result


class _Tracer(TorchDispatchMode):
    def __init__(self, rows: int, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._rows, self._dtype, self.called = rows, dtype, ""
        self.own: dict[int, Any] = {}
        """By its id, each tensor that the function may compute with, and each stand-in by its original's."""
        self._formulas: dict[int, Formula | None] = {}
        self._halves: dict[tuple[Formula, int], Formula] = {}
        self._parts: dict[int, tuple[int, int]] = {}

    def input(self, name: str, size: int) -> Tensor:
        if name == NUMBERS:
            return self._note(torch.zeros(self._rows, dtype=torch.int64), Formula(NUMBERS, (name,), 1))
        return self._note(torch.zeros(self._rows, size, dtype=self._dtype), Formula(INPUT, (name,), size))

    def stand_in(self, tensor: Any) -> Any:
        if tensor is not None and id(tensor) not in self.own:
            shape = [int(size) for size in tensor.shape]
            with without_dispatch_modes():
                blank = torch.zeros((), dtype=tensor.dtype, device="cpu").expand(shape)
            self.own[id(tensor)] = self._note(blank, Formula(WEIGHT, (tensor,), math.prod(shape[-1:])))
        return self.own.get(id(tensor))

    def formula(self, tensor: Tensor) -> Formula:
        if id(tensor) not in self._formulas and tensor.numel() == 1:
            with without_dispatch_modes():
                return Formula(BodyOp.FULL, (tensor.item(),), 1)
        if not (found := self._formulas.get(id(tensor))):
            raise NoBodyError("makes a tensor of its own, or reads one that it has changed through another")
        return found

    def _note(self, tensor: Tensor, formula: Formula) -> Tensor:
        self.own[id(tensor)], self._formulas[id(tensor)] = tensor, formula
        return tensor

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(operator), kwargs or {}
        if name == "dropout" and not (args[1] and args[2]):
            return args[0]
        if torch.Tag.nondeterministic_seeded in operator.tags:
            raise NoBodyError("draws random numbers")
        if self._formulas.keys().isdisjoint(map(id, pytree.tree_leaves((args, kwargs)))):
            return operator(*args, **kwargs)
        if not torch.is_grad_enabled():
            raise NoBodyError("has a backward of its own, or turns gradients off")
        named = named_arguments(operator, args, kwargs)
        if name in _EXPANSIONS:
            with self:
                return _EXPANSIONS[name](**named)
        result, source = operator(*args, **kwargs), next(iter(named.values()))
        if name in ("chunk", "split", "split_with_sizes", "slice", "narrow"):
            pieces = [self._part(source, piece) for piece in pytree.tree_leaves(result)]
            return pieces[0] if isinstance(result, Tensor) else pieces
        formula = self._step(name, args, kwargs, named, result)
        if result is source and name.endswith("_"):
            self._forget_aliases(source)
        return self._note(result.view_as(result) if result is source and name[-1] != "_" else result, formula)

    def _step(self, name: str, args: Any, kwargs: Any, named: dict[str, Any], result: Any) -> Formula:
        name = name if name.endswith("__") else name.removesuffix("_")
        if name in (*_FILLS, "full_like"):
            return Formula(BodyOp.FULL, (_FILLS.get(name, named.get("fill_value")),), 1)
        if name in ("index", "index_select", "embedding"):
            return self._picked(named)
        given = [self.formula(arg) if isinstance(arg, Tensor) else arg for arg in args]
        operands = [arg for arg in given if isinstance(arg, Formula)]
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if not isinstance(result, Tensor) or not tensors or not all(map(self._is_by_row, [*tensors, result])):
            raise NoBodyError(f"calls {name} on other than rows, or reads their values")
        if not all(
            t.is_floating_point() or t.dtype == torch.bool for t in tensors if id(t) in self._formulas
        ):
            raise NoBodyError("computes with integers")
        first, is_wide = operands[0], any(each.is_wide for each in operands)
        if name in ("to", "type_as", "_to_copy"):
            return self._converted(first, result.dtype)
        if name in _SAME_ROWS and (result.numel() == tensors[0].numel() or first.size == 1):
            if self._size(result) == first.size or name == "expand_as":
                return first
        elif name in (BodyOp.SUM, BodyOp.MEAN):
            is_last = [dim % 2 for dim in named.get("dim") or ()] == [1] and tensors[0].dim() == 2
            if is_last and not named.get("dtype") and first.size == tensors[0].shape[1] > 1:
                return Formula(name, (first,), 1, is_wide=is_wide)
        elif is_elementwise(name):
            plain = [arg for arg in (*given, *kwargs.values()) if not isinstance(arg, Formula)]
            positional = not any(isinstance(arg, str) for arg in args)
            if positional and all(isinstance(arg, int | float | str | None) for arg in plain):
                size = max(each.size for each in operands)
                return Formula(name, tuple(given), size, tuple(kwargs.items()), is_wide)
        raise NoBodyError(f"calls {name}, which is neither elementwise nor a sum or mean over each row")

    def _is_by_row(self, tensor: Tensor) -> bool:
        """Whether it is rows, or something that all rows share."""
        return tensor.dim() < 2 or (
            tensor.dim() == 2 and len(tensor) == self._rows and not self._is_weight(tensor)
        )

    def _is_weight(self, tensor: Tensor) -> bool:
        return (formula := self._formulas.get(id(tensor))) is not None and formula.op == WEIGHT

    def _size(self, tensor: Tensor) -> int:
        return 1 if tensor.shape == (self._rows,) else math.prod(tensor.shape[-1:])

    def _converted(self, formula: Formula, dtype: torch.dtype) -> Formula:
        """Where the rows are float32 themselves, `.to(x.dtype)` undoes a `.float()`, and else stands for one."""
        undoes = formula.is_wide and self.called != "float"
        if dtype == torch.float32 and not (dtype == self._dtype and undoes):
            return Formula(BodyOp.TO, (formula,), formula.size, (("dtype", "float32"),), is_wide=True)
        if dtype != self._dtype:
            raise NoBodyError(f"converts to {dtype}")
        return Formula(BodyOp.TO, (formula,), formula.size)

    def _picked(self, named: dict[str, Any]) -> Formula:
        table, *indices = (leaf for leaf in pytree.tree_leaves(named) if isinstance(leaf, Tensor))
        is_first = not named.get("dim") and not any(index is None for index in pytree.tree_leaves(named))
        by_expert = is_first and [self.formula(index).op for index in indices] == [NUMBERS]
        if by_expert and self._is_weight(table) and table.dim() <= 2:
            return Formula(BodyOp.PICK, (self.formula(table),), math.prod(table.shape[1:]))
        raise NoBodyError("looks up something other than each row's expert in a weight")

    def _part(self, source: Tensor, piece: Tensor) -> Tensor:
        """All of the source, one half of each row, or every second element."""
        whole, start = self.formula(source), piece.storage_offset() - source.storage_offset()
        if piece.shape == source.shape:
            self._parts[id(piece)] = self._parts.get(id(source), (0, 0))
            return self._note(piece, whole)
        half = whole.size // 2
        if (
            source.shape == (self._rows, 2 * half)
            and piece.shape == (self._rows, half)
            and source.is_contiguous()
        ):
            self._parts[id(piece)] = int(start), piece.stride(1)
            if piece.stride(1) == 1 and start in (0, half):
                return self._note(piece, self._half(whole, start // half))
            if piece.stride(1) == 2 and start in (0, 1):
                return self._note(piece, Formula(BodyOp.LANE, (whole, start), half, is_wide=whole.is_wide))
        raise NoBodyError("cuts its rows other than into a gate and an up")

    def _half(self, formula: Formula, which: int) -> Formula:
        """The same formula for one half alone, so that each half can have a product of its own."""
        if formula.op == BodyOp.FULL or (formula.size == 1 and not formula.leaves(INPUT)):
            return formula
        if (formula, which) not in self._halves:
            if (formula.op, formula.args) == (INPUT, (BOTH,)):
                args: tuple[Any, ...] = (HALVES[which],)
            elif is_elementwise(formula.op):
                args = tuple(
                    self._half(arg, which) if isinstance(arg, Formula) else arg for arg in formula.args
                )
            else:
                raise NoBodyError("mixes its gate and its up before it cuts them apart")
            self._halves[formula, which] = replace(formula, args=args, size=formula.size // 2)
        return self._halves[formula, which]

    def _forget_aliases(self, written: Tensor) -> None:
        """Other views of its memory no longer equal their formulas, except for the other part of the same rows."""
        if self._is_weight(written) or id(written) not in self._formulas:
            raise NoBodyError("writes to a tensor that is not made from the rows")
        part = self._parts.get(id(written), (0, 0))
        for key in self._formulas:
            other = self._parts.get(key, (0, 0))
            is_beside = part[1] == other[1] > 0 and part[0] != other[0]
            if self.own[key].untyped_storage() is written.untyped_storage() and not is_beside:
                self._formulas[key] = None


def _normalized(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, *, eps: Any, centred: bool
) -> Tensor:
    if len(normalized_shape) != 1:
        raise NoBodyError("has a norm over more than a row")
    wide = input if input.dtype == torch.float64 else input.float()
    wide = wide - wide.mean(-1, keepdim=True) if centred else wide
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    result: Tensor = (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).to(input.dtype)
    result = result if weight is None else result * weight
    return result if bias is None else result.add(bias)


def _glu(self: Tensor, dim: int = -1) -> Tensor:
    first, second = self.chunk(2, dim)
    return first * second.sigmoid()


_EXPANSIONS: dict[str, Callable[..., Tensor]] = {
    "rms_norm": lambda eps=None, **given: _normalized(**given, eps=eps, centred=False),
    "layer_norm": lambda eps=1e-5, cudnn_enable=True, **given: _normalized(**given, eps=eps, centred=True),
    "glu": _glu,
    "prelu": lambda self, weight: torch.where(self > 0, self, self * weight),
}
"""Operators that a body spells with elementwise steps and means, by their arguments' names in ATen."""
