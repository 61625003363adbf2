"""`shardplan capture`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

from rich.table import Table
from typer import Option, echo

from shardplan.api import graph_of
from shardplan.graph.format import dump_document
from shardplan.graph.ops.operators import has_rule
from shardplan_service.cli.plan_command import (
    AudioSeconds,
    DocumentLength,
    Images,
    ImageSize,
    LatentSize,
    Model,
    Padded,
    Seq,
    options_among,
)
from shardplan_service.cli.terminal import AsJson, check_output, console, print_warnings, printable, progress


def capture(
    model: Model,
    output: Annotated[Path, Option("--output", "-o", help="Where to save the graph.")],
    batch: Annotated[str | None, Option(metavar="N", help="The global batch, in samples.")] = None,
    seq: Seq = None,
    padded: Padded = False,
    document_length: DocumentLength = None,
    images: Images = None,
    image_size: ImageSize = None,
    audio_seconds: AudioSeconds = None,
    latent_size: LatentSize = None,
    as_json: AsJson = False,
) -> None:
    """Trace a model into a graph file, from which planning needs no torch."""
    options = options_among(locals())
    check_output(output, model)
    with progress(f"Capturing {model}"):
        graph = graph_of(model, **options)
    graph.save(output)
    nodes = sum(not node.is_source for node in graph.nodes)
    no_rule = Counter(node.op for node in graph.nodes if not has_rule(node))
    if as_json:
        report = {
            "file": str(output),
            "nodes": nodes,
            "parameter_count": graph.parameter_count,
            "symbols": dict(graph.symbols),
            "passes": dict(graph.passes),
            "operators_without_rules": dict(no_rule),
            "warnings": list(graph.warnings),
        }
        echo(dump_document(report))
        return
    screen = console()
    sizes = ", ".join(f"{name} = {size}" for name, size in graph.symbols.items()) or "none"
    screen.print(printable(f"Saved {graph.name} to {output}"), style="bold")
    counts = f"{nodes:,} operators, {graph.parameter_count:,} parameters"
    screen.print(f"{counts}. Sizes that a plan can change: {sizes}.\n")
    table = Table("Pass", "Nodes", box=None, pad_edge=False)
    table.columns[1].justify = "right"
    for name, count in graph.passes.items():
        table.add_row(printable(name), f"{count:,}")
    if table.row_count:
        screen.print(table)
    replicated = [f"{op} has no sharding rule; {n} of them will run replicated." for op, n in no_rule.items()]
    print_warnings(screen, [*graph.warnings, *replicated])
