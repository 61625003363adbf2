"""A linear layer whose three products are in float8: torchao's, with a dynamic scale for each shard."""

import importlib.util
import math
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from shardplan.compat.dispatch import FakeTensor
from shardplan.errors import InputError
from shardplan.graph.passes.fusion import FLOAT8_MULTIPLE
from shardplan.runtime.kernels.compiling import run_kernel


def require_torchao() -> None:
    if importlib.util.find_spec("torchao") is None:
        raise InputError(
            "This plan multiplies in float8, which needs torchao. Run `pip install 'shardplan[float8]'`."
        )


@cache
def has_float8_kernel(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    return torch.cuda.get_device_capability(device) >= ((9, 4) if torch.version.hip else (8, 9))


def float8_linear(given: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The conversions are compiled, as torchao advises, unless the products are only emulated."""
    is_native = isinstance(given, FakeTensor) or has_float8_kernel(given.device)  # a dry run stands for a GPU
    pads = math.prod(given.shape[:-1]) % FLOAT8_MULTIPLE > 0
    operands = [given, weight] if bias is None else [given, weight, bias]
    multiply = partial(_multiply, _layer(is_native, pads))
    return run_kernel(("float8", weight.shape), pads, multiply, operands, compiles=is_native)


@cache
def _layer(is_native: bool, pads: bool) -> Any:
    """Only its settings are used."""
    require_torchao()
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear

    config = Float8LinearConfig(emulate=not is_native, pad_inner_dim=pads)
    return Float8Linear(1, 1, config=config, device="meta")


def _multiply(layer: Any, given: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result: Tensor = torch.func.functional_call(layer, {"weight": weight, "bias": bias}, (given,))  # type: ignore[dict-item]
    return result
