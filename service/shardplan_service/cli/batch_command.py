"""`shardplan batch`."""

import contextlib
import secrets
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import ValidationError
from typer import Argument, Exit, Option, echo

from shardplan.errors import InputError, ShardplanError
from shardplan.graph.schema import first_problem
from shardplan.inputs.documents import write_text
from shardplan.search.progress import Progress, Update
from shardplan_service.batch_files import read_batch_file
from shardplan_service.batch_results import as_csv
from shardplan_service.cli.serve_command import PRELOAD, Jobs, usual_jobs
from shardplan_service.cli.terminal import INTERRUPTED, AsJson, Deadline, Server, check_output, progress
from shardplan_service.client import Client, ServiceError
from shardplan_service.forms import BatchRequest, Checker
from shardplan_workers.kinds.batch_jobs import Batch, cancel_batch, follow_batch, read_batch, submit_batch
from shardplan_workers.settings import Settings
from shardplan_workers.store.job_model import ANONYMOUS
from shardplan_workers.store.job_store import Store

_LINE_SECONDS = 10
_RESENDS = 10
"""How often a batch is sent again to a store that has lost it."""


def batch(
    file: Annotated[Path, Argument(help="Requests in YAML, JSON, JSON Lines or CSV.")],
    server: Server = None,
    deadline: Deadline = 120,
    jobs: Jobs = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write the CSV here instead.")] = None,
    as_json: AsJson = False,
) -> None:
    """Plan many requests and print a CSV row for each. Run it again to resume."""
    check_output(output, str(file))
    if jobs is not None and (server or jobs == 0):
        raise InputError("--jobs is for a batch on this machine, and must be at least 1.")
    try:
        with progress("Reading the batch") as say:
            body = read_batch_file(file, lambda named: check_output(output, named))
            form = _checked(body, file, None if server else Settings.read())
            done = (
                _on_server(body, server, deadline, say) if server else _here(form, jobs or usual_jobs(), say)
            )
    except KeyboardInterrupt:
        echo("Stopped. The same command resumes the batch.", err=True)
        raise Exit(INTERRUPTED) from None
    if output:
        write_text(output, as_csv(done))
    if as_json:
        echo(done.model_dump_json(indent=1))
    elif not output:
        echo(as_csv(done), nl=False)
    echo(_summary(done), err=True)
    raise Exit(int(bool(done.counts.keys() & {"failed", "cancelled"})))


def _checked(body: dict[str, Any], file: Path, settings: Settings | None) -> BatchRequest:
    try:
        return BatchRequest.model_validate(body, context=settings)
    except ValidationError as error:
        cause = first_problem(error).replace("Value error, ", "")
        raise InputError(f"{file} is not a batch: {cause}.") from None


def _on_server(body: dict[str, Any], server: str, deadline: float, say: Progress) -> Batch:
    follower, resends = secrets.token_hex(16), 0

    def look(batch: Batch) -> Batch:
        nonlocal resends
        try:
            found = client.batch(batch.id, follower=follower)
        except ServiceError as error:
            if error.status != 404 or resends == _RESENDS:
                raise
        else:
            if not found.has_lost_rows or resends == _RESENDS:
                return found
        resends += 1
        return client.submit_batch(body)

    def cancel(batch: Batch) -> None:
        client.deadline = min(deadline, 10)
        with contextlib.suppress(ServiceError):
            client.cancel_batch(batch.id, follower=follower)

    with Client(server, deadline=deadline) as client:
        return _follow(client.submit_batch(body), look, cancel, say)


def _here(form: BatchRequest, jobs: int, say: Progress) -> Batch:
    from shardplan_workers.worker import Worker  # slow to import

    settings = Settings.read()
    models = (row.get("model", ()) for row in form.rows())
    captures = any(isinstance(model, str) or "config" in model for model in models)
    changes = {"redis_url": None, "preload_torch": captures and settings.preload_torch}
    store = Store.open(settings.model_copy(update=changes))
    store.check_format()
    started = submit_batch(store, Checker(store, trusted=True).entries(form), ANONYMOUS)
    if started.ended:
        return started
    follower = secrets.token_hex(16)
    with Worker(store, jobs=jobs, validates=False, preload=PRELOAD).in_background() as is_working:

        def look(batch: Batch) -> Batch:
            follow_batch(store, batch.id, follower)
            if not is_working() or (found := read_batch(store, batch.id)) is None:
                raise ShardplanError("The batch's worker or store was lost. The same command resumes it.")
            return found

        return _follow(started, look, lambda batch: cancel_batch(store, batch.id, ANONYMOUS, follower), say)


def _follow(
    batch: Batch, look: Callable[[Batch], Batch], cancel: Callable[[Batch], object], say: Progress
) -> Batch:
    printed = time.monotonic()
    for number in (signal.SIGTERM, signal.SIGHUP):  # or the next batch here would run this one's rows first
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        while not (batch := look(batch)).ended:
            say(Update(_summary(batch)))
            if not sys.stderr.isatty() and time.monotonic() - printed > _LINE_SECONDS:
                echo(_summary(batch), err=True)
                printed = time.monotonic()
            time.sleep(0.5)
    except KeyboardInterrupt:
        cancel(batch)
        raise
    return batch


def _summary(batch: Batch) -> str:
    counts = ", ".join(f"{count} {state}" for state, count in sorted(batch.counts.items()))
    return f"{batch.finished} of {batch.total} rows ended: {counts}"
