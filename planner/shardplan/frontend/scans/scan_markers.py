"""A scan as one call on a tape and one operator in a trace."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from shardplan.frontend.ops.attention import is_traced
from shardplan.frontend.scans.conventions import CONVENTIONS
from shardplan.frontend.scans.scan_kernels import run_scan
from shardplan.frontend.scans.segments import empty_result
from shardplan.graph.ops.scan_ops import SCANS, Scan

_library = torch.library.Library("shardplan", "FRAGMENT")


def apply_scan(kind: str, operands: Sequence[Any], **attrs: Any) -> Tensor:
    """`operands` are all those of the operator, with None for any that is left out."""
    first, scan = operands[0], SCANS[kind]
    if has_torch_function((first,)) and not torch.compiler.is_exporting():
        return handle_torch_function(apply_scan, (first,), kind, operands, **attrs)
    if torch.amp.is_autocast_available(first.device.type) and torch.is_autocast_enabled(first.device.type):
        dtype, narrow = torch.get_autocast_dtype(first.device.type), scan.narrowed
        operands = [x.to(dtype) if x is not None and slot in narrow else x for slot, x in enumerate(operands)]
    if not is_traced(first):
        return run_scan(kind, operands, attrs)
    result: Tensor = getattr(torch.ops.shardplan, kind)(*operands, **attrs)
    return result


def _fake(scan: Scan, *operands: Any, output: int = 0, **attrs: Any) -> Tensor:
    return empty_result(scan, operands, output)


for _kind, _scan in SCANS.items():
    _tensors = ", ".join(f"Tensor? operand{slot}" for slot in range(len(_scan.operands)))
    _settings = ", ".join(f"{spelled} {name}" for name, spelled in CONVENTIONS[_kind].settings.items())
    _library.define(f"{_kind}({_tensors}, *, {_settings}, str family, int output=0) -> Tensor")
    torch.library.register_fake(f"shardplan::{_kind}", partial(_fake, _scan), lib=_library)
