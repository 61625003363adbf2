"""Element types by name, so that planning needs no torch."""

ITEMSIZE = {
    "bool": 1,
    "uint8": 1,
    "int8": 1,
    "int16": 2,
    "int32": 4,
    "int64": 8,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    "complex64": 8,
    "complex128": 16,
}
HALF = frozenset({"float16", "bfloat16"})
FLOATING = HALF | {"float32", "float64"}
DIFFERENTIABLE = FLOATING | {"complex64", "complex128"}

_ORDER = list(ITEMSIZE)
_MEETINGS = {
    frozenset({"uint8", "int8"}): "int16",
    HALF: "float32",
    frozenset({"float64", "complex64"}): "complex128",
}


def promote(first: str, second: str) -> str:
    """The type in which torch combines two tensors, as `torch.promote_types` gives it."""
    return _MEETINGS.get(frozenset({first, second})) or max(first, second, key=_ORDER.index)
