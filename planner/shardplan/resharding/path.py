"""A path from one layout to another, with its gradient's way back."""

from dataclasses import asdict, dataclass
from typing import Any

from shardplan.cluster import Mesh
from shardplan.resharding.layout import Layout
from shardplan.resharding.steps import Step


@dataclass(frozen=True, slots=True)
class Memory:
    """One direction's memory on the fullest device, for a contiguous input that the caller keeps."""

    allocated_bytes: int  # the result
    temporary_bytes: int  # the most that shards on the way and buffers take at once
    peak_bytes: int  # the most that is live at once, input and result included

    @staticmethod
    def of(input_bytes: int, steps: tuple[Step, ...]) -> "Memory":
        held = temporary = peak = 0
        for n, step in enumerate(steps, 1):
            live = held + step.output_bytes + step.temporary_bytes
            peak = max(peak, live)
            temporary = max(temporary, live - step.output_bytes if n == len(steps) else live)
            held = step.output_bytes
        return Memory(held, temporary, input_bytes + peak)


@dataclass(frozen=True, slots=True)
class Path:
    """What `reshard` returns and `redistribute` runs. Bytes are the worst device's.

    The gradient of a pending sum is the same for every term, so the way back joins the two ends with their
    pending sums dropped. `backward_steps` is None if there is no way back: the path is forward-only, or an
    end has a pending prod, max or min.
    """

    shape: tuple[int, ...]
    dtype: str
    mesh: Mesh
    source: Layout
    target: Layout
    steps: tuple[Step, ...]
    backward_steps: tuple[Step, ...] | None
    source_bytes: int
    received_bytes: int
    backward_received_bytes: int

    @property
    def layouts(self) -> tuple[Layout, ...]:
        """Every layout on the way, both ends included."""
        return (self.source, *(step.layout for step in self.steps))

    @property
    def forward_seconds(self) -> float:
        return sum((step.seconds for step in self.steps), 0.0)

    @property
    def backward_seconds(self) -> float:
        return sum((step.seconds for step in self.backward_steps or ()), 0.0)

    @property
    def total_seconds(self) -> float:
        return self.forward_seconds + self.backward_seconds

    @property
    def peak_bytes(self) -> int:
        """The largest shard on the way forward. `forward_memory` counts all that is live."""
        return max([self.source_bytes, *(step.output_bytes for step in self.steps)])

    @property
    def forward_memory(self) -> Memory:
        return Memory.of(self.source_bytes, self.steps)

    @property
    def backward_memory(self) -> Memory | None:
        result_bytes = self.steps[-1].output_bytes if self.steps else self.source_bytes
        return None if self.backward_steps is None else Memory.of(result_bytes, self.backward_steps)

    def to_dict(self) -> dict[str, Any]:
        back, back_memory = self.backward_steps, self.backward_memory
        return {
            "shape": list(self.shape),
            "dtype": self.dtype,
            "mesh": list(self.mesh.shape),
            "source": str(self.source),
            "target": str(self.target),
            "steps": [step.to_dict() for step in self.steps],
            "backward_steps": None if back is None else [step.to_dict() for step in back],
            "forward_seconds": self.forward_seconds,
            "backward_seconds": self.backward_seconds,
            "total_seconds": self.total_seconds,
            "received_bytes": self.received_bytes,
            "backward_received_bytes": self.backward_received_bytes,
            "peak_bytes": self.peak_bytes,
            "memory": {
                "forward": asdict(self.forward_memory),
                "backward": back_memory and asdict(back_memory),
            },
        }
