"""Reads the tables that nccl-tests print.

Most name neither their collective nor their ranks. Both follow from the columns, by the formulas in the
sources of NVIDIA/nccl-tests at a0b82b2: size over count is 1 or the ranks, and busbw over algbw is (n - 1) / n,
or twice that for an all-reduce. Before its commit ec1b5e2, of June 2020, all-gather and reduce-scatter printed busbw
under algbw too.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import groupby
from typing import NamedTuple

from shardplan.calibration.parsers.pasted import Log, LogLine
from shardplan.cluster import MAX_DEVICES

MAX_ROWS = 20_000

_ITEMSIZE = {"half": 2, "bfloat16": 2, "float": 4, "double": 8, "f8e4m3": 1, "f8e5m2": 1}
_ITEMSIZE |= {f"{sign}int{bits}": bits // 8 for sign in ("", "u") for bits in (8, 32, 64)}
_PROGRAMS = {"alltoall": "all_to_all", "sendrecv": "permute", "hypercube": None, "alltoallv": None}
_PROGRAMS |= {kind: kind for kind in ("all_reduce", "all_gather", "reduce_scatter")}

_ROW = re.compile(rf"(?<!\S)(\d{{1,15}})\s+(\d{{1,15}})\s+({'|'.join(_ITEMSIZE)})\b(.*)", re.IGNORECASE)
_LIKE_A_ROW = re.compile(r"\s*\d\S*\s+\d\S*\s+(?:[a-z]\w*\s+[a-z]+\s+-?\d|.*\b(?:float|half|bfloat16)\b)")
_NUMBER = re.compile(r"\d{1,15}(?:[.,]\d{1,9})?(?:e[+-]\d\d)?")
_HEADER = re.compile(r"\bsize\s+count\s+type\b", re.IGNORECASE)
_PROGRAM = re.compile(rf"\b({'|'.join(_PROGRAMS)})_perf")
_DEVICE = re.compile(
    r"Rank\s+(\d{1,9})\s+(?:Group\s+(\d+)\s+)?Pid\s+\d+\s+on\s+(\S+)\s+device\s+\d+\s+\[([^]]*)\]\s*(.*)"
)
_DEBUG = re.compile(r"(?<!\S)\S+:\d+:\d+ \[\d+\] (?:\S+ )?NCCL (?:INFO|WARN|TRACE)")
_FAILURE = re.compile(r"Test (?:NCCL |CUDA )?failure|Out of bounds values\s*:\s*[1-9]")
_UNUSED = "no plan uses this table's collective. Run all_reduce_perf, all_gather_perf or reduce_scatter_perf."


@dataclass(frozen=True, slots=True)
class Table:
    """One run of one collective."""

    line: LogLine
    kind: str
    ranks: range
    """All that suit the columns, which are too coarse to tell large counts apart."""
    per_node: int | None
    device: str | None
    times: tuple[tuple[int, float], ...]
    """Bytes and seconds, out of place."""


class _Printed(NamedTuple):
    """A number, and how far rounding may have moved it."""

    value: float
    slack: float


class _TimedRow(NamedTuple):
    line: LogLine
    nbytes: int
    parts: int
    reduces: bool
    rooted: bool
    checked_in_place: bool | None
    """None if nothing was checked. Only sendrecv and alltoall check one half and not the other."""
    microseconds: float
    bus_ratio: tuple[float, float]


class _Device(NamedTuple):
    line: LogLine
    group: str
    host: str
    bus: str
    name: str


@dataclass
class _Run:
    program: str | None = None
    devices: dict[int, _Device] = field(default_factory=dict)
    rows: list[_TimedRow] = field(default_factory=list)


def read_tables(log: Log, notes: list[str]) -> list[Table]:
    """Empty if the log holds no such table."""
    tables, unused = [], []
    for run in _runs(log):
        for _, alike in groupby(run.rows, lambda row: (row.parts, row.reduces, row.rooted)):
            rows = list(alike)
            if kind := _kind(run, rows[0]):
                tables.append(_table(run, rows, kind))
            else:
                unused.append(rows[0].line)
    if unused and not tables:
        raise unused[0].fault(_UNUSED)
    notes += [f"{line}: {_UNUSED}" for line in unused]
    return tables


def _runs(log: Log) -> Iterator[_Run]:
    run, rows, header = _Run(), 0, None
    for line, text in _without_debugging(log):
        if _FAILURE.search(text):
            raise line.fault("the test failed, so its times say nothing. Mend that, and run it again.")
        if found := _ROW.search(text):
            if (rows := rows + 1) > MAX_ROWS:
                raise line.fault(f"the limit is {MAX_ROWS:,} rows. Give fewer runs.")
            run.rows += [_row(line, found)] if int(found[1]) else []
            continue
        if _LIKE_A_ROW.match(text):
            raise line.fault("a row must start with a size, a count and a type, as in '1024 256 float'.")
        program, device = _PROGRAM.search(text), _DEVICE.search(text)
        header = line if _HEADER.search(text) else header
        if run.rows and (program or device or header == line or "Avg bus" in text):
            yield run
            run = _Run()
        if program and "concluded" not in text:
            run.program = program[1]
        if device:
            rank, group, host, bus, name = device.groups()
            run.devices[int(rank)] = _Device(line, group or "0", host, bus, " ".join(name.split()))
    if header and not rows:
        raise header.fault("no rows follow this heading. Paste the whole table.")
    yield run


def _without_debugging(log: Log) -> Iterator[tuple[LogLine, str]]:
    """With NCCL_DEBUG, a message may land in the middle of a row, which then goes on in a later line."""
    begun: tuple[LogLine, str] | None = None
    for line in log.lines:
        debug = _DEBUG.search(line.text) if "NCCL" in line.text else None
        text = line.text[: debug.start()] if debug else line.text
        if begun and not _ROW.search(text) and not text.lstrip().startswith("#"):
            line, text = begun[0], f"{begun[1]} {text}"
        elif begun:
            yield begun
        begun = (line, text[:400]) if debug and _ROW.search(text) else None
        if not begun:
            yield line, text
    if begun:
        yield begun


def _row(line: LogLine, found: re.Match[str]) -> _TimedRow:
    nbytes, count, cells = int(found[1]), int(found[2]), found[4].lower().split()
    parts, rest = divmod(nbytes, count * _ITEMSIZE[found[3].lower()] or nbytes + 1)
    if rest or parts > MAX_DEVICES:
        raise line.fault(f"{nbytes} bytes do not suit a count of {count} {found[3]}. Paste it unchanged.")
    reduces = bool(cells) and cells[0].isalpha() and cells.pop(0) != "none"
    # Older versions have no root column, and a long time is a whole number too. Only algbw tells which is which.
    for start in (1,) if cells[:1] in (["-1"], ["0"]) else (0, 1):
        if len(cells) < start + 4:
            raise line.fault("the row is cut off or wrapped. Paste it whole on one line, or remove it.")
        time, algbw, busbw = (_printed(line, cell) for cell in cells[start : start + 3])
        if not time.value:
            raise line.fault("the time is zero, so nothing was measured. Remove the row.")
        if rate := _size_over_time(nbytes, parts, time, algbw, busbw):
            break
    else:
        raise line.fault("algbw is not the size over the time. Paste it unchanged, from a run without -C.")
    least, most = rate
    wrong, *later = cells[start + 3 :]
    in_place = next((later[at] for at in (7, 3) if at < len(later)), "")
    if re.fullmatch(r"[1-9]\d*|[1-9][.\d]*e\+\d+", wrong):
        raise line.fault(f"{wrong} values came out wrong, so the test failed. Mend that, and run it again.")
    rooted = start == 1 and cells[0] != "-1"
    checked_in_place = None if wrong == "n/a" or not in_place else in_place != "n/a"
    bus_ratio = (busbw.value - busbw.slack) / most, (busbw.value + busbw.slack) / least
    return _TimedRow(line, nbytes, parts, reduces, rooted, checked_in_place, time.value, bus_ratio)


def _size_over_time(
    nbytes: int, parts: int, time: _Printed, algbw: _Printed, busbw: _Printed
) -> tuple[float, float] | None:
    """The least and the most GB/s that both the time and algbw allow."""
    slow, fast = (nbytes / 1000 / (time.value + sign * time.slack) for sign in (1, -1))
    may_be_older = parts > 1 and algbw == busbw
    for share in ((parts - 1) / parts, 1) if may_be_older else (1,):
        least = max(slow, (algbw.value - algbw.slack) / share)
        most = min(fast, (algbw.value + algbw.slack) / share)
        if least <= most:
            return least, most
    return None


def _printed(line: LogLine, cell: str) -> _Printed:
    if not _NUMBER.fullmatch(cell):
        raise line.fault(f"'{cell[:20]}' stands where a time or a bandwidth should. Remove the row.")
    value = Decimal(cell.replace(",", "."))
    return _Printed(float(value), 0.501 * 10 ** int(value.as_tuple().exponent))


def _kind(run: _Run, row: _TimedRow) -> str | None:
    """None for broadcast, reduce, gather and the like. A program's name counts only where the columns agree."""
    if row.rooted or (run.program and _PROGRAMS[run.program] is None):
        return None
    named = _PROGRAMS[run.program] if run.program else None
    if row.parts == 1:
        if named == "permute" or row.checked_in_place is False:
            return "permute"
        return "all_reduce" if row.reduces else None
    if row.reduces:
        return "reduce_scatter"
    if named in ("all_gather", "all_to_all"):
        return named
    if row.checked_in_place is None:
        raise row.line.fault(
            "this may be an all-gather or an all-to-all. Put a line with all_gather_perf or alltoall_perf above it."
        )
    return "all_gather" if row.checked_in_place else "all_to_all"


