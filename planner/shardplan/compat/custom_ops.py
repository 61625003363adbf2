"""Users' own operators. This file loads no torch, since rules are registered without it."""

from typing import Any


def qualified_name(operator: Any) -> str:
    """Returns `mylib::scale` for a `torch.library.custom_op`, and any other operator or name as text."""
    return str(getattr(operator, "_qualname", operator))
