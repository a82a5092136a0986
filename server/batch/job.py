"""Runs a batch, from opening the files to the summary, and shows its progress."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from headway.batch.files import InputFile, Ledger, open_output, read_input
from headway.batch.lines import Defaults, InputLine, Result
from headway.batch.sender import Sender, Server
from headway.errors import BatchError, HeadwayError

logger = logging.getLogger(__name__)

LOG_PERIOD_S = 10
MAX_ERRORS_SHOWN = 5

OpenServer = Callable[[], AbstractAsyncContextManager[Server]]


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


def run_job(source: Path, target: Path, defaults: Defaults, open_server: OpenServer, concurrency: int | None) -> None:
    """Raises `HeadwayError` if running again could get more lines their answer."""
    with suppress(OSError):  # a file that is missing is not the other one
        if source.samefile(target):
            raise BatchError(f"{target} is the input too. Name another file with -o.")
    with read_input(source, defaults) as requests, open_output(target) as output:
        ledger = Ledger(requests.lines, output)
        progress = ProgressReport(len(requests.lines), done_before=len(requests.lines) - len(ledger.missing()))
        _run_until_signalled(_answer_missing(requests, ledger, progress, open_server, concurrency))
        ledger.tidy()
    if progress.failed_by_server:
        raise BatchError(f"The server failed on {progress.failed_by_server:,} of the lines. Run again to retry them.")


def _run_until_signalled(work: Coroutine[None, None, None]) -> None:
    """Makes SIGTERM as orderly as asyncio makes Ctrl-C."""

    async def run() -> None:
        task = asyncio.create_task(work)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        await task

    try:
        asyncio.run(run())
    except asyncio.CancelledError:
        raise SystemExit(128 + signal.SIGTERM) from None


async def _answer_missing(
    requests: InputFile, ledger: Ledger, progress: ProgressReport, open_server: OpenServer, concurrency: int | None
) -> None:
    def record(result: Result) -> None:
        ledger.record(result)
        progress.count(result)

    async def work(sender: Sender, queue: Iterator[InputLine]) -> None:
        for line in queue:
            record(await sender.send(line, requests.body_of(line)))
            await asyncio.sleep(0)  # in process, a refusal never yields, and a run of them would shut out Ctrl-C

    missing = ledger.missing()
    # Only so many are open at once, so the server alone couldn't put an urgent last line first.
    to_send = sorted((line for line in missing if not line.problem), key=lambda line: line.priority)
    async with AsyncExitStack() as stack:
        server = await stack.enter_async_context(open_server()) if to_send else None
        ledger.tidy()  # only now, so that a run that can't start changes nothing
        stack.callback(progress.log_summary)
        stack.enter_context(progress.shown())
        for line in missing:
            if line.problem:
                record(Result(line, problem=line.problem))
        if server:
            workers = min(concurrency or server.concurrency, len(to_send))
            await _run_workers(server, partial(work, Sender(server), iter(to_send)), workers)


async def _run_workers(server: Server, work: Callable[[], Coroutine[None, None, None]], count: int) -> None:
    try:
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(server.watch())
            await asyncio.wait([tasks.create_task(work()) for _ in range(count)])
            watching.cancel()
    except* HeadwayError as errors:
        raise errors.exceptions[0] from None


def _printable(text: str) -> str:
    """A message may quote the line, which must not steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
