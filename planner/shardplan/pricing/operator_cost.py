"""What one operator costs under one strategy, with the collectives inside it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from shardplan.cluster import Mesh
from shardplan.costs.collective_time import collective_seconds
from shardplan.costs.dispatch_time import Dispatcher

COLLECTIVE_CALLS = 2
"""The host's time to start a collective, in kernels: it also makes a buffer, and orders two streams."""


class ExtraBytes(NamedTuple):
    """What the runtime's kernel for an operator takes beyond the operator's row."""

    stash: int = 0
    forward_workspace: int = 0
    backward_workspace: int = 0


@dataclass(frozen=True, slots=True)
class PricedCollective:
    kind: str
    axes: tuple[int, ...]
    nbytes: int
    seconds: float
    hidden_seconds: float = 0.0
    """The part of those for which compute does not wait."""

    @classmethod
    def on(cls, mesh: Mesh, kind: str, axes: tuple[int, ...], nbytes: int) -> Self:
        return cls(kind, axes, nbytes, collective_seconds(mesh, kind, axes, float(nbytes)))


def beside(
    collectives: Sequence[PricedCollective], compute_seconds: float, mesh: Mesh
) -> list[PricedCollective]:
    """The same collectives, run one after another beside so much compute, which they slow."""
    speed, found = 1 - mesh.cluster.device.overlap_slowdown, []
    for each in collectives:
        found.append(replace(each, hidden_seconds=min(each.seconds * speed, compute_seconds)))
        compute_seconds -= found[-1].hidden_seconds
    return found


class HostSync(NamedTuple):
    """The host waits inside an operator for a result of the device, and so loses its lead."""

    earlier_seconds: float
    """The part of the operator's host time that comes first."""
    later_collectives: int
    """How many of the operator's collectives come afterwards."""
    idle_seconds: float
    """The device's wait from then until the first long kernel is issued, which is part of the host's time."""


@dataclass(frozen=True, slots=True)
class OperatorCost:
    """On the fullest device, for one micro-batch."""

    forward_seconds: float
    backward_seconds: float
    forward_collectives: tuple[PricedCollective, ...]
    backward_collectives: tuple[PricedCollective, ...]
    output_bytes: int
    stash_bytes: int
    workspace_bytes: int
    gradient_bytes: tuple[int | None, ...]
    """What backward allocates for each operand: None for no gradient, 0 for a view of the result's."""
    forward_host_seconds: float = 0.0
    backward_host_seconds: float = 0.0
    """The host's time to issue its kernels, which passes while the device runs earlier ones."""
    forward_workspace_bytes: int = 0
    pieces: int = 1
    """The runs of tokens that take turns in an experts operator, so that one travels while another computes."""
    sync: HostSync | None = None
    """In forward."""
    dispatcher: Dispatcher | None = None
    """What takes an experts operator's rows to other devices."""

    def paired(self, share: float) -> Self:
        """Beside another micro-batch, whose like operator hides this share of its collectives while it lasts."""
        seconds, cover = sum(self.comm_seconds), self.forward_seconds + self.backward_seconds
        share = min(share, cover / seconds) if seconds else 0
        there, back = (
            tuple(replace(each, hidden_seconds=share * each.seconds) for each in collectives)
            for collectives in (self.forward_collectives, self.backward_collectives)
        )
        return replace(self, forward_collectives=there, backward_collectives=back)

    @property
    def comm_seconds(self) -> list[float]:
        """The time for which compute waits on its own collectives, forward and backward."""
        both = self.forward_collectives, self.backward_collectives
        return [sum(each.seconds - each.hidden_seconds for each in collectives) for collectives in both]
