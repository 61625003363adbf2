"""A router's choice jumps where two scores tie, so rounding alone can send a token to another expert.

The reference's choices are therefore recorded with their scores. A rank whose own scores for a token agree with
recorded ones takes their choice. Scores that are wrong agree with none, and what follows from them still differs.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardplan.compat.dispatch import TorchDispatchMode, named_arguments, schema_of

Choices = Mapping[str, tuple[Tensor, Tensor]]
"""For each kind of ranking: a row of scores for each token, and the places that were chosen in it."""

_aten = torch.ops.aten
_LARGEST = {
    **dict.fromkeys((_aten.max.dim, _aten.argmax.default), True),
    **dict.fromkeys((_aten.min.dim, _aten.argmin.default), False),
}
_RANKINGS = {_aten.topk.default, _aten.sort.default, _aten.sort.stable, *_LARGEST}
_MASKED = -1e30
_ROWS_AT_ONCE = 256


class _Rankings(TorchDispatchMode):
    """Passes each ranking through `settle`. As a dispatch mode, it also sees those that backward runs again."""

    def settle(self, kind: str, scores: Tensor, places: Tensor) -> Tensor:
        raise NotImplementedError

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in _RANKINGS or not args[0].is_floating_point() or args[0].numel() < 2:
            return result
        given = {parameter.name: parameter.default_value for parameter in schema_of(function).arguments}
        given |= named_arguments(function, args, kwargs)
        scores, dim, found = args[0], given["dim"], result if isinstance(result, Tensor) else result[1]
        if dim is None or not found.numel():
            return result
        places = (found if found.dim() == scores.dim() else found.unsqueeze(dim)).movedim(dim, -1)
        width, count = scores.shape[dim], places.shape[-1]
        largest = _LARGEST.get(function, given.get("largest") or given.get("descending"))
        settled = self.settle(
            f"{count} {'largest' if largest else 'smallest'} of {width}",
            scores.movedim(dim, -1).reshape(-1, width).float().nan_to_num(neginf=_MASKED).cpu(),
            places.reshape(-1, count).cpu(),
        )
        places = settled.to(scores.device).view(places.shape).movedim(-1, dim)
        found.copy_(places.reshape(found.shape))
        if not isinstance(result, Tensor):
            result[0].copy_(scores.gather(dim, places).reshape(found.shape))
        return result


class Recording(_Rankings):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._seen: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def settle(self, kind: str, scores: Tensor, places: Tensor) -> Tensor:
        self._seen[kind].append((scores, places.clone()))
        return places

    @property
    def choices(self) -> Choices:
        return {
            kind: (torch.cat([scores for scores, _ in seen]), torch.cat([places for _, places in seen]))
            for kind, seen in self._seen.items()
        }


class Following(_Rankings):
    """Takes the recorded choices. Tokens are known by their scores, so no layout or stage has to be traced."""

    def __init__(self, choices: Choices, tolerance: float) -> None:
        """`tolerance` is a share of a token's largest score."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._choices, self._tolerance = choices, tolerance
        self.overruled = 0
        """The number of tokens whose own choice was replaced."""

    def settle(self, kind: str, scores: Tensor, places: Tensor) -> Tensor:
        if kind not in self._choices:
            return places
        known, chosen = self._choices[kind]
        nearest = [torch.cdist(part, known, p=torch.inf).min(1) for part in scores.split(_ROWS_AT_ONCE)]
        distance, row = map(torch.cat, zip(*nearest, strict=True))
        agrees = distance <= self._tolerance * scores.masked_fill(scores <= _MASKED, 0).abs().amax(1)
        settled = torch.where(agrees[:, None], chosen[row], places)
        self.overruled += int((settled.sort().values != places.sort().values).any(1).sum())
        return settled
