"""Whether `/load` foretells a request's wait, and whether a conversation keeps its prefix through a flood of bulk work.

`shared` and `short` send bursts of requests, ask `/load` just before each, and compare with the reply's `queue_ms`.
A wait counts as near zero if both figures are below `--near-zero-ms`. Such a request only waits for the tokenizer and
for the step under way, so its ratio says little. The share within a factor of 1.5 is printed with and without them.
"""

import argparse
import asyncio
import random
import statistics
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

import aiohttp
from servers import MODEL, serve

FACTOR, MIN_SHARE = 1.5, 0.9
TOKEN_BYTES = 23_040  # of SmolLM2-135M's KV cache on a CPU
BULK, BLOCK_TOKENS = 10, 16
Mix = Iterator[tuple[list[int], int]]  # prompts, and the lengths of their answers


def random_tokens(rng: random.Random, least: int, most: int) -> list[int]:
    return rng.choices(range(1000, 20_000), k=rng.randint(least, most))


def shared_prefixes(rng: random.Random) -> Mix:
    prefixes = [random_tokens(rng, 300, 600) for _ in range(3)]
    while True:
        yield rng.choice(prefixes) + random_tokens(rng, 10, 60), rng.randint(8, 32)


def short_of_kv(rng: random.Random) -> Mix:
    while True:
        yield random_tokens(rng, 60, 200), rng.randint(8, 40)


MIXES = {"shared": (shared_prefixes, 8, 16_384), "short": (short_of_kv, 16, 640)}  # with slots, and tokens of KV


@asynccontextmanager
async def connect(slots: int, kv_tokens: int) -> AsyncIterator[aiohttp.ClientSession]:
    flags = "--max-num-seqs", str(slots), "--kv-cache-memory-bytes", str(kv_tokens * TOKEN_BYTES)
    async with (
        serve(MODEL, *flags) as server,
        aiohttp.ClientSession(f"http://127.0.0.1:{server.port}", raise_for_status=True) as http,
    ):
        yield http


async def complete(http: aiohttp.ClientSession, prompt: list[int], max_tokens: int, priority: int = 0) -> dict:
    body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "temperature": 0, "priority": priority}
    async with http.post("/v1/completions", json=body) as response:
        return await response.json()


async def compare_waits(name: str, options: argparse.Namespace) -> bool:
    (make_mix, slots, kv_tokens), rng = MIXES[name], random.Random(options.seed)
    mix, expected_ms, replies = make_mix(rng), [], []
    async with connect(slots, kv_tokens) as http:
        end_s = time.monotonic() + options.seconds
        while time.monotonic() < end_s:
            for _ in range(rng.randint(2, 12)):
                async with http.get("/load") as response:
                    expected_ms.append((await response.json())["expected_wait_ms"])
                replies.append(asyncio.create_task(complete(http, *next(mix))))
                await asyncio.sleep(0.02 + rng.expovariate(20))
            until = rng.randint(2, 16)
            while len(unfinished := [each for each in replies if not each.done()]) > until:
                await asyncio.wait(unfinished, return_when=asyncio.FIRST_COMPLETED)
        real_ms = [reply["scheduling"]["queue_ms"] for reply in await asyncio.gather(*replies)]
    pairs = list(zip(expected_ms, real_ms, strict=True))
    waited = [pair for pair in pairs if max(pair) >= options.near_zero_ms]
    ratio = statistics.median(expected / real for expected, real in waited)
    print(f"{name}: the median wait is {statistics.median(real_ms):,.0f} ms, and expected over real is {ratio:.2f}")
    print(f"  within {FACTOR}x: {share_within(pairs):.0%} of all {len(pairs)} requests, by their ratios alone")
    print(f"  within {FACTOR}x: {share_within(waited):.0%} of the {len(waited)} whose waits weren't near zero")
    return share_within(waited) >= MIN_SHARE


def share_within(pairs: list[tuple[float, float]]) -> float:
    return statistics.mean(real / FACTOR <= expected <= real * FACTOR for expected, real in pairs)


async def flood(options: argparse.Namespace) -> bool:
    """Bulk prompts of three times the KV cache arrive between a conversation's turns."""
    rng, shortfalls = random.Random(options.seed), []
    async with connect(slots=8, kv_tokens=3072) as http:
        history = random_tokens(rng, 800, 800)
        await complete(http, history, 8)

        async def take_turn(when: str) -> None:
            earlier = len(history)
            history.extend(random_tokens(rng, 32, 32))
            reply = await complete(http, history, 8)
            cached, ttft_ms = reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["scheduling"]["ttft_ms"]
            print(f"{when}: {cached:,} of {earlier:,} earlier tokens cached, first token in {ttft_ms:,.0f} ms")
            shortfalls.append(earlier - cached)

        for _ in range(3):
            await take_turn("before the flood")
        bulk = [asyncio.create_task(complete(http, random_tokens(rng, 600, 900), 16, BULK)) for _ in range(12)]
        for finished, reply in enumerate(asyncio.as_completed(bulk), start=1):
            await reply
            if finished % 3 == 0:
                await take_turn(f"after {finished:2} of {len(bulk)} bulk requests")
    return max(shortfalls) <= BLOCK_TOKENS


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=[*MIXES, "flood"])
    parser.add_argument("--seconds", type=float, default=45, help="for how long each mix is sent")
    parser.add_argument("--near-zero-ms", type=float, default=150)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    passed = [await (flood(options) if name == "flood" else compare_waits(name, options)) for name in options.cases]
    sys.exit(not all(passed))


if __name__ == "__main__":
    asyncio.run(main())
