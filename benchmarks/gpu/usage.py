"""Measures how busy the processes and the GPU are during a row, to show which of them limits it."""

import asyncio
import os
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import psutil

from gpu.results import Note

GPU_POLL_S = 0.25


@asynccontextmanager
async def noting_usage(processes: dict[str, psutil.Process], note: Note) -> AsyncIterator[None]:
    """Notes each process's CPU time as a percentage of one core, and the share of time in which a kernel ran."""
    readings: list[int] = []
    polling = asyncio.create_task(_poll_gpu(readings))
    began_s, before_s = time.perf_counter(), {name: _cpu_s(process) for name, process in processes.items()}
    try:
        yield
    finally:
        polling.cancel()
    seconds = time.perf_counter() - began_s
    for name, process in processes.items():
        note(f"{name}_cpu_percent", 100 * (_cpu_s(process) - before_s[name]) / seconds)
    if readings:
        note("gpu_busy_percent", statistics.mean(readings))


def _cpu_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


async def _poll_gpu(readings: list[int]) -> None:
    """The engine spins while it waits for the GPU, so its CPU time alone can't tell which of the two is behind."""
    try:
        import pynvml
    except ImportError:
        return
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    # On a thread, since the driver can take milliseconds, which would count toward a first token.
    with suppress(pynvml.NVMLError):
        await asyncio.to_thread(pynvml.nvmlInit)
        is_index = visible.isdigit()
        gpu = pynvml.nvmlDeviceGetHandleByIndex(int(visible)) if is_index else pynvml.nvmlDeviceGetHandleByUUID(visible)
        while True:
            await asyncio.sleep(GPU_POLL_S)
            readings.append((await asyncio.to_thread(pynvml.nvmlDeviceGetUtilizationRates, gpu)).gpu)
