"""The row of urgent requests behind bulk jobs: their first tokens, and what they cost the bulk jobs."""

import asyncio
import random
import statistics
import time
from typing import NamedTuple

from gpu.client import Client
from gpu.results import Note
from gpu.scale import Load, Scale

URGENT, BULK = -1, 1
SETTLING_SHARE = 1 / 32  # of the jobs. Once they have ended, the rest are queued and end at a steady rate


class Progress(NamedTuple):
    jobs: int
    at_s: float


class Backlog:
    """Bulk jobs, each of which is replaced when it ends, so that every urgent request finds all of them ahead."""

    def __init__(self, client: Client, load: Load, group: asyncio.TaskGroup) -> None:
        self._progress = Progress(0, 0)
        self._job_ended = asyncio.Event()
        self._senders = [group.create_task(self._send_jobs(client, load)) for _ in range(load.requests)]

    async def next_progress(self) -> Progress:
        """Waits until a job ends, so that the time between two calls holds a whole number of jobs."""
        self._job_ended.clear()
        await self._job_ended.wait()
        return self._progress

    def cancel(self) -> None:
        for sender in self._senders:
            sender.cancel()

    async def _send_jobs(self, client: Client, load: Load) -> None:
        while True:
            await client.complete(client.new_prompt(load.tokens_in), load.tokens_out, priority=BULK)
            self._progress = Progress(self._progress.jobs + 1, time.perf_counter())
            self._job_ended.set()


async def urgent(client: Client, scale: Scale, note: Note) -> None:
    idle_ms = await _first_tokens_ms(client, scale.urgent, scale.urgent_pause_s / 10)
    note("idle_ttft_ms", statistics.median(idle_ms))

    async with asyncio.TaskGroup() as group:
        backlog = Backlog(client, scale.bulk, group)
        while (start := await backlog.next_progress()).jobs < SETTLING_SHARE * scale.bulk.requests:
            pass
        # The bulk jobs run alone both before and after, so that a GPU that slows as it heats favours neither figure.
        await asyncio.sleep(scale.bulk_alone_s)
        note("open_bulk_jobs", await client.open_requests())
        before = await backlog.next_progress()
        loaded_ms = await _first_tokens_ms(client, scale.urgent, scale.urgent_pause_s)
        note("median_ttft_ms", statistics.median(loaded_ms))
        note("worst_ttft_ms", max(loaded_ms))
        after = await backlog.next_progress()
        await asyncio.sleep(scale.bulk_alone_s)
        end = await backlog.next_progress()
        backlog.cancel()

    note("urgent_per_s", len(loaded_ms) / (after.at_s - before.at_s))
    note("bulk_alone_tokens_per_s", tokens_per_s(scale.bulk, (start, before), (after, end)))
    note("bulk_tokens_per_s", tokens_per_s(scale.bulk, (before, after)))


def tokens_per_s(load: Load, *spans: tuple[Progress, Progress]) -> float:
    jobs = sum(end.jobs - start.jobs for start, end in spans)
    return jobs * (load.tokens_in + load.tokens_out) / sum(end.at_s - start.at_s for start, end in spans)


async def _first_tokens_ms(client: Client, load: Load, mean_pause_s: float) -> list[float]:
    """One request at a time. The pauses are random, so that they arrive at any point of a step."""
    rng, times_ms = random.Random(0), []
    for _ in range(load.requests):
        await asyncio.sleep(mean_pause_s * rng.uniform(0.5, 1.5))
        reply = await client.complete(client.new_prompt(load.tokens_in), load.tokens_out, priority=URGENT)
        times_ms.append(reply.ttft_ms)
    return times_ms
