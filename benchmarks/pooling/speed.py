"""Embeddings over HTTP beside sentence-transformers in process, and a query's latency behind a flood of them.

    python benchmarks/pooling/speed.py [--only throughput | --only latency]

`throughput` needs sentence-transformers and onnxruntime. Other flags go to `headway serve`.
"""

import argparse
import asyncio
import base64
import json
import random
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import aiohttp
import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1]))

from servers import serve

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DOCS = Path(__file__).resolve().parents[2] / "docs"
QUERY = "how do I keep a bulk job from slowing down live queries?"
BULK, URGENT = 10, -1
BATCH_SIZES = (1, 4, 8, 16, 32, 64)
TRIAL_TEXTS = 400  # on which a peer's batch size is chosen
MIN_COSINE = 0.999
SETTLE_S = 0.3  # for the threads of the run before to stop spinning

Run = Callable[[], Awaitable[np.ndarray]]


def mixed_texts(count: int) -> list[str]:
    """Passages of the manual's prose, from a few words to a few paragraphs. Half have fewer than 40 words."""
    lines = (line for page in sorted(DOCS.glob("*.md")) for line in page.read_text().splitlines())
    words = [word for line in lines if line[:1].isalpha() for word in line.split()]
    rng = random.Random(0)
    spans = ((rng.randrange(len(words) - 200), min(3 + int(rng.lognormvariate(3.6, 0.9)), 200)) for _ in range(count))
    return [" ".join(words[start : start + length]) for start, length in spans]


async def post(http: aiohttp.ClientSession, body: bytes) -> bytes:
    async with http.post("/v1/embeddings", data=body, headers={"Content-Type": "application/json"}) as reply:
        if reply.status != 200:
            raise RuntimeError(f"The server answered {reply.status}: {await reply.text()}")
        return await reply.read()


def body_of(texts: list[str], priority: int, encoding: str) -> bytes:
    fields = {"input": texts, "priority": priority, "encoding_format": encoding, "truncate_prompt_tokens": -1}
    return json.dumps(fields).encode()


async def over_http(http: aiohttp.ClientSession, texts: list[str], encoding: str, per_request: int) -> np.ndarray:
    """From texts to an array, as the peers go, so the client's own work counts too."""
    parts = (texts[start : start + per_request] for start in range(0, len(texts), per_request))
    replies = await asyncio.gather(*(post(http, body_of(part, BULK, encoding)) for part in parts))
    vectors = [entry["embedding"] for reply in replies for entry in json.loads(reply)["data"]]
    if encoding == "base64":
        vectors = [np.frombuffer(base64.b64decode(each), "<f4") for each in vectors]
    return np.array(vectors, np.float32)


def peers_on(texts: list[str], model: str) -> dict[str, Run]:
    """Each with the batch size at which it is fastest."""
    from peers import load_peers

    def seconds_for(encode: Callable[..., np.ndarray], batch_size: int) -> float:
        start_s = time.perf_counter()
        encode(texts[:TRIAL_TEXTS], batch_size=batch_size)
        return time.perf_counter() - start_s

    async def run(encode: Callable[..., np.ndarray], batch_size: int) -> np.ndarray:
        return encode(texts, batch_size=batch_size)

    runs: dict[str, Run] = {}
    for name, encode in load_peers(model).items():
        encode(texts[:16], batch_size=8)
        best = min(BATCH_SIZES, key=partial(seconds_for, encode))
        runs[f"{name}, batches of {best}"] = partial(run, encode, best)
    return runs


async def throughput(http: aiohttp.ClientSession, texts: list[str], options: argparse.Namespace) -> None:
    peers = peers_on(texts, options.model)
    runs = peers | {
        "Headway, one request, base64": partial(over_http, http, texts, "base64", len(texts)),
        "Headway, one request, floats": partial(over_http, http, texts, "float", len(texts)),
        "Headway, requests of 32, base64": partial(over_http, http, texts, "base64", 32),
    }
    await over_http(http, texts[:16], "base64", 16)
    rates: dict[str, list[float]] = {name: [] for name in runs}
    expected = None
    for number in range(options.rounds):
        for name in reversed(runs) if number % 2 else runs:
            await asyncio.sleep(SETTLE_S)
            start_s = time.perf_counter()
            vectors = await runs[name]()
            rates[name].append(len(texts) / (time.perf_counter() - start_s))
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
            expected = vectors if expected is None else expected
            if (cosine := (vectors * expected).sum(axis=1).min()) < MIN_COSINE:
                raise RuntimeError(f"{name}: a vector's cosine with sentence-transformers' is only {cosine:.5f}.")
    rival = rates[max(peers, key=lambda name: statistics.median(rates[name]))]
    print("| Run | Texts/s | Against the faster peer | In its worst and best round |\n|---|---|---|---|")
    for name, own in rates.items():
        ratios = [mine / theirs for mine, theirs in zip(own, rival, strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {name} | {statistics.median(own):,.0f} | {statistics.median(ratios):.2f} | {spread} |", flush=True)


async def latency(http: aiohttp.ClientSession, texts: list[str], options: argparse.Namespace) -> None:
    """Queries come at random times, from when the flood is sent until its reply has been read."""
    rng, query, flood = random.Random(0), body_of([QUERY], URGENT, "base64"), body_of(texts, BULK, "float")

    async def query_ms() -> float:
        await asyncio.sleep(rng.uniform(0.02, 0.08))
        start_s = time.perf_counter()
        await post(http, query)
        return 1000 * (time.perf_counter() - start_s)

    await query_ms()
    idle, behind = [], []
    for _ in range(options.rounds):
        idle += [await query_ms() for _ in range(40)]
        flooding = asyncio.create_task(post(http, flood))
        while not flooding.done():
            behind.append(await query_ms())
        await flooding
    print("| A query | Median, ms | 90th percentile | 99th | Worst | Queries |\n|---|---|---|---|---|---|")
    for name, times in (("Idle", idle), (f"Behind {len(texts):,} texts", behind)):
        figures = " | ".join(f"{each:.1f}" for each in np.percentile(times, [50, 90, 99, 100]))
        print(f"| {name} | {figures} | {len(times)} |", flush=True)


async def main() -> None:
    parts = {part.__name__: part for part in (throughput, latency)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=5)
    options, flags = parser.parse_known_args()
    texts = mixed_texts(options.texts)
    async with serve(options.model, *flags) as server:
        connector, timeout = aiohttp.TCPConnector(limit=0, keepalive_timeout=2), aiohttp.ClientTimeout(1200)
        async with aiohttp.ClientSession(
            f"http://127.0.0.1:{server.port}", connector=connector, timeout=timeout
        ) as http:
            tokens = json.loads(await post(http, body_of(texts, BULK, "base64")))["usage"]["prompt_tokens"]
            print(f"{options.model}: {len(texts):,} texts, of {tokens / len(texts):.0f} tokens on average")
            for name in [options.only] if options.only else parts:
                print()
                await parts[name](http, texts, options)


if __name__ == "__main__":
    asyncio.run(main())
