"""Sets up the log on stderr, as text or as JSON."""

import json
import logging
import math
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, Literal, TextIO

import typer

logger = logging.getLogger(__name__)

LogFormat = Literal["text", "json"]
STDERR = 2
LAST_WORDS_S = 1  # a child that outlives us would keep the pipe open for ever


class JsonFormatter(logging.Formatter):
    """One object a line. What a record brings as `extra={"fields": {...}}` goes beside the standard keys."""

    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        for name, value in getattr(record, "fields", {}).items():
            entry.setdefault(name, None if isinstance(value, float) and not math.isfinite(value) else value)
        return json.dumps(entry, default=str)


@contextmanager
def logging_to_stderr(log_format: LogFormat) -> Iterator[None]:
    logging.getLogger("headway").setLevel(logging.INFO)
    if log_format == "text":
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
        yield
        return
    # Never closed, since the log may be written until the process ends.
    stderr = open(os.dup(STDERR), "w", encoding="ascii")  # noqa: SIM115
    handler = logging.StreamHandler(stderr)
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    with _other_output_logged(stderr):
        try:
            yield
        except typer.Exit:
            raise
        except Exception:
            logger.exception("Headway has failed")
            raise typer.Exit(1) from None


@contextmanager
def _other_output_logged(stderr: TextIO) -> Iterator[None]:
    """Libraries, native code and the engine process write to the descriptor itself, so a pipe takes its place."""
    reading, writing = os.pipe()
    os.dup2(writing, STDERR)
    os.close(writing)
    relay = threading.Thread(target=_log_lines, args=[reading], daemon=True)
    relay.start()
    try:
        yield
    finally:
        sys.stderr.flush()
        os.dup2(stderr.fileno(), STDERR)
        relay.join(LAST_WORDS_S)


def _log_lines(descriptor: int) -> None:
    with open(descriptor, encoding="utf-8", errors="replace") as pipe:
        for line in pipe:
            if line.strip():
                logging.getLogger("headway.stderr").info("%s", line.rstrip())
