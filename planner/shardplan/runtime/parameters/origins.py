"""Where a model's untrained tensors came from, and whether they still hold those values."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan.compat.distributed import local_shard
from shardplan.runtime.comm.together import gathered
from shardplan.runtime.parameters.checksums import checksum, shard_checksum, total


class Origins:
    """Compares checksums of the values, since a write through `.data` leaves no other trace."""

    def __init__(
        self,
        state: Callable[[], Mapping[str, Tensor]],
        starts: Mapping[str, Sequence[int]],
        sources: Mapping[str, int | None],
    ) -> None:
        """`state` gives this stage's tensors, and `starts` where this rank's shards begin."""
        self._state, self._starts = state, starts
        self.sources = dict(sources)
        """The tensors that `parallelize` can make again: from this seed or, with None, from `weights`."""
        self._first = {name: shard_checksum(t) for name, t in state().items() if not t.requires_grad}

    def changed(self) -> set[str]:
        """A collective: returns the tensors that are or were trainable, or that have been written to."""
        state = self._state()
        frozen = [name for name in self._first if name in state and not state[name].requires_grad]
        mine = set(state) - {name for name in frozen if shard_checksum(state[name]) == self._first[name]}
        return mine.union(*gathered(mine))

    def restored(self, names: Collection[str], changed: Collection[str]) -> None:
        """Notes that these tensors now come from a save, whose run had `changed` some of them."""
        state = self._state()
        for name in names:
            self.sources.pop(name, None)
            self._first.pop(name, None)
            if name in state and name not in changed and not state[name].requires_grad:
                self._first[name] = shard_checksum(state[name])

    def fingerprints(self, names: Collection[str]) -> dict[str, dict[str, int]]:
        """A collective: returns the whole tensors' checksums, in their own type and in bfloat16."""
        state, mine = self._state(), {}
        for name in state.keys() & set(names):
            shard, starts = local_shard(state[name]).detach(), tuple(self._starts[name])
            dtypes = {shard.dtype, torch.bfloat16} if shard.is_floating_point() else {shard.dtype}
            mine[name] = {str(dtype): (starts, checksum(shard, starts, dtype)) for dtype in dtypes}
        ranks = gathered(mine)
        held = {name: [rank[name] for rank in ranks if name in rank] for name in names}
        return {  # the set counts a shard once, however many ranks hold it
            name: {d: total(part for _, part in {shard[d] for shard in shards}) for d in shards[0]}
            for name, shards in held.items()
        }

    def differing(self, saved: Mapping[str, Mapping[str, Any]]) -> list[str]:
        """A collective: returns those with other checksums. Only types that both know count, as a plan may round."""
        found = self.fingerprints(saved)
        shared = {name: found[name].keys() & saved[name].keys() for name in saved}
        return [
            name
            for name, dtypes in shared.items()
            if not dtypes or any(found[name][d] != saved[name][d] for d in dtypes)
        ]
