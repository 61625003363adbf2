"""Keeps deep models cheap: most FSDP groups of a run of like ones are never lowered, and a Repeat stands for them."""

from collections.abc import Mapping, Sequence

from shardplan.pricing.outline import Gap, wiring_of
from shardplan.pricing.routes import Routes
from shardplan.step.bucketing import collectives_of, path_of
from shardplan.step.ir import Body, BucketPurpose, Layer, ParameterBucket, Repeat, StartCollective, Wait


def skippable_gaps(routes: Routes) -> list[Gap]:
    """The outline's gaps, narrowed so that every gather and reduction under way beside one is of the same run."""
    if not routes.outline.gaps:
        return []
    used = (routes.structure.decisions[d] for d in wiring_of(routes.config.workload).parameter_decisions)
    moves = (routes.movement(index) for index in used if routes.analysis.readers[index])
    rounds = max((len(collectives_of(path_of(move, BucketPurpose.REDUCE))) for move in moves), default=0)
    before, gaps = max(routes.config.prefetch - 1, 0), []
    for gap in routes.outline.gaps:
        # A reduction advances only at groups with gradients. The outline's margin has one, unless a period has several.
        after = before + max(rounds * routes.config.reducing - (gap.period == 1), 0)
        start, stop = gap.groups.start + before * gap.period, gap.groups.stop - after * gap.period
        gaps.append(Gap(range(start, stop), gap.period))
    return [gap for gap in gaps if gap.groups]


def by_layer(body: Body) -> dict[int, Body]:
    """Each Layer with what follows it, by FSDP group. What comes before the first is under -1."""
    found: dict[int, Body] = {-1: []}
    current = found[-1]
    for instruction in body:
        if isinstance(instruction, Layer):
            current = found[instruction.group] = []
        current.append(instruction)
    return found


def fold(groups: Mapping[int, Body], gaps: Sequence[Gap], *, backward: bool) -> Body:
    """Joins the groups' instructions. The period that comes just before each gap is repeated in its place."""
    _count_starts(groups)
    repeats: dict[int, Repeat] = {}
    for gap in gaps:
        first = gap.groups.stop if backward else gap.groups.start - gap.period
        count = 1 + len(gap.groups) // gap.period
        repeats |= dict.fromkeys(range(first, first + gap.period), Repeat([], count))
    body: Body = []
    for group, instructions in groups.items():
        if (repeat := repeats.get(group)) is None:
            body += instructions
            continue
        if not body or body[-1] is not repeat:
            body.append(repeat)
        repeat.body += instructions
    return body


def _count_starts(groups: Mapping[int, Body]) -> None:
    """Sets each Wait's `behind`."""
    started: dict[ParameterBucket, int] = {}
    count = 0
    for instructions in groups.values():
        for instruction in instructions:
            if isinstance(instruction, StartCollective):
                started[instruction.bucket] = count = count + 1
            elif isinstance(instruction, Wait):
                instruction.behind = (
                    count - started[instruction.bucket] if instruction.bucket in started else None
                )
