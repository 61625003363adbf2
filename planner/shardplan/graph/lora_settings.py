"""What `--lora` says: the settings of peft's LoraConfig that change a model's graph."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardplan.errors import InputError, suggestion

ALL_LINEAR = "all-linear"
MAX_RANK = 4096
MAX_NAMES = 10_000
_KEYS = ("r", "alpha", "dropout", "targets", "save")
_PEFT_KEYS = {
    "rank": "r",
    "lora_alpha": "alpha",
    "lora_dropout": "dropout",
    "target_modules": "targets",
    "modules_to_save": "save",
}
_EXAMPLE = "such as r=16,targets=all-linear"


@dataclass(frozen=True)
class Lora:
    r: int = 8
    alpha: float | None = None
    """It changes no cost, so a plan that leaves it out takes the model's."""
    dropout: float = 0.0
    targets: tuple[str, ...] = (ALL_LINEAR,)
    save: tuple[str, ...] = ()
    """Modules of which a copy is trained in full."""

    @property
    def scale(self) -> float:
        """With no alpha, not 1: a product by 1 would be dropped from the graph, and could not be changed."""
        return 2.0 if self.alpha is None else self.alpha / self.r

    def for_peft(self) -> dict[str, Any]:
        """The arguments of its `LoraConfig`."""
        return {
            "r": self.r,
            "lora_alpha": self.scale * self.r,
            "lora_dropout": self.dropout,
            "target_modules": ALL_LINEAR if self.targets == (ALL_LINEAR,) else list(self.targets),
            "modules_to_save": list(self.save) or None,
        }

    def __str__(self) -> str:
        alpha, dropout = (str(float(n)).removesuffix(".0") if n else "" for n in (self.alpha, self.dropout))
        values = self.r, alpha, dropout, "+".join(self.targets), "+".join(self.save)
        return ",".join(f"{key}={value}" for key, value in zip(_KEYS, values, strict=True) if value)

    @staticmethod
    def read(given: Any) -> "Lora":
        """From text or a dict, with our keys or peft's."""
        if not isinstance(given, str | Mapping):
            raise InputError(f"LoRA's settings are a dict, or text {_EXAMPLE}.")
        values: dict[str, Any] = {}
        for written, value in _pairs(given) if isinstance(given, str) else given.items():
            key = str(written).strip().lower().replace("-", "_")
            key = _PEFT_KEYS.get(key, key)
            if key not in _KEYS:
                raise InputError(
                    f"LoRA has no setting '{str(written)[:80]}'.{suggestion(key[:80], _KEYS)} It takes "
                    f"{', '.join(_KEYS)}; for anything else, capture the model that peft makes."
                )
            if key in values:
                raise InputError(f"LoRA's {key} is given twice.")
            if value is not None:
                values[key] = _names(key, value) if key in ("targets", "save") else _number(key, value)
        return Lora(**values)


def _pairs(text: str) -> list[tuple[str, str]]:
    """A word with no key goes on with the list before it, as in `targets=q_proj,v_proj`."""
    pairs: list[tuple[str, str]] = []
    for word in re.split(r"[,;\s]+", "=".join(part.strip() for part in text.split("="))):
        key, equals, value = word.partition("=")
        if equals:
            pairs.append((key, value))
        elif word and pairs:
            pairs[-1] = pairs[-1][0], f"{pairs[-1][1]},{word}"
        elif word:
            raise InputError(f"LoRA's settings are KEY=VALUE, {_EXAMPLE}, not '{word[:80]}'.")
    if not pairs:
        raise InputError(f"Give LoRA's settings, {_EXAMPLE}.")
    return pairs


def _number(key: str, value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    fits, wanted = {
        "r": (1 <= number <= MAX_RANK and number % 1 == 0, f"a whole number from 1 to {MAX_RANK}"),
        "alpha": (0 < number <= 1e9, "a number above 0"),
        "dropout": (0 <= number < 1, "a number of at least 0 and below 1"),
    }[key]
    if not fits:
        raise InputError(f"LoRA's {key} must be {wanted}, not '{str(value)[:80]}'.")
    return int(number) if key == "r" else number


def _names(key: str, value: Any) -> tuple[str, ...]:
    listed = value if isinstance(value, list | tuple | set | frozenset) else re.split(r"[,+|]", str(value))
    names = sorted({str(name).strip(" []'\"") for name in listed} - {""})
    if key == "targets" and [name.lower().replace("_", "-") for name in names] == [ALL_LINEAR]:
        return (ALL_LINEAR,)
    odd = next((name for name in names if not re.fullmatch(r"[\w.]{1,500}", name)), None)
    if odd or len(names) > MAX_NAMES or (key == "targets" and not names):
        alone = f", or {ALL_LINEAR} alone" * (key == "targets")
        raise InputError(
            f"LoRA's {key} must be names of modules, as in q_proj+v_proj{alone}, not '{str(odd or value)[:80]}'."
        )
    return tuple(names)
