"""`shardplan serve` and `shardplan worker`. Each imports its slow parts only when run, so `--help` is fast."""

import ipaddress
import logging
import os
import signal
import socket
import threading
from pathlib import Path
from typing import Annotated

from typer import Option, echo

from shardplan.errors import InputError
from shardplan_service.cli.terminal import check_output
from shardplan_workers.logs import log, start_logging
from shardplan_workers.settings import Settings
from shardplan_workers.store.job_store import Store
from shardplan_workers.store.records import StoreUnavailableError

PRELOAD = ("shardplan_service.cli.main",)
"""Each job's process imports the program's main module again, unless it was forked with it."""
Jobs = Annotated[
    int | None, Option(min=0, max=256, help="Plans to make at once. Default: the cores, up to 4.")
]


def usual_jobs() -> int:
    return min(os.cpu_count() or 1, 4)


def serve(
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    jobs: Jobs = None,
    allow_no_keys: Annotated[
        bool, Option("--allow-no-keys", help="Serve beyond loopback without SHARDPLAN_API_KEYS.")
    ] = False,
) -> None:
    """Serve plans over HTTP. Without SHARDPLAN_REDIS_URL it also runs a worker, unless --jobs is 0."""
    from shardplan_service import server
    from shardplan_service.app import create_app

    settings = Settings.read()
    app = create_app(settings.model_copy(update={"allowed_hosts": f"{settings.allowed_hosts},{host}"}))
    if settings.redis_url and jobs:
        raise InputError("With SHARDPLAN_REDIS_URL, `shardplan worker` does the work. Give --jobs to it.")
    with _bound(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if not (ipaddress.ip_address(address).is_loopback or settings.api_keys or allow_no_keys):
            raise InputError(
                f"Anyone who can reach {address} could use this server, since it has no keys. "
                "Set SHARDPLAN_API_KEYS to name:key, or add --allow-no-keys."
            )
        _start(app.state.store)
        listener.listen(2048)
        echo(f"Serving on http://{f'[{address}]' if ':' in address else address}:{port}", err=True)
        _caution(app.state.store)
        server.run(app, listener, 0 if settings.redis_url else usual_jobs() if jobs is None else jobs)


def worker(
    jobs: Jobs = None,
    validations: Annotated[bool, Option(help="Whether it also validates plans.")] = True,
    address: Annotated[
        str | None, Option(help="Where other workers reach this one. Default: the host's name.")
    ] = None,
    alive_file: Annotated[Path | None, Option(help="Touched at each heartbeat, for a probe.")] = None,
    until_input_ends: Annotated[bool, Option("--until-input-ends", hidden=True)] = False,
) -> None:
    """Make and validate the plans that servers on the same store ask for."""
    from shardplan_workers.worker import Worker

    if jobs == 0 and not validations:
        raise InputError("With --jobs 0 and --no-validations this worker would do nothing. Leave one out.")
    check_output(alive_file)
    _start(store := Store.open(Settings.read()))
    _caution(store)
    count = usual_jobs() if jobs is None else jobs
    loop = Worker(
        store, jobs=count, validates=validations, address=address, preload=PRELOAD, alive_file=alive_file
    )

    def stop(*_: object) -> None:
        if loop.stopping.is_set():  # asked twice
            loop.drain_seconds = 0
        threading.Thread(target=loop.stopping.set).start()  # the interrupted thread may hold the event's lock

    def stop_with_server() -> None:
        os.read(0, 1)
        loop.drain_seconds = 0
        loop.stopping.set()

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    if until_input_ends:
        threading.Thread(target=stop_with_server, daemon=True).start()
    loop.run()


def _bound(host: str, port: int) -> socket.socket:
    """Not listening yet, so that an address that is refused was never open."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InputError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Try another --port or --host."
        ) from error
    return listener


def _start(store: Store) -> None:
    """Redis may come up after us, but a file that cannot be used will stay so."""
    start_logging(store.settings.log_level)
    try:
        store.check_format()
    except StoreUnavailableError as error:
        if not store.settings.redis_url:
            raise InputError(str(error)) from error


def _caution(store: Store) -> None:
    try:
        cautions = store.records.cautions()
    except StoreUnavailableError as error:
        cautions = [str(error)]
    for caution in cautions:
        log(caution, logging.WARNING)
