"""`shardplan batch`."""

import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardplan.documents import write_text
from shardplan.errors import InputError, ShardplanError
from shardplan.search.progress import Progress, Update
from shardplan_service.cli.plan import AsJson, Deadline, Server
from shardplan_service.cli.serve import PRELOAD, Jobs, usual_jobs
from shardplan_service.cli.terminal import check_output, progress

if TYPE_CHECKING:
    from shardplan_service.forms import BatchRequest
    from shardplan_workers.batches import Batch

_LINE_SECONDS = 10


def batch(
    file: Annotated[Path, typer.Argument(help="Requests in YAML, JSON, JSON Lines or CSV.")],
    server: Server = None,
    deadline: Deadline = 120,
    jobs: Jobs = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the CSV here instead.")] = None,
    as_json: AsJson = False,
) -> None:
    """Plan many requests and print a CSV row for each. Run it again to resume."""
    from shardplan_service.batch_files import read_batch_file
    from shardplan_service.batch_results import as_csv

    check_output(output, str(file))
    if jobs is not None and (server or jobs == 0):
        raise InputError("--jobs is for a batch on this machine, and must be at least 1.")
    try:
        with progress("Reading the batch") as say:
            form = _checked(body := read_batch_file(file), file)
            done = (
                _on_server(body, server, deadline, say) if server else _here(form, jobs or usual_jobs(), say)
            )
    except KeyboardInterrupt:
        typer.echo("Stopped. The same command resumes the batch.", err=True)
        raise typer.Exit(130) from None
    if output:
        write_text(output, as_csv(done))
    if as_json:
        typer.echo(done.model_dump_json(indent=1))
    elif not output:
        typer.echo(as_csv(done), nl=False)
    typer.echo(_summary(done), err=True)
    raise typer.Exit(int(bool(done.counts.keys() & {"failed", "cancelled"})))


def _checked(body: dict[str, Any], file: Path) -> "BatchRequest":
    from pydantic import ValidationError

    from shardplan.graph.schema import first_problem
    from shardplan_service.forms import BatchRequest

    try:
        return BatchRequest.model_validate(body)
    except ValidationError as error:
        raise InputError(
            f"{file} is not a batch: {first_problem(error).replace('Value error, ', '')}."
        ) from None


def _on_server(body: dict[str, Any], server: str, deadline: float, say: Progress) -> "Batch":
    from shardplan_service.client import Client

    with Client(server, deadline=deadline) as client:
        started = client.submit_batch(body)
        return _follow(
            started, lambda: client.batch(started.id), lambda: client.cancel_batch(started.id), say
        )


def _here(form: "BatchRequest", jobs: int, say: Progress) -> "Batch":
    from shardplan_service.forms import Checker
    from shardplan_service.keys import ANONYMOUS
    from shardplan_workers.batches import cancel_batch, read_batch, submit_batch
    from shardplan_workers.settings import Settings
    from shardplan_workers.store import Store
    from shardplan_workers.worker import Worker

    settings = Settings.read()
    captures = any(
        isinstance(row.get("model"), str) or "config" in row.get("model", ()) for row in form.rows()
    )
    changes = {"redis_url": None, "preload_torch": captures and settings.preload_torch}
    store = Store.open(settings.model_copy(update=changes))
    store.check_format()
    started = submit_batch(store, Checker(store, trusted=True).entries(form), ANONYMOUS)
    if started.ended:
        return started
    with Worker(store, jobs=jobs, validates=False, preload=PRELOAD).in_background() as is_working:

        def look() -> "Batch":
            if not is_working() or (found := read_batch(store, started.id)) is None:
                raise ShardplanError("The batch's worker or store was lost. The same command resumes it.")
            return found

        return _follow(started, look, lambda: cancel_batch(store, started.id, ANONYMOUS), say)


def _follow(
    batch: "Batch", look: Callable[[], "Batch"], cancel: Callable[[], object], say: Progress
) -> "Batch":
    printed = time.monotonic()
    for number in (signal.SIGTERM, signal.SIGHUP):  # or the next batch here would run this one's rows first
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        while not batch.ended:
            say(Update(_summary(batch)))
            if not sys.stderr.isatty() and time.monotonic() - printed > _LINE_SECONDS:
                typer.echo(_summary(batch), err=True)
                printed = time.monotonic()
            time.sleep(0.5)
            batch = look()
    except KeyboardInterrupt:
        cancel()
        raise
    return batch


def _summary(batch: "Batch") -> str:
    counts = ", ".join(f"{count} {state}" for state, count in sorted(batch.counts.items()))
    return f"{batch.finished} of {batch.total} rows ended: {counts}"
