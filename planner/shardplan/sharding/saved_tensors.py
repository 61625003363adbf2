"""What becomes of single tensors that backward needs, beyond the blocks that a Recompute runs again."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class SavedTensors:
    """By the name of the node that makes each, so that it holds for a model and for its chunks."""

    recomputed: frozenset[str] = frozenset()
    offloaded: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.recomputed or self.offloaded)
