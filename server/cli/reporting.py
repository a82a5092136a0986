"""What a command writes to stderr."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from headway.errors import HeadwayError


@contextmanager
def reporting_to_stderr() -> Iterator[None]:
    """Turns the log on, and ends a failure with one line and exit status 1."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("headway").setLevel(logging.INFO)
    try:
        yield
    except HeadwayError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
