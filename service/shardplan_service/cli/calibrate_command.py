"""`shardplan calibrate`."""

import json
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from shardplan import calibration
from shardplan.cluster import MAX_DEVICES, load_cluster
from shardplan.cluster.loading import names_preset
from shardplan.errors import InputError
from shardplan.inputs.documents import read_text, write_text
from shardplan.inputs.units import parse_seconds
from shardplan.plans.plan import Plan
from shardplan_service.cli.terminal import AsJson, check_output, printable


def calibrate(
    logs: Annotated[
        list[str] | None,
        Argument(metavar="LOG", help="Output of nccl-tests or `nvidia-smi topo -m`; - is stdin."),
    ] = None,
    cluster: Annotated[str | None, Option(help="The cluster to start from: h100:8x8, or a file.")] = None,
    device: Annotated[str | None, Option(help="The preset, where no log names the GPU.")] = None,
    nodes: Annotated[
        int | None, Option(min=1, max=MAX_DEVICES, help="The cluster's nodes. Default: those that ran.")
    ] = None,
    plan: Annotated[Path | None, Option(help="The saved plan whose step was observed.")] = None,
    step_time: Annotated[str | None, Option(help="What one step of it took, like 2.3s.")] = None,
    ranks: Annotated[
        int | None, Option(min=1, max=64, help="Measure with this many ranks on this host.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Measure for a tenth of the time.")] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The cluster file to write. Default: stdout.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a cluster file from measurements, pasted logs, or one observed step.

    Under torchrun it measures every rank. With no log and no step, it measures this host.
    """
    under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    if under_torchrun and (ranks or "-" in (logs or [])):
        raise InputError(
            "Under torchrun the ranks are torchrun's and share no stdin. Leave out --ranks and -."
        )
    is_first = not under_torchrun or os.environ["RANK"] == "0"
    if is_first:
        check_output(output, *(logs or []), str(plan or ""))
    evidence = calibration.Evidence(
        [_log(name) for name in logs or []],
        cluster=None if cluster is None else load_cluster(cluster),
        device=device,
        nodes=nodes,
        plan=None if plan is None else Plan.load(plan),
        step_seconds=None if step_time is None else parse_seconds(step_time, "the step time"),
    )
    earlier = _file_of(cluster)
    if under_torchrun or ranks or not (logs or plan):
        from shardplan.runtime import measuring  # loads torch

        if is_first:
            echo("Timing kernels and collectives", err=True)
        if under_torchrun:
            found = measuring.calibrate_here(evidence, quick=quick)
        else:
            found = measuring.calibrate_on_ranks(evidence, ranks, quick=quick)
    else:
        found = calibration.calibrate(evidence)
    if found:
        _show(found, earlier, output, as_json)


def _file_of(cluster: str | None) -> str:
    """The cluster file's text. Empty for a preset, or for a pipe, which has been read already."""
    if not cluster or names_preset(cluster):
        return ""
    return read_text(cluster) if os.path.isfile(os.path.expanduser(cluster)) else ""


def _log(name: str) -> calibration.Log:
    path, name = ("/dev/stdin", "stdin") if name == "-" else (name, name)
    return calibration.Log(name, read_text(path, calibration.MAX_LOG_BYTES))


def _show(found: calibration.Calibration, earlier: str, output: Path | None, as_json: bool) -> None:
    lines = calibration.comments_on(found, earlier)
    text = calibration.cluster_text(found.cluster, lines)
    if as_json:
        echo(json.dumps(found.to_dict(), indent=1))
    elif output:
        echo("\n".join(map(printable, lines)))
    else:
        echo(text, nl=False)
    if output:
        is_json = output.suffix.lower() == ".json"
        write_text(output, json.dumps(found.cluster, indent=1) + "\n" if is_json else text)
        echo(f"Saved the cluster to {output}", err=True)
