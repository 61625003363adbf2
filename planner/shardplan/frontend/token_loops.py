"""Tells a Python loop over tokens, which a graph would hold unrolled and for one length only."""

from collections import Counter
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

CUTS = frozenset({"__getitem__", "select", "narrow"})
MAX_PIECES = 512
LOOPS = f"loops in Python over more than {MAX_PIECES} pieces of a tensor"


class TokenLoopError(Exception):
    """One tensor was cut into too many pieces."""


class StoppingLoops(TorchFunctionMode):
    """Ends a run at such a loop, whose trace would take hours at full size."""

    def __init__(self) -> None:
        super().__init__()
        self._pieces: Counter[Tensor] = Counter()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", None) in CUTS and args and not isinstance(args[0], nn.Parameter):
            self._pieces[args[0]] += 1
            if self._pieces[args[0]] > MAX_PIECES:
                raise TokenLoopError(LOOPS)
        return function(*args, **(kwargs or {}))
