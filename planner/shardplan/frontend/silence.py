"""Hides one thread's logs, warnings and error output. The standard library's switches would hide every thread's."""

import io
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

from shardplan.compat.patches import patched


def without_logs() -> AbstractContextManager[None]:
    return patched(logging.Logger, "isEnabledFor", lambda logger, level: False)


@contextmanager
def without_warnings() -> Iterator[None]:
    threads = {threading.get_ident()}
    # A filter's pattern for messages may be anything that has `match`.
    rule = "ignore", SimpleNamespace(match=lambda message: threading.get_ident() in threads), Warning, None, 0
    filters: Any = warnings.filters
    filters.insert(0, rule)
    try:
        yield
    finally:
        threads.clear()  # another thread's `catch_warnings` may hold a copy of the filters
        if rule in filters:
            filters.remove(rule)


@contextmanager
def quiet() -> Iterator[None]:
    """A failed export prints its half-built graph; the error that we raise says what matters."""
    with without_logs(), without_warnings(), patched(sys, "stderr", io.StringIO()):
        yield
