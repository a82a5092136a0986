"""A run, from opening the files to the summary."""

import asyncio
import signal
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from pathlib import Path

from headway.batch.errors import BatchError
from headway.batch.input_file import InputFile, read_input
from headway.batch.lines import Defaults, InputLine
from headway.batch.output_file import Ledger, open_output
from headway.batch.progress import ProgressReport
from headway.batch.results import Result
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
        _run_until_signalled(_Job(requests, ledger, progress).run(open_server, concurrency))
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


class _Job:
    def __init__(self, requests: InputFile, ledger: Ledger, progress: ProgressReport) -> None:
        self._requests = requests
        self._ledger = ledger
        self._progress = progress

    async def run(self, open_server: OpenServer, concurrency: int | None) -> None:
        missing = self._ledger.missing()
        # Only so many are open at once, so the server alone couldn't put an urgent last line first.
        to_send = sorted((line for line in missing if not line.problem), key=lambda line: line.priority)
        async with AsyncExitStack() as stack:
            server = await stack.enter_async_context(open_server()) if to_send else None
            self._ledger.tidy()  # only now, so that a run that can't start changes nothing
            stack.callback(self._progress.log_summary)
            stack.enter_context(self._progress.shown())
            for line in missing:
                if line.problem:
                    self._record(Result(line, problem=line.problem))
            if server:
                await self._send_all(server, to_send, concurrency or server.concurrency)

    async def _send_all(self, server: Server, lines: list[InputLine], concurrency: int) -> None:
        sender, queue = Sender(server), iter(lines)
        try:
            async with asyncio.TaskGroup() as tasks:
                watching = tasks.create_task(server.watch())
                count = min(concurrency, len(lines))
                await asyncio.wait([tasks.create_task(self._work(sender, queue)) for _ in range(count)])
                watching.cancel()
        except* HeadwayError as errors:
            raise errors.exceptions[0] from None

    async def _work(self, sender: Sender, queue: Iterator[InputLine]) -> None:
        for line in queue:
            self._record(await sender.send(line, self._requests.body_of(line)))
            await asyncio.sleep(0)  # in process, a refusal never yields, and a run of them would shut out Ctrl-C

    def _record(self, result: Result) -> None:
        self._ledger.record(result)
        self._progress.count(result)
