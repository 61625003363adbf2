"""Logs as one JSON object a line, on stderr. Users' text is escaped, so it cannot forge a line."""

import atexit
import contextlib
import json
import logging
import os
import queue
import threading
from datetime import UTC, datetime
from typing import Any

_logger = logging.getLogger("shardplan")


def log(event: str, level: int = logging.INFO, *, trace: bool = False, **fields: Any) -> None:
    _logger.log(level, event, exc_info=trace, extra={"fields": fields})


def start_logging(level: str) -> None:
    logging.getLogger().addHandler(_JsonLines())
    _logger.setLevel(level.upper())


class _JsonLines(logging.Handler):
    """A thread writes, and lines are dropped if nobody reads them: a full pipe must not stop the service."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: queue.Queue[bytes] = queue.Queue(10_000)
        self.closing = threading.Event()
        self.writer = threading.Thread(target=self._write, daemon=True)
        self.writer.start()
        atexit.register(self._drain)

    def emit(self, record: logging.LogRecord) -> None:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["trace"] = logging.Formatter().formatException(record.exc_info)
        with contextlib.suppress(queue.Full):
            self.lines.put_nowait(json.dumps(line, default=str).encode() + b"\n")

    def _write(self) -> None:
        last = False
        while not last:
            last = self.closing.wait(0.1)
            with contextlib.suppress(OSError):
                while not self.lines.empty():
                    os.write(2, self.lines.get())

    def _drain(self) -> None:
        self.closing.set()
        self.writer.join(1)
