"""Runs the parts that are processes of their own: the stages, and the tests that use a GPU."""

import asyncio
import importlib.util
import json
import os
import signal
import subprocess
import sys
from collections import deque
from contextlib import suppress
from pathlib import Path

import psutil

from gpu.parts import Stage
from gpu.results import Note

ROOT = Path(__file__).resolve().parents[2]
GPU_TESTS = ("tests/**/test_cuda*.py", "tests/sampling/test_batched*.py")
MAX_TEST_WORKERS = 8
INTERRUPT_S = 5
TAIL_LINES = 40
MAX_LINE_BYTES = 1 << 24


class ChildError(Exception):
    """A process failed. The message is the end of its output."""


async def run_stage(stage: Stage, flags: tuple[str, ...], note: Note, *, is_rehearsal: bool) -> None:
    arguments = ["-m", f"gpu.{stage.module}", stage.name, *flags, *["--rehearse"] * is_rehearsal]
    await run_python(arguments, ROOT / "benchmarks", note)


async def run_tests(note: Note, *, is_rehearsal: bool) -> None:
    """A rehearsal only collects them, since `make test` runs them under the interpreter."""
    arguments = ["-m", "pytest", "-q", "--tb=short", "--maxfail=20", "--timeout=120", *find_tests(ROOT)]
    arguments += ["--collect-only", "-q"] if is_rehearsal else ["--gpu"]
    workers = min((os.cpu_count() or 1) // 2, MAX_TEST_WORKERS)
    if workers > 1 and not is_rehearsal and importlib.util.find_spec("xdist"):  # compiling takes most of their time
        arguments += ["--numprocesses", str(workers)]
    last_line = await run_python(arguments, ROOT, note)
    note("summary", "collected, not run" if is_rehearsal else last_line)


def find_tests(root: Path) -> list[str]:
    """Without those that only compile kernels, which need no GPU."""
    files = {file for pattern in GPU_TESTS for file in root.glob(pattern) if "compile" not in file.name}
    return sorted(str(file.relative_to(root)) for file in files)


async def run_python(arguments: list[str], folder: Path, note: Note) -> str:
    """Notes the figures that the process prints, passes on its other output, and returns the last line of that."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-u", *arguments),
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        limit=MAX_LINE_BYTES,
    )
    tail: deque[str] = deque([""], maxlen=TAIL_LINES)

    async def read_to_the_end() -> None:
        async for raw in process.stdout:
            line = raw.decode(errors="replace").rstrip()
            if line.startswith('{"figure"'):
                note(*json.loads(line).values())
            elif line:
                print(line, flush=True)
                tail.append(line)
        await process.wait()

    try:
        await read_to_the_end()
    finally:
        if process.returncode is None:
            family = _family_of(process.pid)
            with suppress(TimeoutError, ProcessLookupError):
                process.send_signal(signal.SIGINT)  # pytest then reports the failures so far
                await asyncio.wait_for(read_to_the_end(), INTERRUPT_S)
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            await process.wait()
    if process.returncode:
        raise ChildError("\n".join(tail).strip() or f"It exited with status {process.returncode}.")
    return tail[-1]


def _family_of(pid: int) -> list[psutil.Process]:
    try:
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []
