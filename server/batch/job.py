"""Runs a batch, from opening the files to the summary."""

import asyncio
import signal
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from functools import partial
from pathlib import Path

from headway.batch.errors import BatchError
from headway.batch.files import InputFile, Ledger, open_output, read_input
from headway.batch.lines import Defaults, InputLine, Result
from headway.batch.progress import ProgressReport
from headway.batch.sender import Sender, Server
from headway.errors import HeadwayError

OpenServer = Callable[[], AbstractAsyncContextManager[Server]]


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
