"""An all-to-all of a matrix's rows that runs while its rank computes."""

import torch.distributed as dist
from torch import Tensor

from shardplan.runtime.comm.collectives import start_all_to_all
from shardplan.runtime.comm.groups import Collective, Groups


class RowExchange:
    """Each member gives and gets any number of rows. They must not change until `wait` returns."""

    def __init__(
        self,
        rows: Tensor,
        leaving: list[int],
        arriving: list[int],
        axes: tuple[int, ...],
        groups: Groups,
        kind: str = "all_to_all",
    ) -> None:
        """`kind` is its name in the logs of collectives."""
        group, width = groups.group(axes), rows.shape[1]
        inbox, outbox = rows.new_empty(sum(arriving), width), rows.reshape(-1)
        incoming, outgoing = ([count * width for count in counts] for counts in (arriving, leaving))
        work = start_all_to_all(inbox.view(-1), outbox, incoming, outgoing, group)
        self._under_way = [(work, inbox, outbox)]
        size, foreign = max(inbox.numel(), rows.numel()), inbox.numel() - incoming[dist.get_rank(group)]
        for log in groups.logs:
            log.append(Collective(kind, axes, size * rows.itemsize, foreign * rows.itemsize))

    def wait(self) -> Tensor:
        """Returns the rows that arrived, once, and lets go of both buffers."""
        work, inbox, _ = self._under_way.pop()
        work.wait()
        return inbox
