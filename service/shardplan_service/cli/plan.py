"""`shardplan plan` and `shardplan estimate`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from shardplan.api import make_request
from shardplan.graph.format import dump_document
from shardplan_service.cli.report import print_plan
from shardplan_service.cli.terminal import check_output, console, progress

Model = Annotated[
    str,
    typer.Argument(
        help="A preset, a Hugging Face id, folder or config.json, a saved graph, or file.py:function."
    ),
]
Batch = Annotated[int | None, typer.Option(help="The global batch, in samples.")]
Seq = Annotated[int | None, typer.Option(help="The sequence length, in tokens.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]


def _command(name: str, description: str) -> Callable[..., None]:
    def command(
        model: Model,
        cluster: Annotated[str, typer.Option(help="Like h100:8x8 (8 nodes of 8), or a YAML or JSON file.")],
        batch: Batch = None,
        seq: Seq = None,
        micro_batch: Annotated[
            int | None, typer.Option(help="Samples for one data-parallel rank in one pass.")
        ] = None,
        precision: Annotated[str, typer.Option(help="bf16-mixed, bf16 or fp32.")] = "bf16-mixed",
        recompute: Annotated[str, typer.Option(help="none, full or auto.")] = "auto",
        optimizer: Annotated[str, typer.Option(help="adamw, adamw8bit or sgd.")] = "adamw",
        attention: Annotated[str, typer.Option(help="fused or unfused.")] = "fused",
        freeze: Annotated[
            list[str] | None, typer.Option(metavar="GLOB", help="Parameters that are not trained.")
        ] = None,
        mesh: Annotated[str | None, typer.Option(help="Like 8x8; the last axis is the nearest.")] = None,
        recipe: Annotated[str | None, typer.Option(help="Like shard=8,tp=8,sp=1.")] = None,
        pin: Annotated[
            list[str] | None, typer.Option(metavar="GLOB=LAYOUT", help="Where these weights are stored.")
        ] = None,
        memory_limit: Annotated[str | None, typer.Option(help="For each device, like 70GiB.")] = None,
        time_limit: Annotated[float | None, typer.Option(help="Seconds for the search. Default: 30.")] = None,
        output: Annotated[
            Path | None, typer.Option("--output", "-o", help="Also save the plan here.")
        ] = None,
        as_json: AsJson = False,
    ) -> None:
        options = {
            "batch": batch,
            "seq": seq,
            "micro_batch": micro_batch,
            "precision": precision,
            "recompute": recompute,
            "optimizer": optimizer,
            "attention": attention,
            "freeze": freeze,
            "mesh": mesh,
            "recipe": recipe,
            "pins": pin,
            "memory_limit": memory_limit,
            "time_limit": time_limit,
        }
        check_output(output, model, cluster)
        with progress("Reading the model") as say:
            found = make_request(model, cluster, options, estimate=name == "estimate").run(say)
        if as_json:
            typer.echo(dump_document(found.to_dict()))
        else:
            print_plan(console(), found)
        if output:
            found.save(output)
            typer.echo(f"Saved the plan to {output}", err=True)

    command.__name__, command.__doc__ = name, description
    return command


plan = _command("plan", "Find the fastest sharding that fits. Whatever is left out is searched.")
estimate = _command("estimate", "Predict the time and memory of one recipe, whether or not it fits.")
