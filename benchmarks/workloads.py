"""Fixed workloads for an OpenAI-compatible server with 16 slots. Each returns its figures by name."""

import asyncio
import itertools
import json
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import aiohttp

SLOTS = 16
FLOOD = 10_000
Figures = dict[str, float]
# The figures that openvino_peer.py measures too, by workload.
THROUGHPUTS = {
    "single": "one stream, tokens/s",
    "prefill": "a prompt of 1,024, tokens/s",
    "batch": "32 requests, output tokens/s",
    "long_prompt": "a prompt of 8,000, tokens/s",
}


@dataclass
class Timing:
    first_token_s: float
    decode_s: float
    worst_gap_s: float

    @property
    def total_s(self) -> float:
        return self.first_token_s + self.decode_s


async def complete(http: aiohttp.ClientSession, tokens_in: int, tokens_out: int, **fields: object) -> Timing:
    """Stream one completion. The prompt is random, so that no prefix cache can help."""
    body = {
        "prompt": random.choices(range(1000, 30000), k=tokens_in),
        "max_tokens": tokens_out,
        "temperature": 0,
        "ignore_eos": True,
        "logit_bias": {"1000": 100},  # a whole word, so that no event waits for the rest of a character
        "stream": True,
        "stream_options": {"include_usage": True},
        **fields,
    }
    sent_s, times_s, usage = time.perf_counter(), [], {}
    async with http.post("/v1/completions", json=body, raise_for_status=True) as reply:
        async for line in reply.content:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                usage = event.get("usage") or usage
                if any(choice["text"] or choice["finish_reason"] for choice in event["choices"]):
                    times_s.append(time.perf_counter())
    if usage.get("completion_tokens") != tokens_out:
        raise RuntimeError(f"Expected {tokens_out} tokens, but the usage is {usage}.")
    worst_gap_s = max((later - earlier for earlier, later in itertools.pairwise(times_s)), default=0)
    return Timing(times_s[0] - sent_s, times_s[-1] - times_s[0], worst_gap_s)


def connect(port: int) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector, timeout=aiohttp.ClientTimeout(1200))


async def single(http: aiohttp.ClientSession) -> Figures:
    timings = [await complete(http, 32, 128) for _ in range(3)]
    return {THROUGHPUTS["single"]: 127 / statistics.median(timing.decode_s for timing in timings)}


async def prefill(http: aiohttp.ClientSession) -> Figures:
    timings = [await complete(http, 1024, 1) for _ in range(3)]
    return {THROUGHPUTS["prefill"]: 1024 / _median_first_token_s(timings)}


async def batch(http: aiohttp.ClientSession) -> Figures:
    start_s = time.perf_counter()
    await asyncio.gather(*(complete(http, 128, 64) for _ in range(32)))
    return {THROUGHPUTS["batch"]: 32 * 64 / (time.perf_counter() - start_s)}


async def long_prompt(http: aiohttp.ClientSession) -> Figures:
    """It needs a context of 8,192 tokens."""
    timing = await complete(http, 8000, 128)
    return {
        THROUGHPUTS["long_prompt"]: 8000 / timing.first_token_s,
        "one stream after it, tokens/s": 127 / timing.decode_s,
    }


async def urgent(http: aiohttp.ClientSession) -> Figures:
    """Short requests behind a backlog of bulk jobs that is four times the slots."""
    idle = [await complete(http, 32, 16) for _ in range(5)]
    loaded = await _probe_behind_bulk(http, idle)
    idle_s = _median_first_token_s(idle)
    return {
        "first token when idle, ms": 1000 * idle_s,
        "urgent first token under load, median, times idle": _median_first_token_s(loaded) / idle_s,
        "urgent first token under load, worst, times idle": max(timing.first_token_s for timing in loaded) / idle_s,
        "urgent reply under load, times idle": _median_total_s(loaded) / _median_total_s(idle),
    }


async def target(http: aiohttp.ClientSession) -> Figures:
    """The same, but each urgent request asks for gaps of 1.25 times those on the idle server."""
    idle = [await complete(http, 32, 16) for _ in range(5)]
    gap_ms = 1000 * statistics.median(timing.decode_s for timing in idle) / 15
    loaded = await _probe_behind_bulk(http, idle, scheduling_params={"tpot_slo_ms": 1.25 * gap_ms})
    return {"urgent reply with a tight target, times idle": _median_total_s(loaded) / _median_total_s(idle)}


async def _probe_behind_bulk(http: aiohttp.ClientSession, idle: list[Timing], **fields: object) -> list[Timing]:
    period_s = 2 if _median_total_s(idle) < 1 else 6  # so that a probe has ended before the next
    async with asyncio.TaskGroup() as group:
        bulk = [group.create_task(complete(http, 128, 192, priority=1)) for _ in range(4 * SLOTS)]
        await asyncio.sleep(4)
        probes = []
        for _ in range(8):
            await asyncio.sleep(period_s)
            probes.append(group.create_task(complete(http, 32, 16, priority=-1, **fields)))
        if all(job.done() for job in bulk):
            raise RuntimeError("The backlog ran out before the last urgent request: this machine needs a larger one.")
        loaded = await asyncio.gather(*probes)
        for job in bulk:
            job.cancel()
    return loaded


async def flood(http: aiohttp.ClientSession) -> Figures:
    """10,000 tiny bulk requests within 10 s, and then an urgent request every 2 s until they have drained."""
    idle = [await complete(http, 32, 1) for _ in range(5)]
    loaded = []
    async with asyncio.TaskGroup() as group:
        bulk: list[asyncio.Task[Timing]] = []
        while len(bulk) < FLOOD:
            bulk += (group.create_task(complete(http, 4, 1, priority=1)) for _ in range(FLOOD // 100))
            await asyncio.sleep(0.1)
        while not all(job.done() for job in bulk):
            await asyncio.sleep(2)
            loaded.append((await complete(http, 32, 1, priority=-1)).first_token_s)
    idle_s = _median_first_token_s(idle)
    first, *later = (first_token_s / idle_s for first_token_s in loaded)
    return {
        "urgent first token 2 s after a flood has been sent, times idle": first,  # its connections may still be unread
        "urgent first token while the flood drains, worst, times idle": max(later, default=first),
    }


async def stutter(http: aiohttp.ClientSession) -> Figures:
    """A long prompt arrives beside a stream of equal priority that wants a token every 50 ms."""
    alone = await complete(http, 2048, 1)
    live = asyncio.create_task(complete(http, 32, 400, scheduling_params={"tpot_slo_ms": 50}))
    await asyncio.sleep(0.5)
    beside = await complete(http, 2048, 1)
    if live.done():
        raise RuntimeError("The stream ended before the prompt did: this machine needs a longer one.")
    return {
        "a stream's worst gap beside a long prompt, ms": 1000 * (await live).worst_gap_s,
        "that prompt's first token, times its time alone": beside.first_token_s / alone.first_token_s,
    }


async def burst(http: aiohttp.ClientSession) -> Figures:
    start_s = time.perf_counter()
    await asyncio.gather(*(complete(http, 8, 4) for _ in range(1000)))
    return {"1,000 requests at once, s": time.perf_counter() - start_s}


def _median_first_token_s(timings: list[Timing]) -> float:
    return statistics.median(timing.first_token_s for timing in timings)


def _median_total_s(timings: list[Timing]) -> float:
    return statistics.median(timing.total_s for timing in timings)


WORKLOADS: dict[str, Callable[[aiohttp.ClientSession], Awaitable[Figures]]] = {
    workload.__name__: workload
    for workload in (single, prefill, batch, long_prompt, urgent, target, flood, stutter, burst)
}
