"""Recipes: the usual ways to shard, as degrees."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from shardplan.errors import InputError, suggestion
from shardplan.sharding.roles import AxisRole

DEGREES = ("pp", "replicate", "shard", "cp", "ulysses", "tp")
"""They multiply to the number of devices. `ep` is a part of the data degrees."""
ROLES = tuple(role for role in AxisRole if role not in (AxisRole.DATA, AxisRole.MODEL))
"""The roles of a recipe's axes, from the outermost to the nearest."""
_PLAIN_ROLES: dict[str, AxisRole] = {
    AxisRole.REPLICATE_EP: AxisRole.REPLICATE,
    AxisRole.SHARD_EP: AxisRole.SHARD,
}
_ALIASES = {"dp": "replicate", "ddp": "replicate", "fsdp": "shard"}


@dataclass(frozen=True, slots=True)
class Recipe:
    replicate: int = 1
    shard: int = 1
    zero: int = 3
    tp: int = 1
    sp: int = 0
    cp: int = 1
    ulysses: int = 1
    ep: int = 1
    pp: int = 1

    @property
    def axes(self) -> tuple[tuple[AxisRole, int], ...]:
        """The role and size of each axis of the recipe's own mesh. `ep` takes the nearest data ranks."""
        sizes = {key: getattr(self, key) for key in DEGREES}
        sizes[AxisRole.SHARD_EP] = math.gcd(self.ep, self.shard)
        sizes[AxisRole.REPLICATE_EP] = math.gcd(self.ep // sizes[AxisRole.SHARD_EP], self.replicate)
        for expert, plain in _PLAIN_ROLES.items():
            sizes[plain] //= sizes[expert]
        found = tuple((role, sizes[role]) for role in ROLES if sizes[role] > 1)
        return found if self.devices > self.pp else (*found, (AxisRole.REPLICATE, 1))

    @property
    def devices(self) -> int:
        return math.prod(getattr(self, key) for key in DEGREES)

    def to_dict(self) -> dict[str, int]:
        """`ep` and `pp` are left out where they are 1."""
        return {key: value for key, value in asdict(self).items() if key not in ("ep", "pp") or value > 1}

    def __str__(self) -> str:
        usual = asdict(Recipe())
        return spell({key: value for key, value in asdict(self).items() if value != usual[key]})


def degrees_of(roles: Sequence[str], shape: Sequence[int]) -> dict[str, int]:
    """For each degree that some axis adds to, the product of those axes' sizes."""
    degrees: dict[str, int] = {}
    for role, size in zip(roles, shape, strict=True):
        for key in (_PLAIN_ROLES[role], "ep") if role in _PLAIN_ROLES else (role,):
            degrees[str(key)] = degrees.get(key, 1) * size
    return degrees


def spell(degrees: Mapping[str, int]) -> str:
    return ",".join(f"{key}={value}" for key, value in degrees.items()) or "replicate=1"


def parse_recipe(given: Any) -> dict[str, int]:
    """The keys given in `shard=8,tp=8`, or in a dict."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    elif isinstance(given, str):
        parts = re.split(r"[,;\s]+", "=".join(map(str.strip, given.split("="))))
        pairs = [part.partition("=")[::2] for part in parts if part]
    else:
        raise InputError("A recipe is text such as 'shard=8,tp=8', or a dict of degrees.")
    keys = [field.name for field in fields(Recipe)]
    degrees: dict[str, int] = {}
    for name, text in pairs:
        key = str(name).lower()
        if key not in keys:
            hint = f" Did you mean '{_ALIASES[key]}'?" if key in _ALIASES else suggestion(key, keys)
            raise InputError(
                f"The recipe has the unknown key '{name}'.{hint} Its keys are {', '.join(keys)}."
            )
        low, high = {"zero": (1, 3), "sp": (0, 1)}.get(key, (1, 10**6))
        number = int(text) if isinstance(text, int) or re.fullmatch(r"[0-9]{1,9}", str(text)) else -1
        if not low <= number <= high:
            raise InputError(
                f"In the recipe, {key} must be a whole number from {low} to {high:,}, not '{text}'."
            )
        if degrees.setdefault(key, number) != number:
            raise InputError(f"The recipe gives {key} twice.")
    return {key: degrees[key] for key in keys if key in degrees}


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def factorings(number: int, count: int) -> Iterator[tuple[int, ...]]:
    """Every way to write `number` as a product of `count` whole numbers, in order."""
    if count == 0:
        yield from [()] * (number == 1)
        return
    for first in divisors(number):
        yield from ((first, *rest) for rest in factorings(number // first, count - 1))
