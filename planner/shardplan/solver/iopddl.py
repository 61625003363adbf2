"""Reads the JSON format of the 2025 contest on intra-operator parallelism (IOPDDL) as a Problem."""

import gzip
import itertools
import json
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import simdjson

from shardplan.errors import InputError
from shardplan.inputs.documents import parse_json, text_of
from shardplan.solver.problem import Edge, Ints, Problem, Solution, Timeline
from shardplan.solver.ragged import starts_of

FORBIDDEN = 10**18
"""A cost this high forbids its option or pair."""
MAX_BYTES = 2 << 30
_LARGEST = 2**63 - 1
_KEYS = ("name", "nodes", "edges", "usage_limit")
_ARRAYS, _OBJECTS = (simdjson.Array, list), (simdjson.Object, dict)


class _Fault(Exception):
    """What is wrong in a file that is sound JSON."""


@dataclass(frozen=True)
class Instance:
    name: str
    problem: Problem
    costs: Ints
    """Those of all options and then all pairs, as the file gives them."""
    sizes: Ints
    pairs: Ints
    offset: int
    """What every choice costs on top of the problem's cost. Taking it out keeps the floats small."""

    def bound(self, solution: Solution) -> int:
        """A whole cost that no choice beats. The solution's own bound must be finite."""
        return self.offset + max(math.ceil(solution.lower_bound * (1 - 1e-10) - 1e-3), 0)

    def cost(self, choice: Sequence[int]) -> int:
        """Exact, which floats and 64-bit sums are not."""
        options, (first, second) = np.array(choice, np.int64), self.pairs.T
        starts = starts_of(np.concatenate([self.sizes, self.sizes[first] * self.sizes[second]]))[:-1]
        cells = options[first] * self.sizes[second] + options[second]
        return sum(self.costs[starts + np.concatenate([options, cells])].tolist())


def read_instance(path: Path) -> Instance:
    """The file may be gzipped."""
    data = _contents(path)
    try:
        try:
            return _instance(simdjson.Parser().parse(data), path)
        except (ValueError, RuntimeError, TypeError):
            pass  # The quick parser takes only 64-bit integers in strict JSON, and cannot say where a fault is.
        return _instance(parse_json(text_of(bytes(data), path), f"problem {path}"), path)
    except _Fault as fault:
        raise InputError(f"Cannot read {path}: {fault}.") from None


def _contents(path: Path) -> bytearray:
    data = bytearray()
    try:
        with path.open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            while max(len(data), path.stat().st_size) <= MAX_BYTES:
                if not (chunk := source.read(1 << 24)):
                    return data
                data += chunk
        cause = f"it holds more than {MAX_BYTES >> 30} GiB, which is the limit"
    except (EOFError, zlib.error, gzip.BadGzipFile):
        cause = "its gzip data is damaged or cut short"
    except OSError as error:
        cause = str(error.strerror or error).lower()
    raise InputError(f"Cannot read {path}: {cause}.")


def _instance(document: Any, path: Path) -> Instance:
    problem = _field(document, "problem", "the file")
    nodes = _field(problem, "nodes", "problem")
    _refuse_strays(document, problem)
    node_costs, sizes = _lists(nodes, "nodes", "costs", FORBIDDEN)
    if not len(sizes) or not sizes.all():
        raise _Fault(f"node {sizes.argmin()} has no strategies" if len(sizes) else "it has no nodes")
    edges = problem.get("edges", {"nodes": [], "costs": []})
    ends, lengths = _lists(edges, "edges", "nodes")
    _expect(lengths, np.full(len(lengths), 2), "edges.nodes", "an edge joins 2 nodes")
    pairs = ends.reshape(-1, 2)
    if (ends >= len(sizes)).any():
        place = (ends >= len(sizes)).argmax()
        raise _Fault(f"edge {place // 2} names node {ends[place]}, but the last node is {len(sizes) - 1}")
    edge_costs, lengths = _lists(edges, "edges", "costs", FORBIDDEN)
    areas = sizes[pairs].prod(axis=1)
    _expect(lengths, areas, "edges.costs", "an edge has a cost for each pair of strategies")

    costs = np.concatenate([node_costs, edge_costs])
    del edge_costs
    places = starts_of(np.concatenate([sizes, lengths]))
    least = np.minimum.reduceat(costs, places[:-1])
    amounts = (costs - least.repeat(np.diff(places))).astype(np.float64)[:, None]
    amounts[costs >= FORBIDDEN] = np.inf
    starts, counts = places.tolist(), sizes.tolist()
    tables = [amounts[start:end] for start, end in itertools.pairwise(starts)]
    links = [
        Edge(first, second, table.reshape(counts[first], -1, 1))
        for (first, second), table in zip(pairs.tolist(), tables[len(counts) :], strict=True)
    ]
    timeline = _timeline(problem, nodes, sizes)
    whole = Problem(tables[: len(counts)], links, [(0,)], {}, timeline, whole_costs=True)
    name = name if isinstance(name := problem.get("name"), str) and name else path.name
    return Instance(name, whole, costs, sizes, pairs, sum(least.tolist()))


