"""Where a model's untrained tensors came from, and whether they still hold those values."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan.compat.distributed import local_shard
from shardplan.runtime.comm.together import gathered
from shardplan.runtime.parameters.checksums import checksum, total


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
        self._first = {name: self._own(name, t) for name, t in state().items() if not t.requires_grad}

    def changed(self) -> set[str]:
        """A collective: returns the tensors that are or were trainable, or that have been written to."""
        mine = {
            name
            for name, tensor in self._state().items()
            if tensor.requires_grad or name not in self._first or self._own(name, tensor) != self._first[name]
        }
        return mine.union(*gathered(mine))

    def restored(self, names: Collection[str], changed: Collection[str]) -> None:
        """Notes that these tensors now come from a save, whose run had `changed` some of them."""
        state = self._state()
        for name in names:
            self.sources.pop(name, None)
            self._first.pop(name, None)
            if name in state and name not in changed and not state[name].requires_grad:
                self._first[name] = self._own(name, state[name])

    def fingerprints(self, names: Collection[str]) -> dict[str, dict[str, int]]:
        """A collective: returns the whole tensors' checksums, in their own type and in bfloat16."""
        state, mine = self._state(), {}
        for name in state.keys() & set(names):
            tensor = state[name]
            dtypes = {tensor.dtype, torch.bfloat16} if tensor.is_floating_point() else {tensor.dtype}
            mine[name] = {str(d): (tuple(self._starts[name]), self._own(name, tensor, d)) for d in dtypes}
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

    def _own(self, name: str, tensor: Tensor, dtype: torch.dtype | None = None) -> int:
        local = local_shard(tensor)
        return checksum(local.detach(), self._starts.get(name, [0] * local.dim()), dtype or local.dtype)
