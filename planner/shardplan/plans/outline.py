"""Which of a step's units are alike, so that the simulator works each kind out once and not each unit."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from shardplan.plans.setting import Setting
from shardplan.plans.workload import Workload

MAX_PERIOD = 8


@dataclass(frozen=True, slots=True)
class Gap:
    """Units that only repeat the `period` units on each side of them."""

    units: range
    period: int


@dataclass(frozen=True)
class Outline:
    backward_units: dict[int, int]
    needed_in_backward: list[list[int]]
    kinds: list[int]
    """For each unit, the first that has the same sites, wired and recomputed in the same way."""
    gaps: list[Gap]


@dataclass(frozen=True)
class Wiring:
    """What does not depend on recompute."""

    kinds: list[int]
    weight_reads: list[tuple[int, int, bool]]
    """Each operator that reads a parameter or a view of it, the parameter, and whether it is saved."""
    parameter_sites: Counter[int]
    other_sources: list[int]


def wiring_of(workload: Workload) -> Wiring:
    return workload.once("wiring", lambda: _wiring(workload))


def _wiring(workload: Workload) -> Wiring:
    program, site_of = workload.program, workload.structure.site_of
    firsts: dict[Hashable, int] = {}
    return Wiring(
        [firsts.setdefault(_pattern(workload, n), n) for n in range(len(workload.structure.units))],
        [
            (index, program.roots[source], slot in program.facts[index].saved)
            for index in program.operators
            for slot, source in enumerate(program.operands[index])
            if source is not None and program.is_parameter(program.roots[source])
        ],
        Counter(site_of[index] for index in program.parameters),
        [i for i, node in enumerate(program.nodes) if node.is_source and node.op != "parameter"],
    )


def _pattern(workload: Workload, number: int) -> Hashable:
    """A unit's own nodes and its neighbours' count from its start. One that is read further on is like no other."""
    program, structure = workload.program, workload.structure
    units, site_of = structure.units, structure.site_of
    unit, near = (
        units[number],
        range(units[max(number - 1, 0)].start, units[min(number + 1, len(units) - 1)].stop),
    )
    pattern: list[Hashable] = []
    for index in unit:
        readers = program.readers[index]
        if readers and readers[-1][0] not in near:
            return number
        pattern.append(
            (site_of[index], index in structure.block_of, (readers and readers[-1][0] - index) or 0)
        )
        for source in program.operands[index]:
            if source is None or source < units[0].start:
                pattern.append(source and -1 - site_of[source])
            else:
                pattern.append((site_of[source], index - source) if source in near else source)
    return tuple(pattern)


def replay_at(setting: Setting, index: int) -> range:
    """The block that runs again when backward comes to this node, the first to need what was not kept."""
    if index in setting.replayed:
        block = setting.recomputed[index]
        if index == block[-1] or index + 1 not in setting.replayed:
            return block
    return range(0)


def outline_of(setting: Setting) -> Outline:
    known: dict[Hashable, Outline] = setting.workload.memo("outlines")
    if setting.recompute not in known:
        known[setting.recompute] = _outline(setting)
    return known[setting.recompute]


def _outline(setting: Setting) -> Outline:
    structure, wiring, replayed = setting.workload.structure, wiring_of(setting.workload), setting.replayed
    unit_of, count = structure.unit_of, len(structure.units)
    last = {root: unit_of[index] for index, root, saved in wiring.weight_reads if saved or index in replayed}
    needed: list[list[int]] = [[] for _ in range(count)]
    shared = set()
    for index, unit in last.items():
        needed[unit].append(index)
        shared |= {unit, unit_of[index]} if unit != unit_of[index] else set()
    blocks: Counter[int] = Counter()
    for block in structure.blocks:
        blocks[unit_of[block.start]] += block.start in setting.recomputed
    firsts: dict[Hashable, int] = {}
    kinds = [
        n if n in shared else firsts.setdefault((wiring.kinds[n], blocks[n], blocks[n + 1]), n)
        for n in range(count)
    ]
    return Outline(last, needed, kinds, list(_gaps(kinds)))


def _gaps(kinds: list[int]) -> Iterator[Gap]:
    """Each side keeps a period to be measured and, beyond it, a unit that brings the state to a steady one."""
    start = 0
    while start < len(kinds):
        for period in range(1, MAX_PERIOD + 1):
            end = start + period
            while end < len(kinds) and kinds[end] == kinds[end - period]:
                end += 1
            skipped = (end - start - 2 * (period + 1)) // period * period
            if skipped > 0:
                first = start + period + 1
                yield Gap(range(first, first + skipped), period)
                start = end - 1
                break
        start += 1