def _refuse_strays(document: Any, problem: Any) -> None:
    """Without its edges or its limit a problem is another one, so neither may be lost to a slip."""
    absent = [key for key in ("edges", "usage_limit") if problem.get(key) is None]
    if not absent:
        return
    if unknown := [key for key in problem if key not in _KEYS]:
        raise _Fault(
            f"problem has the unknown key '{unknown[0][:40]}' and no {' or '.join(map(repr, absent))}. "
            "Rename or remove it"
        )
    others = {"the file": document, "nodes": problem["nodes"], "edges": problem.get("edges")}
    for where, other in others.items():
        for key in absent:
            if isinstance(other, _OBJECTS) and key in other:
                raise _Fault(f"{where} has '{key}', which belongs directly in problem")


def _timeline(problem: Any, nodes: Any, sizes: Ints) -> Timeline | None:
    if problem.get("usage_limit") is None:
        return None
    limit = _whole(problem["usage_limit"], "usage_limit", _LARGEST)
    moments, lengths = _lists(nodes, "nodes", "intervals")
    _expect(lengths, np.full(len(sizes), 2), "nodes.intervals", "each node has a start and an end")
    intervals = moments.reshape(-1, 2)
    if (backwards := intervals[:, 0] > intervals[:, 1]).any():
        raise _Fault(f"nodes.intervals[{backwards.argmax()}] ends before it starts")
    usages, lengths = _lists(nodes, "nodes", "usages", _LARGEST)
    _expect(lengths, sizes, "nodes.usages", "each node has a usage for each of its costs")
    usages = np.minimum(usages, min(limit + 1, _LARGEST))  # all that exceed the limit are alike
    timeline = Timeline(intervals, usages, limit).condensed()
    most, (low, high) = np.maximum.reduceat(usages, starts_of(sizes)[:-1]), timeline.intervals.T
    count = int(high.max()) + 1
    if (np.bincount(low, most, count) - np.bincount(high, most, count)).cumsum().max() > 0.99 * _LARGEST:
        raise _Fault("the usages that are live together can add up to 2^63, which is past the limit")
    return timeline


def _field(parent: Any, key: str, where: str) -> Any:
    if not isinstance(parent, _OBJECTS) or key not in parent:
        raise _Fault(f"{where} must be an object with '{key}', as in the IOPDDL format")
    return parent[key]


def _lists(parent: Any, where: str, key: str, cap: int | None = None) -> tuple[Ints, Ints]:
    """A list of lists of whole numbers, end to end, and their lengths. Those past `cap` may come as `cap`."""
    lists, name = _field(parent, key, where), f"{where}.{key}"
    if not isinstance(lists, _ARRAYS):
        raise _Fault(f"{name} must be a list of lists")
    lengths = np.array([len(each) if isinstance(each, _ARRAYS) else -1 for each in lists], np.int64)
    if (lengths < 0).any():
        raise _Fault(f"{name}[{lengths.argmin()}] must be a list")
    if isinstance(lists, simdjson.Array):
        numbers = np.frombuffer(lists.as_buffer(of_type="i"), np.int64) if lengths.any() else lengths[:0]
        if len(numbers) != lengths.sum() or numbers.min(initial=0) < 0:
            raise ValueError("a fault that the slow parser will name")
        return numbers, lengths
    found = [
        number
        if type(number) is int and 0 <= number <= _LARGEST
        else _whole(number, f"{name}[{line}][{place}]", cap)
        for line, each in enumerate(lists)
        for place, number in enumerate(each)
    ]
    return np.array(found, np.int64), lengths


def _whole(number: Any, name: str, cap: int | None) -> int:
    if isinstance(number, bool) or not isinstance(number, int | float) or not number >= 0:
        shown = json.dumps(number, default=lambda _: "...")[:40]
        raise _Fault(f"{name} is {shown}, but must be a whole number that is not negative")
    if number > _LARGEST:
        if cap is None:
            raise _Fault(f"{name} is too large")
        return cap
    if number != int(number):
        raise _Fault(f"{name} is {number}, but must be a whole number")
    return int(number)


def _expect(lengths: Ints, wanted: Ints, name: str, reason: str) -> None:
    if len(lengths) != len(wanted):
        raise _Fault(f"{name} has {len(lengths)} lists, but needs {len(wanted)}: {reason}")
    if (wrong := lengths != wanted).any():
        place = wrong.argmax()
        raise _Fault(f"{name}[{place}] has {lengths[place]} numbers, but needs {wanted[place]}: {reason}")
