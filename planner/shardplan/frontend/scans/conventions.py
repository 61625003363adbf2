"""How transformers' functions, and the kernels behind them, take each scan's operands."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardplan.graph.ops import scan_ops
from shardplan.graph.ops.scan_ops import ScanSizes

BY_NUMBERS, BY_ENDS = "seq_idx", "cu_seqlens"
"""The keywords for packed documents: each token's, or where each document ends."""


@dataclass(frozen=True)
class Convention:
    kernel: str
    """The name under which transformers looks for the kernel."""
    leading: tuple[str, ...]
    """The first operands, which go by position, since the kernel has other names for them."""
    named: tuple[str, ...]
    settings: Mapping[str, str]
    """The operator's attributes, with their types in its schema."""
    documents: str = ""
    initial: str = ""
    final: str = ""
    """The flag that asks for the final state."""
    row_floats: Callable[[ScanSizes], int] | None = None
    """The most that the PyTorch function and its backward hold for one token and head. None if it takes no state."""
    always_pairs: bool = False
    """It returns None in place of a state that was not asked for."""

    def call(
        self,
        function: Callable[..., Any],
        operands: Sequence[Any],
        settings: Mapping[str, Any],
        *,
        final: bool,
    ) -> tuple[Tensor, Any]:
        """`operands` are the data and the initial state. Returns the result, and the state if `final`."""
        count = len(self.leading)
        named = dict(zip((*self.named, self.initial), operands[count:], strict=True)) | {self.final: final}
        named.pop("", None)
        result = function(*operands[:count], **named, **settings)
        return result if isinstance(result, tuple) else (result, None)

    def call_packed(
        self, function: Callable[..., Any], operands: Sequence[Any], settings: Mapping[str, Any], ids: Tensor
    ) -> Tensor:
        """Calls a kernel on packed documents. Those of flash-linear-attention take all samples as one."""
        starts = torch.nn.functional.pad(ids[:, 1:] != ids[:, :-1], (1, 0), value=True)
        if self.documents == BY_NUMBERS:
            numbers = starts.cumsum(1, dtype=torch.int32) - 1
            return self.call(function, operands, {**settings, BY_NUMBERS: numbers}, final=False)[0]
        edges = torch.nn.functional.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0]
        flat = [None if operand is None else operand.flatten(0, 1)[None] for operand in operands]
        result = self.call(function, flat, {**settings, self.documents: edges}, final=False)[0]
        return result.reshape(*ids.shape, *result.shape[2:])


def _delta_rule(kernel: str, row_floats: Callable[[ScanSizes], int]) -> Convention:
    operands, settings = (("query", "key", "value"), ("g", "beta")), {"use_qk_l2norm_in_kernel": "bool"}
    return Convention(
        kernel, *operands, settings, BY_ENDS, "initial_state", "output_final_state", row_floats, True
    )


CONVENTIONS = {
    scan_ops.CAUSAL_CONV: Convention(
        "causal_conv1d_fn",
        ("hidden_states", "weight", "bias"),
        (),
        {"activation": "str?", "dilation": "int"},
        BY_NUMBERS,
    ),
    scan_ops.SELECTIVE_SCAN: Convention(
        "selective_scan_fn",
        ("hidden_states", "dt", "A", "B", "C"),
        ("D", "z", "delta_bias"),
        {"delta_softplus": "bool"},
        final="return_last_state",
    ),
    scan_ops.SSD_SCAN: Convention(
        "mamba_chunk_scan_combined",
        ("hidden_states", "dt", "A", "B", "C"),
        ("D", "dt_bias"),
        {"chunk_size": "int", "dt_softplus": "bool", "dt_limit": "float[]"},
        BY_NUMBERS,
        "initial_states",
        "return_final_states",
        lambda at: 7 * at.chunk + 8 * (at.n + at.p) + 8 * at.p * at.n // at.chunk,
    ),
    scan_ops.DELTA_RULE: _delta_rule(
        "chunk_gated_delta_rule", lambda at: 8 * at.chunk + 14 * (at.n + at.p) + 4 * at.p * at.n // at.chunk
    ),
    scan_ops.CHANNEL_DELTA_RULE: _delta_rule("chunk_kda", lambda at: 10 * at.chunk * at.n + at.chunk**2),
}
WHOLE_MIXERS = ("mamba_split_conv1d_scan_combined", "mamba_inner_fn")
"""Kernels for a whole mixer, which no plan can split. A model that gets None from one runs the mixer step by step."""
