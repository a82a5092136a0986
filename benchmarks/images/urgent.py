"""An urgent text request's first token, idle and beside a flood of bulk images, and the time of one image.

It starts a server with default flags. Any flag that it doesn't know goes to that server.
"""

import argparse
import asyncio
import base64
import contextlib
import io
import json
import random
import statistics
import sys
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import aiohttp
import torch
from PIL import Image

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "benchmarks"), str(ROOT / "tests/support")]

import vision_checkpoints as oracle  # noqa: E402
from servers import serve  # noqa: E402
from workloads import complete, connect  # noqa: E402

BULK = 10
PROBE_TOKENS = 32
PAUSE_S = 0.2, 0.6  # before a probe. It varies, so that probes meet each phase of an image
SETTLE_S = 2
PHOTO_SIZE = 4032, 3024
MAX_RATIO = 2
OPEN_BULK_REQUESTS, MAX_BULK_REQUESTS = 16, 400


def question(seed: int) -> list[dict]:
    """Each seed has its own image, so that no cache can help."""
    return oracle.chat(oracle.drawn_image(seed, (1024, 768)), "Describe this picture.")


def request(seed: int, tokens: int) -> bytes:
    body = {"messages": oracle.openai_messages(question(seed)), "max_tokens": tokens, "priority": BULK}
    return json.dumps(body | {"ignore_eos": True}).encode()


def photo_requests(count: int, tokens: int) -> list[bytes]:
    """Each has a JPEG of 12 megapixels and about 4 MB, as from a phone. They differ only in their last bytes."""
    grain = Image.effect_noise(PHOTO_SIZE, 40).convert("RGB")
    Image.blend(oracle.drawn_image(0, PHOTO_SIZE), grain, 0.25).save(file := io.BytesIO(), "JPEG", quality=85)
    body = json.loads(request(0, tokens))

    def with_ending(number: int) -> bytes:
        data = base64.b64encode(file.getvalue() + b"%d" % number).decode()
        body["messages"][0]["content"][0]["image_url"]["url"] = f"data:image/jpeg;base64,{data}"
        return json.dumps(body).encode()

    return list(map(with_ending, range(count)))


async def send(http: aiohttp.ClientSession, body: bytes) -> float:
    """Returns how many seconds it took."""
    start_s = time.perf_counter()
    async with http.post(
        "/v1/chat/completions", data=aiohttp.BytesPayload(body, content_type="application/json")
    ) as reply:
        if reply.status != 200:
            raise RuntimeError(f"The server answered {reply.status}: {await reply.text():.300}")
        await reply.read()
    return time.perf_counter() - start_s


@contextlib.asynccontextmanager
async def flood(http: aiohttp.ClientSession, bodies: Iterator[bytes]) -> AsyncIterator[list[float]]:
    """Gives a list with an entry for each bulk request that has finished."""
    finished: list[float] = []

    async def keep_one_open() -> None:
        for body in bodies:
            finished.append(await send(http, body))
        raise RuntimeError("The flood ran out of images before the last probe: this machine needs fewer --probes.")

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(keep_one_open()) for _ in range(OPEN_BULK_REQUESTS)]
        await asyncio.sleep(SETTLE_S)
        yield finished
        for task in tasks:
            task.cancel()


async def first_tokens_ms(http: aiohttp.ClientSession, probes: int) -> list[float]:
    async def probe() -> float:
        await asyncio.sleep(random.uniform(*PAUSE_S))
        return 1000 * (await complete(http, PROBE_TOKENS, 1, priority=0)).first_token_s

    return [await probe() for _ in range(probes)]


def transformers_s(name: str, settings: dict, seeds: range) -> list[float]:
    """From an image to the first token, in float32 with torch's fused attention, and on all of torch's threads."""
    processor, model = oracle.transformers_processor(name, **settings), oracle.load_vision_model(name)
    model.set_attn_implementation("sdpa")

    def run(messages: list[dict]) -> float:
        start_s = time.perf_counter()
        with torch.inference_mode():
            model(**oracle.transformers_inputs(processor, messages), logits_to_keep=1)
        return time.perf_counter() - start_s

    return [run(question(seed)) for seed in seeds]


def row(name: str, times_ms: list[float]) -> str:
    ninetieth = statistics.quantiles(times_ms, n=10, method="inclusive")[-1]
    return f"| {name} | {statistics.median(times_ms):.1f} | {ninetieth:.1f} | {max(times_ms):.1f} |"


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=oracle.REAL_VISION_MODEL)
    parser.add_argument("--mm-processor-kwargs", default="{}", help='For few tiles: {"size": {"longest_edge": 512}}')
    parser.add_argument("--probes", type=int, default=100, help="Beside the flood. As many are idle, half before it.")
    parser.add_argument("--images", type=int, default=3, help="That are timed alone, here and in transformers.")
    parser.add_argument("--photos", action="store_true", help="Flood it with large JPEGs, not small drawings.")
    options, flags = parser.parse_known_args()
    flags += ["--mm-processor-kwargs", options.mm_processor_kwargs]
    alone = range(options.images)
    count = min(OPEN_BULK_REQUESTS + 4 * options.probes, MAX_BULK_REQUESTS)
    seeds = range(alone.stop, alone.stop + count)
    bulk = photo_requests(count, 8) if options.photos else [request(seed, 8) for seed in seeds]  # not while timing

    async with serve(options.model, *flags) as server, connect(server.port) as http:
        await complete(http, PROBE_TOKENS, 1)
        ours_s = [await send(http, request(seed, tokens=1)) for seed in alone]
        idle_ms = await first_tokens_ms(http, options.probes // 2)
        async with flood(http, iter(bulk)) as finished:
            loaded_ms = await first_tokens_ms(http, options.probes)
        await asyncio.sleep(SETTLE_S)
        idle_ms += await first_tokens_ms(http, options.probes // 2)

    print("| Urgent first token | Median, ms | 90th percentile, ms | Worst, ms |\n|---|---|---|---|")
    print(row("Idle", idle_ms), row("Beside the flood", loaded_ms), sep="\n")
    ratio = statistics.median(loaded_ms) / statistics.median(idle_ms)
    print(f"That is {ratio:.2f} times idle. Meanwhile the flood finished {len(finished)} requests.", flush=True)
    if alone:
        theirs_s = transformers_s(options.model, json.loads(options.mm_processor_kwargs), alone)
        ours, theirs = statistics.median(ours_s), statistics.median(theirs_s)
        print(f"An image's first token takes {ours:.2f} s over HTTP, and {theirs:.2f} s in transformers, in process.")
    sys.exit(ratio > MAX_RATIO)


if __name__ == "__main__":
    asyncio.run(main())
