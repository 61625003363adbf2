"""What torch knows of a tensor and does not publish."""

from torch import Tensor


def storage_id(tensor: Tensor) -> int:
    """Identifies the tensor's storage while it lives. Unlike its address, this works on fake and empty ones."""
    return tensor.untyped_storage()._cdata  # type: ignore[no-any-return]


def version_of(tensor: Tensor) -> int:
    """Counts the writes in place to the tensor and its views. Raises for a tensor made in inference mode."""
    return tensor._version
