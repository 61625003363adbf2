"""Which of a step's groups are alike, so that the simulator works each kind out once and not each group."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from shardplan.sharding.caching import cached, cached_by
from shardplan.sharding.config import ParallelConfig
from shardplan.sharding.saved_tensors import Fates, fates_of
from shardplan.sharding.workload import Workload

MAX_PERIOD = 8


@dataclass(frozen=True, slots=True)
class Gap:
    """Groups that only repeat the `period` groups on each side of them."""

    groups: range
    period: int


@dataclass(frozen=True)
class Outline:
    backward_groups: dict[int, int]
    """For each parameter that backward reads, the last FSDP group that does, which backward reaches first."""
    needed_in_backward: list[list[int]]
    kinds: list[int]
    """For each group, the first that has the same decision nodes, wired and recomputed in the same way."""
    gaps: list[Gap]
    fates: Fates


@dataclass(frozen=True)
class Wiring:
    """What does not depend on recompute."""

    kinds: list[int]
    weight_reads: list[tuple[int, int, bool]]
    """Each operator that reads a parameter or a view of it, the parameter, and whether it is saved."""
    parameter_decisions: Counter[int]
    other_sources: list[int]


@cached
def wiring_of(workload: Workload) -> Wiring:
    analysis, decision_of = workload.analysis, workload.structure.decision_of
    firsts: dict[Hashable, int] = {}
    return Wiring(
        [firsts.setdefault(_pattern(workload, n), n) for n in range(len(workload.structure.groups))],
        [
            (index, analysis.roots[source], slot in analysis.facts[index].saved)
            for index in analysis.operators
            for slot, source in enumerate(analysis.operands[index])
            if source is not None and analysis.is_parameter(analysis.roots[source])
        ],
        Counter(decision_of[index] for index in analysis.parameters),
        [i for i, node in enumerate(analysis.nodes) if node.is_source and node.op != "parameter"],
    )


def _pattern(workload: Workload, number: int) -> Hashable:
    """A group's own nodes and its neighbours' count from its start. One that is read further on is like no other."""
    analysis, structure = workload.analysis, workload.structure
    groups, decision_of = structure.groups, structure.decision_of
    near = range(groups[max(number - 1, 0)].start, groups[min(number + 1, len(groups) - 1)].stop)
    pattern: list[Hashable] = []
    for index in groups[number]:
        readers = analysis.readers[index]
        if readers and readers[-1][0] not in near:
            return number
        lifetime = readers[-1][0] - index if readers else 0
        pattern.append((decision_of[index], index in structure.block_of, lifetime))
        for source in analysis.operands[index]:
            if source is None or source < groups[0].start:
                pattern.append(source and -1 - decision_of[source])
            else:
                pattern.append((decision_of[source], index - source) if source in near else source)
    return tuple(pattern)


def replay_at(config: ParallelConfig, index: int) -> range:
    """The block that runs again when backward comes to this node, the first to need what was not kept."""
    if index in config.replayed:
        block = config.recomputed[index]
        if index == block[-1] or index + 1 not in config.replayed:
            return block
    return range(0)


@cached_by(lambda config: (config.workload, config.recompute, config.saved))
def outline_of(config: ParallelConfig) -> Outline:
    structure, wiring, replayed = config.workload.structure, wiring_of(config.workload), config.replayed
    group_of, count = structure.group_of, len(structure.groups)
    fates = fates_of(config.workload, config.recompute, config.saved)
    again = replayed | fates.remade if fates.remade else replayed
    last = {root: group_of[index] for index, root, saved in wiring.weight_reads if saved or index in again}
    needed: list[list[int]] = [[] for _ in range(count)]
    shared = set()
    for index, group in last.items():
        needed[group].append(index)
        shared |= {group, group_of[index]} if group != group_of[index] else set()
    blocks: Counter[int] = Counter()
    for block in structure.blocks:
        blocks[group_of[block.start]] += block.start in config.recomputed
    marks = defaultdict[int, list[tuple[int, bool, bool]]](list)
    for index in sorted({*fates.remade, *fates.offloaded}):
        group = group_of[index]
        marks[group].append(
            (index - structure.groups[group].start, index in fates.remade, index in fates.offloaded)
        )

    def likeness(n: int) -> Hashable:
        """A group's host copies carry tensors of the group before it, and run beside both its neighbours."""
        near = (n - 1, n, n + 1) if fates.offloaded else (n,)
        return wiring.kinds[n], blocks[n + 1], *((blocks[each], *marks[each]) for each in near)

    firsts: dict[Hashable, int] = {}
    kinds = [n if n in shared else firsts.setdefault(likeness(n), n) for n in range(count)]
    return Outline(last, needed, kinds, list(_gaps(kinds)), fates)


def _gaps(kinds: list[int]) -> Iterator[Gap]:
    """Each side keeps a period to be measured and, beyond it, a group that brings the state to a steady one."""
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
