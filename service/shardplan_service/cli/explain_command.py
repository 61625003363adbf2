"""`shardplan explain` and `shardplan diff`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, echo

from shardplan.graph.format import dump_document
from shardplan.inputs.units import format_bytes, format_seconds
from shardplan.plans.plan import Plan
from shardplan.reports import explain as explaining
from shardplan.reports.diff import Row, compare
from shardplan_service.cli.terminal import AsJson, console, print_table, printable, progress

MAX_WEIGHTS = 20

PlanFile = Annotated[Path, Argument(help="A plan saved with -o.")]


def explain(
    plan: PlanFile,
    module: Annotated[str, Argument(help="Such as model.layers.0.mlp, q_proj, or a parameter's name.")],
    as_json: AsJson = False,
) -> None:
    """Say why a module's layouts won, and what the next best would cost."""
    with progress("Solving again with other layouts"):
        found = explaining.explain(Plan.load(plan), module)
    if as_json:
        echo(dump_document(found.to_dict()))
        return
    screen, own = console(), [format_seconds(found.step_seconds), "chosen", format_bytes(found.peak_bytes)]
    for decision in found.decisions:
        screen.print(printable(_repeated(decision.subject, decision.copies)), style="bold")
        screen.print(printable(decision.reason))
        others = [
            [
                other.choice,
                format_seconds(other.step_seconds),
                f"{other.step_seconds / found.step_seconds - 1:+.2%}",
                format_bytes(other.peak_bytes) + ", too large" * (not other.fits),
            ]
            for other in decision.others
        ]
        print_table(screen, ["Layouts", "Step", "Against plan", "Peak"], [[decision.choice, *own], *others])
        screen.print()
    screen.print(" ".join(found.notes), style="dim")


def diff(first: PlanFile, second: PlanFile, as_json: AsJson = False) -> None:
    """Compare two plans: their decisions, time and memory."""
    found = compare(Plan.load(first), Plan.load(second))
    if as_json:
        echo(dump_document(found.to_dict()))
        return
    screen, names = console(), [str(first), str(second)]
    verdict = "The plans make the same decisions." if found.same_decisions else "The plans differ."
    screen.print(verdict, style="bold")
    if not found.same_work:
        caution = "Their steps do different work, so compare tokens a second and not step times."
        screen.print(caution, style="yellow")
    print_table(screen, ["", *names, "Change"], map(_cells, found.rows))
    weights = [
        [_repeated(each.names, each.count), each.first or "-", each.second or "-"] for each in found.weights
    ]
    if len(weights) > MAX_WEIGHTS:
        weights[MAX_WEIGHTS:] = [[f"and {len(weights) - MAX_WEIGHTS} more in --json"]]
    print_table(screen, ["Weights that differ", *names], weights)


def _repeated(name: str, count: int) -> str:
    return f"{name} (× {count})" if count > 1 else name


def _cells(row: Row) -> list[str]:
    first, second = row.first, row.second
    if isinstance(first, str) or isinstance(second, str):
        return [row.name, str(first), str(second), "" if first == second else "differs"]
    formats = {"seconds": format_seconds, "bytes": format_bytes, "share": "{:.1%}".format}
    spell = formats.get(row.unit, "{:,.0f}".format)
    change = "" if first == second else f"{second / first - 1:+.1%}" if first else "new"
    return [row.name, spell(first), spell(second), change]
