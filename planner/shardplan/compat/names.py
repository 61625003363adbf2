"""The private names that are needed where torch must not be loaded."""

import sys
from typing import Any

TRACING_MODULES = ("torch._dynamo", "torch.export._trace")
"""torch imports these only at its first trace, so a process that forks its tracers loads them before."""


def qualified_name(operator: Any) -> str:
    """Returns `mylib::scale` for a `torch.library.custom_op`, and any other operator or name as text."""
    return str(getattr(operator, "_qualname", operator))


def result_counts(name: str) -> set[int]:
    """How many results the overloads of `library.operator` have. Empty if it is not defined yet, or returns a list."""
    namespace, short, *_ = name.split(".")
    torch = sys.modules.get("torch")
    if (packet := torch and getattr(getattr(torch.ops, namespace), short, None)) is None:
        return set()
    returns = [getattr(packet, overload)._schema.returns for overload in packet.overloads()]
    return (
        set()
        if any("List" in str(each.type) for some in returns for each in some)
        else set(map(len, returns))
    )
