"""Checks and times the Batch API with OpenAI's client, on servers of its own. docs/performance.md has the results."""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import partial
from pathlib import Path

import aiohttp
import openai
from pairs import compare
from servers import MODEL, Server, serve
from workloads import SLOTS, complete, connect

FLAGS = ("--max-num-seqs", str(SLOTS), "--max-model-len", "4096")
ENDED = ("completed", "failed", "expired", "cancelled")
WORDS = ("time", "year", "people", "way", "day", "thing", "life", "child", "world", "school", "state", "family")


def client_of(server: Server) -> openai.AsyncOpenAI:
    return openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="unused", max_retries=0)


def lines_of(bodies: Iterable[dict]) -> Iterable[bytes]:
    for number, body in enumerate(bodies):
        line = {"custom_id": str(number), "method": "POST", "url": "/v1/completions", "body": body}
        yield json.dumps(line).encode() + b"\n"


def random_bodies(count: int, tokens_out: int) -> list[dict]:
    """The requests of the workloads `batch` and `urgent`."""
    fields = {"max_tokens": tokens_out, "temperature": 0, "ignore_eos": True, "logit_bias": {"1000": 100}}
    return [{"prompt": random.choices(range(1000, 30000), k=128), **fields} for _ in range(count)]


async def submit(client: openai.AsyncOpenAI, content: object, **extra_body: object) -> str:
    file = await client.files.create(file=("in.jsonl", content), purpose="batch")
    settings = {"endpoint": "/v1/completions", "completion_window": "24h", "extra_body": extra_body}
    return (await client.batches.create(input_file_id=file.id, **settings)).id


async def wait_for(client: openai.AsyncOpenAI, id: str, statuses: tuple[str, ...] = ENDED) -> openai.types.Batch:
    while (batch := await client.batches.retrieve(id)).status not in statuses:  # noqa: ASYNC110
        await asyncio.sleep(0.25)
    return batch


async def kills(start: partial, rounds: int) -> None:
    """2,000 lines, half of them sampled, while the server is killed at random moments. Then they are sent directly."""
    rng = random.Random()
    prompts = (" ".join(rng.choices(WORDS, k=rng.randint(2, 8))) for _ in range(2000))
    bodies = [{"prompt": text, "max_tokens": 4} for text in prompts]
    for number, body in enumerate(bodies):
        body |= {"temperature": 1, "seed": number} if number % 2 else {"temperature": 0}
    batch_id = None
    for _ in range(rounds):
        async with start() as server, client_of(server) as client:
            batch_id = batch_id or await submit(client, b"".join(lines_of(bodies)))
            await asyncio.sleep(rng.uniform(0, 6))
            batch = await client.batches.retrieve(batch_id)
            server.process.kill()
        print(f"Killed while {batch.status}, with {batch.request_counts.completed} results saved", flush=True)
    async with start() as server, client_of(server) as client:
        batch = await wait_for(client, batch_id)
        results = [json.loads(line) for line in (await client.files.content(batch.output_file_id)).iter_lines()]
        direct = []
        for first in range(0, len(bodies), 100):
            direct += await asyncio.gather(
                *(client.completions.create(model=MODEL, **each) for each in bodies[first : first + 100])
            )
    texts = {int(each["custom_id"]): each["response"]["body"]["choices"][0]["text"] for each in results}
    equal = sum(texts.get(number) == reply.choices[0].text for number, reply in enumerate(direct))
    print(f"{batch.status}: {len(results)} results for {len(texts)} lines, {equal} equal to a direct request's")
    if not len(results) == equal == len(bodies):
        raise SystemExit(1)


