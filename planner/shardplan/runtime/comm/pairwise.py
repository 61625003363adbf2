"""An all-to-all on gloo as sends and receives, which keeps a link busy in both directions.

Gloo sends nothing until the receiver has said that it is ready. Its own all-to-all starts a send before it says
so, and a rank that comes late then queues that word behind its data: the directions take turns, and a slow link
takes twice as long. Here every receive is posted first.
"""

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

_TAG = 0x5A4D  # apart from the user's own sends, which are tagged 0 unless they say otherwise


class Exchange:
    """`leaving` has a flat tensor for each member, and `arriving` the lengths of theirs in `inbox`."""

    def __init__(
        self, inbox: Tensor, arriving: Sequence[int], leaving: Sequence[Tensor], group: dist.ProcessGroup
    ) -> None:
        own, parts = dist.get_rank(group), inbox.split(list(arriving))
        others = [(own + step) % len(parts) for step in range(1, len(parts))]
        works = [dist.irecv(parts[n], group=group, tag=_TAG, group_src=n) for n in others if len(parts[n])]
        works += [
            dist.isend(leaving[n], group=group, tag=_TAG, group_dst=n) for n in others if len(leaving[n])
        ]
        self._works = [work for work in works if work]
        parts[own].copy_(leaving[own])
        _UNDER_WAY.add(self)

    def wait(self) -> None:
        while self._works:
            self._works.pop().wait()
        _UNDER_WAY.discard(self)


# Dropping a receive that has yet to end would block its connection for good, as after an error in a pass.
_UNDER_WAY: set[Exchange] = set()
