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


@dataclass
class Server:
    process: psutil.Process
    log_file: Path
    port: int

    def log(self) -> list[dict]:
        return [json.loads(line) for line in self.log_file.read_text().splitlines() if line.startswith("{")]

    def resident_mb(self) -> float:
        return sum(each.memory_info().rss for each in (self.process, *self.process.children(recursive=True))) / 1e6


@asynccontextmanager
async def serve(model: str, *flags: str) -> AsyncIterator[Server]:
    command = [sys.executable, "-m", "headway", "serve", model, "--port", "0", "--log-format", "json", *flags]
    with tempfile.NamedTemporaryFile("r") as log, open(log.name, "a") as sink:  # noqa: ASYNC230
        process = await asyncio.create_subprocess_exec(*command, stdout=sink, stderr=subprocess.STDOUT)
        try:
            text = ""
            while not (ready := re.search(r"Ready at http://[\d.]+:(\d+)", text := text + log.read())):
                if process.returncode is not None:
                    sys.exit(text)
                await asyncio.sleep(0.2)
            yield Server(psutil.Process(process.pid), Path(log.name), int(ready[1]))
        finally:
            if process.returncode is None:
                process.terminate()
            await process.wait()
