"""Recipes: the usual ways to shard, as degrees."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

from shardplan.errors import InputError, suggestion
from shardplan.sharding.roles import DATA_ROLES, EXPERT_ROLES, WITH_EXPERTS, AxisRole

DEGREES = ("pp", "replicate", "shard", "cp", "ulysses", "tp")
"""They multiply to the number of devices. `ep` takes its ranks from among theirs."""
ROLES = tuple(role for role in AxisRole if role not in (AxisRole.DATA, AxisRole.MODEL))
"""The roles of a recipe's axes, from the outermost to the nearest."""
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
    etp: int = 0
    """Megatron's expert tensor parallel size: the `tp` ranks that split each expert's width. 0 if it is not given."""

    @classmethod
    def of_axes(cls, roles: Sequence[AxisRole], shape: Sequence[int], **keys: int) -> Self:
        """The recipe with these axes' degrees. It has an `etp` only if it needs one to split the experts so."""
        sizes, degrees = role_sizes(roles, shape), dict[str, int]()
        for role, size in sizes.items():
            for key in (role.plain.value, "ep") if role in EXPERT_ROLES else (role.value,):
                degrees[key] = degrees.get(key, 1) * size
        recipe = cls(**degrees, **keys)
        return recipe if recipe.has_axes(roles, shape) else replace(recipe, etp=sizes.get(AxisRole.TP, 1))

    @property
    def is_folded(self) -> bool:
        """Whether `ep` takes the nearest ranks of any kind, as in Megatron's parallel folding, or only data ranks."""
        return bool(self.etp or (self.replicate * self.shard) % self.ep)

    @property
    def expert_tp(self) -> int:
        """The ranks that split each expert's width."""
        return self.etp or (self.tp // math.gcd(self.tp, self.ep) if self.is_folded else self.tp)

    @property
    def has_ranks_for_experts(self) -> bool:
        """Whether `ep` finds its ranks, and among them all of `tp` that do not split the experts' width."""
        sizes = dict(self.axes)
        found = math.prod(sizes.get(role, 1) for role in EXPERT_ROLES)
        return found == self.ep and sizes.get(AxisRole.TP, 1) == self.expert_tp

    @property
    def axes(self) -> tuple[tuple[AxisRole, int], ...]:
        """The role and size of each axis of the recipe's own mesh."""
        sizes, left, is_folded = {key: getattr(self, key) for key in DEGREES}, self.ep, self.is_folded
        for plain, role in WITH_EXPERTS.items() if left > 1 else ():
            if is_folded or role in DATA_ROLES:
                free = max(self.tp // self.expert_tp, 1) if plain is AxisRole.TP else sizes[plain]
                sizes[role] = taken = math.gcd(left, free, sizes[plain])
                sizes[plain], left = sizes[plain] // taken, left // taken
        found = tuple((role, sizes[role]) for role in ROLES if sizes.get(role, 1) > 1)
        return found if self.devices > self.pp else (*found, (AxisRole.REPLICATE, 1))

    def has_axes(self, roles: Sequence[AxisRole], shape: Sequence[int]) -> bool:
        """Whether these axes give each role as many ranks as its own do."""
        return role_sizes(roles, shape) == {role: size for role, size in self.axes if size > 1}

    @property
    def devices(self) -> int:
        return math.prod(getattr(self, key) for key in DEGREES)

    def to_dict(self) -> dict[str, int]:
        """`ep` and `pp` are left out where they are 1, and `etp` where it is not given."""
        unsaid = {"ep": 1, "pp": 1, "etp": 0}
        return {key: value for key, value in asdict(self).items() if value != unsaid.get(key)}

    def __str__(self) -> str:
        usual = asdict(Recipe())
        return spell({key: value for key, value in asdict(self).items() if value != usual[key]})


def role_sizes(roles: Sequence[AxisRole], shape: Sequence[int]) -> dict[AxisRole, int]:
    """For each role that has several ranks, the product of its axes' sizes."""
    sizes: dict[AxisRole, int] = {}
    for role, size in zip(roles, shape, strict=True):
        if size > 1:
            sizes[role] = sizes.get(role, 1) * size
    return sizes


def roles_named(names: Sequence[str]) -> list[AxisRole] | None:
    """The roles of a saved plan's axes, if all are a recipe's. Axes with one role are numbered."""
    bare = [name.rstrip("0123456789") for name in names]
    return list(map(AxisRole, bare)) if all(name in ROLES for name in bare) else None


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
