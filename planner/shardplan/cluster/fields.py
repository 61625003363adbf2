"""Devices and levels from the mappings that describe them, with every field checked."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from shardplan.cluster.hardware import (
    COLLECTIVES,
    LINK_EFFICIENCY,
    LINK_KINDS,
    MOST_CROWDING,
    PRECISIONS,
    USUAL_OVERLAP,
    Device,
    Efficiency,
    Level,
    plausible_without_unit,
    usual_efficiency,
)
from shardplan.errors import InputError, suggestion
from shardplan.inputs import units

DEVICE_KEYS: tuple[str, ...] = ("name", "memory", "compute", "memory_bandwidth", "reserve", "launch")
DEVICE_KEYS += ("host", "efficiency", "overlap", "correction", "host_bandwidth", "host_memory")
DEVICE_KEYS += ("multiprocessors", "stragglers")
LEVEL_KEYS = ("name", "size", "bandwidth", "latency", "kind", "efficiency", "crowding", "per_node", "scaling")

_SYNONYMS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp8": "float8", "fp4": "float4"}
_SYNONYMS |= {"reserved": "reserve", "reservedmemory": "reserve", "launchoverhead": "launch"}
_READERS: dict[str, tuple[Callable[[Any, str], float], str]] = {
    "B": (units.parse_bytes, "GiB"),
    "B/s": (units.parse_bandwidth, "GB/s"),
    "FLOP/s": (units.parse_flops, "TFLOP/s"),
    "s": (units.parse_seconds, "us"),
}


def keyed(
    value: object, where: str, known: Collection[str], required: Collection[str] = ()
) -> dict[str, Any]:
    """A mapping under its proper keys, however they were capitalised or hyphenated."""
    if not isinstance(value, Mapping):
        raise InputError(f"Expected keys and values for {where}: {', '.join(known)}.")
    proper = {key.replace("_", ""): key for key in known}
    proper |= {other: key for other, key in _SYNONYMS.items() if key in known}
    fields: dict[str, Any] = {}
    for written, item in value.items():
        key = proper.get(re.sub(r"[\s_-]", "", str(written).lower()))
        if key is None:
            hint = suggestion(str(written), known)
            if str(written)[:1].isdigit():
                hint = " Inside { }, a comma ends the value; write numbers without commas."
            elif ":" in str(written):
                hint = " YAML needs a space after each colon."
            raise InputError(
                f"Unknown key '{str(written)[:60]}' in {where}.{hint} The keys are {', '.join(known)}."
            )
        if key in fields:
            raise InputError(f"The key '{key}' is given twice in {where}. Remove one.")
        fields[key] = item
    # A key left blank is more likely unfinished than a wish for the default.
    missing = [key for key in known if fields.get(key) is None and (key in required or key in fields)]
    if missing:
        raise InputError(f"No value for {' or '.join(map(repr, missing))} in {where}. Add it.")
    return fields


def device_from(value: object, where: str) -> Device:
    fields = keyed(value, where, DEVICE_KEYS, required=("memory", "compute", "memory_bandwidth"))
    memory = int(_amount(fields["memory"], "B", f"the memory of {where}"))
    reserve = int(_amount(fields.get("reserve", 0), "B", f"the reserve of {where}", zero=True))
    if reserve >= memory:
        raise InputError(
            f"The reserve of {where}, {units.format_bytes(reserve)}, leaves none of its "
            f"{units.format_bytes(memory)} of memory. State a smaller reserve."
        )
    peaks = _peaks(fields["compute"], f"the compute of {where}")
    usual = usual_efficiency(peaks[PRECISIONS.index("bfloat16")])
    return Device(
        name=_name(fields.get("name", "custom"), where),
        memory_bytes=memory,
        reserve_bytes=reserve,
        launch_seconds=_amount(fields.get("launch", 0), "s", f"the launch time of {where}", zero=True),
        memory_bytes_per_second=_amount(
            fields["memory_bandwidth"], "B/s", f"the memory bandwidth of {where}"
        ),
        flops=peaks,
        efficiency=efficiency_from(fields.get("efficiency", {}), where, usual),
        host_seconds=_amount(fields.get("host", 0), "s", f"the host time of {where}", zero=True),
        stragglers=_ratio(fields.get("stragglers", 0), f"'stragglers' in {where}", 0, 1),
        overlap_slowdown=_ratio(fields.get("overlap", USUAL_OVERLAP), f"the overlap of {where}", 0, 1),
        correction=_ratio(fields.get("correction", 1), f"the correction of {where}", 0.01, 100),
        host_bytes_per_second=_amount(
            fields.get("host_bandwidth", 0), "B/s", f"the host bandwidth of {where}", zero=True
        ),
        host_memory_bytes=int(
            _amount(fields.get("host_memory", 0), "B", f"the host memory of {where}", zero=True)
        ),
        multiprocessors=units.parse_count(
            fields.get("multiprocessors", 0), f"the multiprocessors of {where}"
        ),
    )


def efficiency_from(value: object, where: str, usual: Efficiency) -> Efficiency:
    """One number stands for products, attention and memory alike, whatever their shapes."""
    what = f"the efficiency of {where}"
    if not isinstance(value, Mapping):
        share = _ratio(value, what, 0.001, 1)
        limits = {"flash_attention": usual.flash_attention, "widest_head": usual.widest_head}
        return Efficiency(share, share, share, share, 1, 1, 1, 0, 0, **limits)
    shares, stated = usual._asdict(), keyed(value, what, Efficiency._fields)
    for key, item in stated.items():
        least = 0 if key.endswith(("traffic", "startup", "tail")) else 0.001
        most = 10_000 if key.endswith(("startup", "head")) else 4
        shares[key] = _ratio(item, f"the value of '{key}' in {what}", least, most)
    efficiency = Efficiency(**shares)
    is_implied = "attention" in stated and "tuned_attention" not in stated
    return efficiency.with_tuned_as(usual) if is_implied else efficiency


def level_from(value: object, where: str, default_name: str, usual: Sequence[Level] = ()) -> Level:
    """`usual` is a preset's network, after its node if the level is the innermost."""
    fields = keyed(value, where, LEVEL_KEYS, required=("size", "bandwidth"))
    size = units.parse_count(fields["size"], f"the size of {where}")
    if size < 1:
        raise InputError(f"The size of {where} is 0. It must be at least 1.")
    bandwidth = _amount(fields["bandwidth"], "B/s", f"the bandwidth of {where}")
    name = _name(fields.get("name", default_name), where)
    if "kind" in fields:
        kind = str(fields["kind"]).strip().lower()
        if kind not in LINK_KINDS:
            raise InputError(
                f"The kind of {where} is '{kind[:60]}'.{suggestion(kind[:60], LINK_KINDS)} "
                f"The kinds are {', '.join(LINK_KINDS)}."
            )
        like = next((level for level in usual if level.kind == kind), None)
    else:
        like = next((level for level in usual[:-1] if _may_be_node(level, name, bandwidth)), None)
        like = like or (usual[-1] if usual else None)
        kind = like.kind if like else "network"
    shares = like.efficiency if like else (LINK_EFFICIENCY,) * len(COLLECTIVES)
    crowding = fields.get("crowding", like.crowding if like and "scaling" not in fields else 0)
    # Links as fast as a preset's NVLink domain join nodes of the preset's size.
    usual_node = like.per_node if like and size % (like.per_node or 1) == 0 else 0
    per_node = units.parse_count(fields.get("per_node", usual_node), f"'per_node' in {where}")
    if 0 < per_node < size and size % per_node:
        raise InputError(
            f"The {size} devices of {where} do not fill nodes of {per_node}. Change one of the two."
        )
    return Level(
        name=name,
        size=size,
        bytes_per_second=bandwidth,
        latency_seconds=_amount(fields.get("latency", 0), "s", f"the latency of {where}", zero=True),
        kind=kind,
        efficiency=_link_shares(fields.get("efficiency", {}), f"the efficiency of {where}", shares),
        crowding=_ratio(crowding, f"the crowding of {where}", 0, MOST_CROWDING),
        per_node=per_node,
        scaling=_scaling(fields.get("scaling", {}), f"the scaling of {where}"),
    )


