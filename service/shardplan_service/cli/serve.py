"""`shardplan serve`."""

import socket
from typing import Annotated

import typer

from shardplan.errors import InputError


def serve(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
) -> None:
    """Serve plans over HTTP."""
    import uvicorn  # the other commands need neither of these

    from shardplan_service.app import create_app

    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Try another --port or --host."
        ) from error
    address = f"[{host}]" if ":" in host else host
    typer.echo(f"Serving on http://{address}:{listener.getsockname()[1]}", err=True)
    uvicorn.Server(uvicorn.Config(create_app(), log_level="warning")).run([listener])
