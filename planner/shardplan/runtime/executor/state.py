"""What a step is given, which is the model's tensors on this rank, and what its micro-batches share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from shardplan.resharding import Layout
from shardplan.runtime.executor.sparse_rows import SparseRows
from shardplan.runtime.ops.local_opaque import Calls


@dataclass(frozen=True)
class State:
    """A model's tensors on this rank, by name. With stages, it needs only its own stage's shards."""

    shards: Mapping[str, Tensor]
    buffers: Mapping[str, Tensor]
    deliver: Callable[[str, Tensor], None]
    """Takes a parameter's finished gradient, in the master's layout and type."""
    seed: tuple[int, ...]
    calls: Calls | None = None
    """What the opaque nodes run. Without these, they only take up their memory."""
    numbers: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """By node, the attributes that differ in this call."""
    used: Callable[[str], None] = lambda name: None
    """Hears of the weights to which an opaque call gives a gradient."""
    done: Callable[[], None] = lambda: None
    """To be called once all gradients are delivered."""
    filled: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For each tower's symbol and each sample, how many slots are in use."""


@dataclass(frozen=True)
class StepState:
    """What the micro-batches of one step share. Its tensors are by parameter and layout."""

    model: State
    kept: dict[tuple[str, Layout], Tensor] = field(default_factory=dict)
    """The gathered copies that last for the step."""
    sums: dict[tuple[str, Layout], Tensor] = field(default_factory=dict)
    """The gradients so far."""
    rows: dict[str, SparseRows] = field(default_factory=dict)
    """By table, its sparse gradient so far."""