def _may_be_node(node: Level, name: str, bandwidth: float) -> bool:
    """PCIe and direct links do worse than a network of their bandwidth, so a low one must not turn them into that."""
    if node.kind in ("pcie", "direct"):
        return name.lower() != "nodes"
    return node.bytes_per_second <= 2 * bandwidth


def _scaling(value: object, what: str) -> tuple[tuple[int, float], ...]:
    if not isinstance(value, Mapping) or len(value) > 64:
        raise InputError(
            f"T{what[1:]} must give up to 64 sizes of group each a share of the bandwidth, like {{4: 90%, 16: 50%}}."
        )
    shares = {
        units.parse_count(size, f"a size in {what}"): _ratio(
            share, f"the share for {size} in {what}", 0.001, 1
        )
        for size, share in value.items()
    }
    if len(shares) < len(value) or min(shares, default=2) < 2:
        raise InputError(f"The sizes in {what} must be 2 or more, and all differ.")
    return tuple(sorted(shares.items()))


def _link_shares(value: object, what: str, usual: tuple[float, ...]) -> tuple[float, ...]:
    if not isinstance(value, Mapping):
        return (_ratio(value, what, 0.001, 4),) * len(COLLECTIVES)
    shares = dict(zip(COLLECTIVES, usual, strict=True)) | keyed(value, what, COLLECTIVES)
    return tuple(_ratio(share, what, 0.001, 4) for share in shares.values())


def _ratio(value: object, what: str, least: float, most: float) -> float:
    ratio = units.parse_ratio(value, what)
    if not least <= ratio <= most:
        raise InputError(f"T{what[1:]} is {value}. It must be from {least} to {most}, like 0.8 or 80%.")
    return ratio


def _peaks(value: object, what: str) -> tuple[float, ...]:
    if not isinstance(value, Mapping):
        return (_amount(value, "FLOP/s", what),) * len(PRECISIONS)
    given = keyed(value, what, PRECISIONS, required=("float32",))
    peaks = {name: _amount(item, "FLOP/s", f"{what} in {name}") for name, item in given.items()}
    half = peaks.get("bfloat16", peaks.get("float16", peaks["float32"]))
    peaks.setdefault("float4", peaks.get("float8", half))
    return tuple(peaks.get(name, half) for name in PRECISIONS)


def _amount(value: object, unit: str, what: str, *, zero: bool = False) -> float:
    read, usual = _READERS[unit]
    amount = read(value, what)
    subject = f"T{what[1:]} is {value}"
    if not zero and amount < 1:
        raise InputError(f"{subject}. It must be at least 1 {unit}.")
    if not units.has_unit(value) and not plausible_without_unit(amount, unit):
        raise InputError(
            f"{subject}, which without a unit means {value} {unit}. Add one, as in '{value} {usual}'."
        )
    return amount


def _name(value: object, where: str) -> str:
    name = str(value).strip() if isinstance(value, str | int) else ""
    if not 0 < len(name) <= 64 or re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", name):
        raise InputError(f"The name of {where} must be one line of 1 to 64 characters.")
    return name
