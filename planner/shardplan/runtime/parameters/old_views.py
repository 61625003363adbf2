"""A view of a parameter that outlives `parallelize` or a call is a copy. Reading it once it is stale is refused."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardplan.errors import InputError
from shardplan.runtime.parameters.checksums import shard_checksum


class OldViewError(InputError):
    """The model read a stale view. Running the call eagerly would not help, so it is not tried."""


class OldViews:
    def __init__(self, parameters: Mapping[str, Any]) -> None:
        """Notes the parameters' memory, so it must be made before they are sharded."""
        self._parameters = parameters
        real = {name: p for name, p in parameters.items() if p.numel() and not p.is_meta}
        self._copies = WeakIdKeyDictionary({p.untyped_storage(): (name, None) for name, p in real.items()})

    def add(self, name: str, memory: Any) -> None:
        """Notes the storage of a view that the model's Python still holds after a call."""
        self._copies[memory] = name, shard_checksum(self._parameters[name])

    def refuse(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self._copies else ():
            if type(tensor) is Tensor and not tensor.is_sparse and tensor.untyped_storage() in self._copies:
                name, then = self._copies[tensor.untyped_storage()]
                if then != shard_checksum(self._parameters[name]):
                    when = "before parallelize" if then is None else "in an earlier call"
                    raise OldViewError(
                        f"The model reads a view of '{name}' that was made {when}, and so no longer follows it. "
                        "Make the view in each forward, or clone it."
                    )
