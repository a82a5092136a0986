"""A server of a script's own, on a free loopback port."""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STOP_S = 35  # longer than the server's own drain
LAST_WORDS_LINES = 50


class ServerError(Exception):
    """A server didn't start, died, hung or failed a request."""


@dataclass
class Server:
    process: psutil.Process
    log_file: Path
    port: int

    def log(self) -> list[dict]:
        return [json.loads(line) for line in self.log_file.read_text().splitlines() if line.startswith("{")]

    def last_words(self) -> str:
        return _last_words(self.log_file)

    def resident_mb(self) -> float:
        return sum(each.memory_info().rss for each in (self.process, *self.process.children(recursive=True))) / 1e6


@asynccontextmanager
async def serve(model: str, *flags: str, stop_s: float = STOP_S) -> AsyncIterator[Server]:
    """Raises `ServerError` if it doesn't start. At the end, it has `stop_s` to stop before it is killed."""
    command = [sys.executable, "-m", "headway", "serve", model, "--port", "0", "--log-format", "json"]
    command += ["--database-url", "none", *flags]  # so that it leaves the user's own store alone
    with tempfile.NamedTemporaryFile("r") as log, open(log.name, "a") as sink:  # noqa: ASYNC230
        process = await asyncio.create_subprocess_exec(*command, stdout=sink, stderr=subprocess.STDOUT)
        try:
            text = ""
            while not (ready := re.search(r"Ready at http://[\d.]+:(\d+)", text := text + log.read())):
                if process.returncode is not None:
                    raise ServerError(f"The server didn't start. Its log ends:\n{_last_words(Path(log.name))}")
                await asyncio.sleep(0.2)
            yield Server(psutil.Process(process.pid), Path(log.name), int(ready[1]))
        finally:
            await _stop(process, stop_s)


async def _stop(process: asyncio.subprocess.Process, within_s: float) -> None:
    if process.returncode is None:
        process.terminate()
    try:
        await asyncio.wait_for(process.wait(), within_s)
    except TimeoutError:
        process.kill()  # its engine ends with it
        await process.wait()


def _last_words(log_file: Path) -> str:
    """The end of a server's log as text, without the lines of requests that had no fault."""
    lines: list[str] = []
    for line in log_file.read_text(errors="replace").splitlines():
        try:
            entry = json.loads(line)
            if "outcome" not in entry or "exception" in entry:
                lines += f"{entry['message']}\n{entry.get('exception', '')}".splitlines()
        except (ValueError, TypeError, KeyError):  # from before the log was set up
            lines.append(line)
    return "\n".join(lines[-LAST_WORDS_LINES:])