def _table(run: _Run, rows: list[_TimedRow], kind: str) -> Table:
    ranks = range(2, MAX_DEVICES + 1) if kind == "permute" else _ranks(rows, kind)
    first = run.devices[min(run.devices)] if run.devices else None
    listed = [device for device in run.devices.values() if first and device.group == first.group]
    per_node = None
    if len(listed) in ranks:  # else the list was shortened
        ranks, per_node = range(len(listed), len(listed) + 1), _per_node(listed)
    elif len(listed) > ranks[-1]:
        raise rows[-1].line.fault(
            f"the columns are those of {ranks[-1]} ranks, but {len(listed)} are listed."
        )
    elif kind == "permute":
        raise rows[0].line.fault("sendrecv_perf needs its list of devices. Paste that too.")
    times = tuple((row.nbytes, row.microseconds / 1e6) for row in rows)
    return Table(rows[0].line, kind, ranks, per_node, first.name or None if first else None, times)


def _ranks(rows: list[_TimedRow], kind: str) -> range:
    laps = 2 if kind == "all_reduce" else 1
    least, most = (1, MAX_DEVICES) if kind == "all_reduce" else (rows[0].parts, rows[0].parts)
    for row in rows:
        low, high = (1 / max(1 - ratio / laps, 1e-9) for ratio in row.bus_ratio)
        least, most = max(least, math.ceil(low)), min(most, math.floor(high))
        if least > most:
            raise row.line.fault("busbw over algbw suits no number of ranks that the other columns allow.")
    if most == 1:
        raise rows[-1].line.fault(
            "busbw is 0, so this ran on one GPU. Use -g, or build with MPI=1 to run under mpirun."
        )
    return range(max(least, 2), most + 1)


def _per_node(listed: list[_Device]) -> int:
    """Containers may all have one host name, but then their bus addresses repeat."""
    hosts = defaultdict(set)
    for device in listed:
        hosts[device.host].add(device.bus)
    per_node = len(hosts[listed[0].host])
    for device in listed:
        if len(hosts[device.host]) != per_node or len(listed) % per_node:
            raise device.line.fault("the hosts have unequal numbers of GPUs. Run as many ranks on each.")
    return per_node
