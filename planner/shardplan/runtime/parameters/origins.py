"""Where a model's untrained tensors came from, and whether they still hold those values."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardplan.runtime.comm.together import gathered
from shardplan.runtime.parameters.checksums import checksum, total
from shardplan.runtime.weights.tensor_names import persistent_state


class Origins:
    """It goes by values, since a write through `.data` leaves no other trace."""

    def __init__(
        self, model: torch.nn.Module, starts: Mapping[str, Sequence[int]], sources: Mapping[str, int | None]
    ) -> None:
        self._model, self._starts = model, starts
        self.sources = dict(sources)
        """The tensors that `parallelize` can make again: from this seed or, with None, from `weights`."""
        self._first = {n: self._own(n, t) for n, t in persistent_state(model).items() if not t.requires_grad}

    def changed(self) -> set[str]:
        """On every rank: the tensors that are or were trainable, or that have been written to."""
        mine = {
            name
            for name, tensor in persistent_state(self._model).items()
            if tensor.requires_grad or name not in self._first or self._own(name, tensor) != self._first[name]
        }
        return mine.union(*gathered(mine))

    def restored(self, names: Collection[str], changed: Collection[str]) -> None:
        """These tensors now come from a save, whose run had changed some of them."""
        state = persistent_state(self._model)
        for name in names:
            self.sources.pop(name, None)
            self._first.pop(name, None)
            if name in state and name not in changed and not state[name].requires_grad:
                self._first[name] = self._own(name, state[name])

    def fingerprints(self, names: Collection[str]) -> dict[str, dict[str, int]]:
        """On every rank: the whole tensors' checksums, in their own type and in bfloat16."""
        state, mine = persistent_state(self._model), {}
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
        """On every rank. Another plan may round frozen weights, so only the types that both know are compared."""
        found = self.fingerprints(saved)
        shared = {name: found[name].keys() & saved[name].keys() for name in saved}
        return [
            name
            for name, dtypes in shared.items()
            if not dtypes or any(found[name][d] != saved[name][d] for d in dtypes)
        ]

    def _own(self, name: str, tensor: Tensor, dtype: torch.dtype | None = None) -> int:
        local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        return checksum(local.detach(), self._starts.get(name, [0] * local.dim()), dtype or local.dtype)
