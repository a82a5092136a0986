"""A run's progress bar, and its summary in the log."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from headway.batch.lines import Result

logger = logging.getLogger(__name__)

LOG_PERIOD_S = 10
MAX_ERRORS_SHOWN = 5


class ProgressReport:
    """Counts results, for a bar on a terminal and for a line in the log now and then elsewhere."""

    def __init__(self, total: int, done_before: int) -> None:
        self._total = total
        self._done_before = done_before
        self._succeeded = done_before
        self._failed = 0
        self._cancelled = 0
        self.failed_by_server = 0
        self._first_errors: list[str] = []
        self._logged_s = time.monotonic()
        console = Console(stderr=True)
        columns = (BarColumn(), MofNCompleteColumn(), "{task.description}", TimeElapsedColumn(), TimeRemainingColumn())
        self._bar = Progress(*columns, console=console, refresh_per_second=2, disable=not console.is_terminal)

    @property
    def missing(self) -> int:
        return self._total - self._succeeded - self._failed - self._cancelled

    @contextmanager
    def shown(self) -> Iterator[None]:
        self._task = self._bar.add_task("", total=self._total, completed=self._total - self.missing)
        with self._bar:
            yield

    def count(self, result: Result) -> None:
        if not result.problem:
            self._succeeded += 1
        elif result.was_cancelled:
            self._cancelled += 1
        else:
            self._failed += 1
            self.failed_by_server += result.is_servers_fault
            if self._failed <= MAX_ERRORS_SHOWN:
                self._first_errors.append(f"Line {result.line.number}: {_printable(result.problem.message[:300])}")
        self._bar.update(self._task, advance=1, description=self._unsuccessful())
        if self._bar.disable and time.monotonic() - self._logged_s >= LOG_PERIOD_S:
            self._logged_s = time.monotonic()
            logger.info("%s", self._counts())

    def log_summary(self) -> None:
        for error in self._first_errors:
            logger.warning("%s", error)
        earlier = f" ({self._done_before:,} in an earlier run)" if self._done_before else ""
        advice = ". Run the same command again to go on" if self.missing else ""
        logger.info("%s%s", self._counts(earlier), advice)

    def _counts(self, earlier: str = "") -> str:
        done = f"{self._total - self.missing:,}/{self._total:,} lines"
        return f"{done}: {self._succeeded:,} succeeded{earlier}, {self._unsuccessful()}, {self.missing:,} missing"

    def _unsuccessful(self) -> str:
        return f"{self._failed:,} failed" + (f", {self._cancelled:,} cancelled" if self._cancelled else "")


def _printable(text: str) -> str:
    """A message may quote the line, which must not steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
