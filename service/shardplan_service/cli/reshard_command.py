"""`shardplan reshard`: print the cheapest path between two layouts, and optionally run it."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table
from typer import Argument, Exit, Option, echo

from shardplan import resharding
from shardplan.errors import InputError
from shardplan.inputs.shapes import format_shape
from shardplan.inputs.units import format_bytes, format_seconds
from shardplan.resharding import MAX_DRAWN_DEVICES, Layout, Memory, Path, Step


def reshard(
    source: Annotated[str, Argument(help="The layout to start from, like R,S01,R.")],
    shape: Annotated[str, Option(help="The whole tensor, like 512x512x512; 'scalar' for 0-d.")],
    mesh: Annotated[str, Option(help="The mesh, like 4x4.")],
    target: Annotated[str | None, Argument(help="The layout to reach, like S01,R,R.")] = None,
    cluster: Annotated[str | None, Option(help="Like h100:2x8, or a file. Default: all links equal.")] = None,
    dtype: Annotated[str, Option(help="The tensor's dtype.")] = "float32",
    forward_only: Annotated[bool, Option("--forward-only", help="Plan no way back for a gradient.")] = False,
    memory_limit: Annotated[
        str | None, Option(help="The most a device may hold at once, like 64MiB.")
    ] = None,
    neighbours: Annotated[
        bool, Option("--neighbours", help="List every single step from SOURCE instead.")
    ] = False,
    check: Annotated[bool, Option("--check", help="Run the path on real ranks of this machine.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Find the cheapest way from one layout of a tensor to another."""
    console = Console(highlight=False, markup=False, emoji=False)
    given: dict[str, Any] = {"cluster": cluster, "dtype": dtype}
    if neighbours:
        if target is not None or check or forward_only or memory_limit:
            raise InputError(
                "--neighbours takes one layout, and no --check, --forward-only or --memory-limit."
            )
        steps = resharding.neighbours(shape, mesh, source, **given)
        if as_json:
            echo(json.dumps({"neighbours": [step.to_dict() for step in steps]}, indent=2))
        else:
            console.print(_step_table(steps))
        return
    if target is None:
        raise InputError("The target layout is missing. Give two layouts, or one with --neighbours.")
    given |= {"forward_only": forward_only, "memory_limit": memory_limit}
    path = resharding.reshard(shape, mesh, source, target, **given)
    outcome = _check(path) if check else None
    if as_json:
        echo(json.dumps(path.to_dict() | ({"check": outcome} if outcome else {}), indent=2))
    else:
        _print_path(console, path, even=cluster is None, forward_only=forward_only)
        if outcome:
            console.print(f"\n{_verdict(outcome, path)}", soft_wrap=True)
    if outcome and not outcome["ok"]:
        raise Exit(1)


def _check(path: Path) -> dict[str, Any]:
    echo(f"Checking the path on {path.mesh.devices} ranks...", err=True)
    from shardplan.runtime.local_ranks import RankError  # These load torch.
    from shardplan.runtime.path_check import check_path

    try:
        return asdict(check_path(path))
    except RankError as error:
        return {"ok": False, "ranks": path.mesh.devices, "error": str(error).partition("\nTraceback")[0]}


def _verdict(outcome: dict[str, Any], path: Path) -> str:
    if "error" in outcome:
        return f"Check FAILED. {outcome['error']}"
    return (
        f"Check {'passed' if outcome['ok'] else 'FAILED'} on {outcome['ranks']} {outcome['backend']} ranks: "
        f"largest error {outcome['max_error']:.2g} in values{' and gradients' * outcome['gradients']}; "
        f"{outcome['received_bytes']:,} bytes received, {path.received_bytes:,} predicted."
    )


def _print_path(console: Console, path: Path, *, even: bool, forward_only: bool) -> None:
    links = path.mesh.cluster.name
    if even:
        links = f"equal links of {path.mesh.cluster.levels[0].bytes_per_second / 1e9:g} GB/s"
    console.print(f"{_name(path.source)} → {_name(path.target)}", style="bold")
    mesh = format_shape(path.mesh.shape)
    console.print(f"{format_shape(path.shape)} {path.dtype} on the mesh {mesh}, {links}")
    _print_direction(console, "Forward", path.steps, path.received_bytes, path.forward_memory)
    if path.backward_steps is not None and path.backward_memory is not None:
        _print_direction(
            console, "Backward", path.backward_steps, path.backward_received_bytes, path.backward_memory
        )
    elif not forward_only:
        console.print("\nNo backward: a pending prod, max or min is not differentiated.")
    total = format_seconds(path.total_seconds)
    console.print(f"\nTotal {total}. Times are predictions; bytes are the worst device's.")
    if path.mesh.devices <= MAX_DRAWN_DEVICES:
        for layout in path.layouts:
            console.print(f"\nRanks that hold each part under {_name(layout)}", style="bold")
            console.print(resharding.draw(path.shape, layout, path.mesh.shape), soft_wrap=True)


def _print_direction(
    console: Console, title: str, steps: Sequence[Step], received: int, memory: Memory
) -> None:
    if not steps:
        console.print(f"\n{title}: nothing to do", style="bold")
        return
    seconds = sum(step.seconds for step in steps)
    console.print(f"\n{title}: {format_seconds(seconds)}, {format_bytes(received)} received", style="bold")
    console.print(_step_table(steps))
    console.print(
        f"Memory: {format_bytes(memory.allocated_bytes)} allocated, "
        f"{format_bytes(memory.temporary_bytes)} temporary, "
        f"{format_bytes(memory.peak_bytes)} at the peak with the input"
    )


def _step_table(steps: Sequence[Step]) -> Table:
    table = Table(box=None, header_style="dim")
    for heading in ("step", "axes", "gives", "time", "shard", "buffers"):
        table.add_column(heading, justify="right" if len(table.columns) > 2 else "left", overflow="fold")
    for step in steps:
        sizes = format_bytes(step.output_bytes), format_bytes(step.temporary_bytes)
        axes = ",".join(map(str, step.axes))
        table.add_row(step.kind, axes, _name(step.layout), format_seconds(step.seconds), *sizes)
    return table


def _name(layout: Layout) -> str:
    return str(layout) if layout.dims else f"R{layout}"