async def throughput(start: partial, rounds: int) -> None:
    """From the upload's start until the client has the output file, against the same requests sent at once."""

    async def direct_s(count: int) -> float:
        began_s = time.perf_counter()
        await asyncio.gather(*(complete(http, 128, 64) for _ in range(count)))
        return time.perf_counter() - began_s

    async def batch_s(count: int) -> float:
        began_s = time.perf_counter()
        batch = await wait_for(client, await submit(client, b"".join(lines_of(random_bodies(count, 64)))))
        await client.files.content(batch.output_file_id)
        if batch.usage.output_tokens != 64 * count:
            raise RuntimeError(f"The batch ended as {batch}.")
        return time.perf_counter() - began_s

    async with start() as server, client_of(server) as client, connect(server.port) as http:
        await batch_s(2)
        print("| Lines | Direct, ms | Batch, ms | Speed-up | 95% interval | Pairs |\n|---|---|---|---|---|---|")
        for count, pairs in ((2 * SLOTS, rounds), (6 * SLOTS, max(2, rounds // 3))):
            await compare(str(count), partial(direct_s, count), partial(batch_s, count), pairs)


async def urgent(start: partial, rounds: int) -> None:
    """Eight short requests, 2 s apart, beside bulk work that comes as 64 plain requests or as a batch."""

    @contextlib.asynccontextmanager
    async def plain() -> AsyncIterator[None]:
        tasks = [asyncio.create_task(complete(http, 128, 192, priority=20)) for _ in range(4 * SLOTS)]
        yield
        for task in tasks:
            task.cancel()

    @contextlib.asynccontextmanager
    async def batch() -> AsyncIterator[None]:
        id = await submit(client, b"".join(lines_of(random_bodies(4 * SLOTS, 192))), priority=20)
        yield
        await client.batches.cancel(id)
        await wait_for(client, id)

    timings = {plain: [], batch: []}
    async with start() as server, client_of(server) as client, connect(server.port) as http:
        for bulk in itertools.islice(itertools.cycle((plain, batch, batch, plain)), 2 * rounds):
            async with bulk():
                await asyncio.sleep(4)
                probes = []
                for _ in range(8):
                    await asyncio.sleep(2)
                    probes.append(asyncio.create_task(complete(http, 32, 16, priority=0)))
                timings[bulk] += await asyncio.gather(*probes)
    for bulk, found in timings.items():
        first_ms = [1000 * each.first_token_s for each in found]
        whole_ms = 1000 * statistics.median(each.total_s for each in found)
        print(
            f"Beside {bulk.__name__}: first token {statistics.median(first_ms):.0f} ms at the median and "
            f"{max(first_ms):.0f} at worst, whole reply {whole_ms:.0f} ms, of {len(found)} requests"
        )


async def upload(start: partial, rounds: int) -> None:
    """Files of 4 kB lines, until their batches have started: on an idle server, and then beside a stream."""
    async with start() as server, client_of(server) as client, connect(server.port) as http:
        await wait_for(client, await submit(client, b"".join(lines_of(random_bodies(2, 2)))))
        with _large_file(5000) as small, _large_file(50_000) as large:
            before_mb, growth_mb, seconds = _frontend_mb(server), [], {small: [], large: []}
            watching = asyncio.create_task(_note_growth(server, before_mb, growth_mb))
            for file in rounds * (large, small):
                began_s = time.perf_counter()
                batch = await _start_batch(client, file)
                seconds[file].append(time.perf_counter() - began_s)
                await _remove(client, batch)
            watching.cancel()
            small_s, large_s = map(statistics.median, seconds.values())
            print(
                f"{large.stat().st_size / 1e6:.0f} MB: {large_s:.1f} s, or {large_s / small_s:.1f} times a tenth's time"
            )
            print(f"The frontend's memory grew by at most {max(growth_mb):.0f} MB", flush=True)
            alone = await _gaps_ms_until(asyncio.create_task(asyncio.sleep(120)), http)
            starting = asyncio.create_task(_start_batch(client, large))
            began_s, beside = time.perf_counter(), await _gaps_ms_until(starting, http)
            loaded_s = time.perf_counter() - began_s
    for name, gaps in ((f"beside the upload, which took {loaded_s:.0f} s", beside), ("alone", alone)):
        median, p99 = statistics.median(gaps), statistics.quantiles(gaps, n=100)[-1]
        worst = ", ".join(f"{gap:.0f}" for gap in sorted(gaps)[-5:])
        print(f"A stream's gaps {name}: median {median:.1f} ms, 99th percentile {p99:.1f}, worst {worst}")


@contextlib.contextmanager
def _large_file(count: int) -> Iterator[Path]:
    bodies = ({"prompt": " ".join(random.choices(WORDS, k=900))[:3895], "max_tokens": 8} for _ in range(count))
    with tempfile.NamedTemporaryFile() as file:
        file.writelines(lines_of(bodies))
        file.flush()
        yield Path(file.name)


async def _start_batch(client: openai.AsyncOpenAI, path: Path) -> openai.types.Batch:
    with path.open("rb") as file:
        return await wait_for(client, await submit(client, file), ("in_progress",))


async def _remove(client: openai.AsyncOpenAI, batch: openai.types.Batch) -> None:
    await client.batches.cancel(batch.id)
    for id in (batch.input_file_id, (await wait_for(client, batch.id)).error_file_id):
        await client.files.delete(id)
    await asyncio.sleep(batch.request_counts.total / 10_000)  # while they are purged


def _frontend_mb(server: Server) -> float:
    return server.process.memory_info().rss / 1e6


async def _note_growth(server: Server, before_mb: float, growth_mb: list[float]) -> None:
    while True:
        growth_mb.append(_frontend_mb(server) - before_mb)
        await asyncio.sleep(0.05)


async def _gaps_ms_until(end: asyncio.Task, http: aiohttp.ClientSession) -> list[float]:
    """Of streams of 500 tokens, one after another."""
    gaps, body = [], random_bodies(1, 500)[0] | {"stream": True}
    while not end.done():
        times_s = []
        async with http.post("/v1/completions", json=body, raise_for_status=True) as reply:
            async for line in reply.content:
                if end.done():
                    break
                if line.startswith(b"data: {"):
                    times_s.append(time.perf_counter())
        gaps += [1000 * (later - earlier) for earlier, later in itertools.pairwise(times_s)]
    return gaps


async def main() -> None:
    checks = {check.__name__: check for check in (kills, throughput, urgent, upload)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--rounds", type=int, default=5, help="how many kills, or pairs of runs")
    parser.add_argument("--database-url", help="an empty database to use, in place of a temporary SQLite")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        url = arguments.database_url or f"sqlite:///{folder}/headway.db"
        await checks[arguments.check](partial(serve, MODEL, *FLAGS, "--database-url", url), arguments.rounds)


if __name__ == "__main__":
    asyncio.run(main())
