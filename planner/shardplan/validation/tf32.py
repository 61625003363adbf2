"""Keeps float32 at its full precision. TF32 rounds to 10 bits, which is as much as a validation's whole tolerance."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_BACKENDS: Any = torch.backends


def turn_off_tf32() -> None:
    """Turns TF32 off for the life of a rank. cuDNN has it on, and a model's file may turn it on for products."""
    # torch has older and newer switches, and raises if it finds that they disagree.
    torch.set_float32_matmul_precision("highest")
    _BACKENDS.cudnn.allow_tf32 = False
    for switch in (_BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn, *_cpu_switches()):
        switch.fp32_precision = "ieee"


@contextmanager
def exact_on_the_cpu() -> Iterator[None]:
    """Suspends a lower precision that the caller has asked for. All threads share it, so nothing else is touched."""
    with ExitStack() as stack:
        for switch in _cpu_switches():
            if switch.fp32_precision not in ("none", "ieee"):
                stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = "ieee"
        yield


def _cpu_switches() -> tuple[Any, ...]:
    return _BACKENDS.mkldnn.matmul, _BACKENDS.mkldnn.conv, _BACKENDS.mkldnn.rnn
