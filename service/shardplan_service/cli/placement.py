"""A printed plan's lines about its pipeline and its experts."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

from shardplan.inputs.units import format_bytes, format_seconds
from shardplan.plans.placement import block_count, expert_split, recomputed
from shardplan.plans.plan import Plan, Stage
from shardplan_service.cli.terminal import short_count

STAGE_COLUMNS = ("Stage", "Blocks", "Parameters", "Recompute", "In flight", "Peak", "Busy", "Waiting")


def schedule_lines(plan: Plan) -> list[str]:
    if plan.pipeline is None:
        return []
    interleave = plan.pipeline.interleave
    schedule = f"interleaved 1F1B, {interleave} chunks a stage" if interleave > 1 else "1F1B"
    share = plan.time.bubble_seconds / plan.step_seconds
    bubble = f"the busiest waits for others for {share:.1%} of the step"
    return [f"{len(plan.stages)} on axis 0, {schedule}; {bubble}"]


def expert_lines(plan: Plan) -> list[str]:
    if (split := expert_split(plan)) is None:
        return []
    layers = (
        f"{split.experts} in {'each of ' * (split.layers > 1)}{split.layers} layer{'s' * (split.layers > 1)}"
    )
    where = f"split over {_axes(split.axes)}, {split.held} on a device" if split.axes else "not split"
    how = [f"tokens travel by all-to-all over {_axes(split.dispatch_axes)}"] if split.dispatch_axes else []
    how += [f"each expert's width is split over {_axes(split.width_axes)}"] if split.width_axes else []
    if split.axes:
        assumed = "" if "imbalance" in plan.options else " (assumed; set --imbalance)"
        how.append(f"the fullest device gets {split.imbalance:g} times an even share of tokens{assumed}")
    return [f"{layers}, {split.chosen} for a token; {where}", *["; ".join(how)] * bool(how)]


def stage_rows(plan: Plan) -> list[list[str]]:
    """Stages with as many blocks and parameters share a row, which gives the range of their figures."""
    if plan.pipeline is None:
        return []
    alike: dict[tuple[int, int], list[int]] = defaultdict(list)
    for number, (stage, report) in enumerate(zip(plan.stages, plan.pipeline.stages, strict=True)):
        alike[block_count(stage), report.parameter_count].append(number)
    rows = []
    for (blocks, parameters), numbers in alike.items():
        stages, reports = [plan.stages[n] for n in numbers], [plan.pipeline.stages[n] for n in numbers]
        waiting = [report.time.bubble_seconds for report in reports]
        rows.append(
            [
                _runs(numbers),
                f"{blocks}{' each' * (len(numbers) > 1)}{_which_blocks(stages)}",
                short_count(parameters),
                _recompute(stages),
                _range([report.in_flight for report in reports], "{:.0f}".format),
                _range([report.peak_bytes for report in reports], format_bytes),
                _range([plan.step_seconds - seconds for seconds in waiting], format_seconds),
                _range(waiting, format_seconds),
            ]
        )
    return rows


def _axes(axes: Sequence[int]) -> str:
    return f"{'axes' if len(axes) > 1 else 'axis'} {','.join(map(str, axes))}"


def _runs(numbers: Iterable[int]) -> str:
    """Such as `0, 2–5`."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda each: each[1] - each[0]))
    return ", ".join(f"{run[0]}–{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _which_blocks(stages: Sequence[Stage]) -> str:
    text = _runs(sorted(n for stage in stages for chunk in stage.chunks for n in range(*chunk.blocks)))
    return f" ({text})" if text and text.count(",") < 2 else ""


def _recompute(stages: Sequence[Stage]) -> str:
    each = [recomputed(stage) for stage in stages]
    if len(set(each)) == 1:
        return each[0].spell(block_count(stages[0]))
    return f"{_range([one.blocks for one in each], '{:.0f}'.format)} blocks"


def _range(values: Sequence[float], spell: Callable[[float], str]) -> str:
    """Falling, if the figure falls from the first stage to the last."""
    low, high = map(spell, sorted([min(values), max(values)], reverse=values[0] > values[-1]))
    if low == high:
        return low
    number, _, unit = low.partition(" ")
    return f"{number if high.endswith(f' {unit}') else low}–{high}"
