"""Shapes of meshes and tensors, written `8x8`."""

import numbers
import re
from collections.abc import Sequence

from shardplan.errors import InputError
from shardplan.inputs.units import parse_count

MAX_SIZES = 64


def parse_shape(value: str | int | Sequence[int], what: str, *, least: int = 1) -> tuple[int, ...]:
    """`8x8`, `8,8`, `(8, 8)`, a sequence or one number. With `least=0`, sizes may be 0 and `()` is 0-d."""
    if isinstance(value, Sequence) and len(value) > MAX_SIZES * (16 if isinstance(value, str) else 1):
        raise InputError(f"Cannot read {what}, which is too long: the limit is {MAX_SIZES} sizes.")
    if isinstance(value, str):
        text = value.strip().strip("()[]").strip().removesuffix(",")
        # Beside an x, a comma marks thousands; alone it separates sizes, unless it looks like `1,024`.
        separator = r"[xX×*]" if re.search(r"[xX×*]", text) else r"\s*,\s*|\s+"
        sizes: Sequence[object] = re.split(separator, text) if text and text != "scalar" else []
        if not all(re.fullmatch(r"\s*(0|[1-9][\d_,]{0,24})\s*", str(size)) for size in sizes):
            raise InputError(f"Cannot read {what} '{value[:60]}'. Write whole numbers joined by x, like 8x8.")
    elif isinstance(value, numbers.Integral):
        sizes = [value]
    elif isinstance(value, Sequence):
        sizes = value
    else:
        raise InputError(
            f"Cannot read {what}, a {type(value).__name__}. Give whole numbers, like 8x8 or [8, 8]."
        )
    shape = tuple(
        size if type(size) is int else parse_count(size, f"A size in {what}")  # type: ignore[arg-type]
        for size in sizes
    )
    if least > 0 and not shape:
        raise InputError(f"No sizes are given for {what}. Write it like 8x8.")
    if shape and min(shape) < least:
        raise InputError(f"Every size in {what} must be at least {least}, but it is {format_shape(shape)}.")
    return shape


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"
