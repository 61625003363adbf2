"""The private names that are needed where torch must not be loaded."""

from typing import Any

TRACING_MODULES = ("torch._dynamo", "torch.export._trace")
"""torch imports these only at its first trace, so a process that forks its tracers loads them before."""


def qualified_name(operator: Any) -> str:
    """Returns `mylib::scale` for a `torch.library.custom_op`, and any other operator or name as text."""
    return str(getattr(operator, "_qualname", operator))
