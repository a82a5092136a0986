"""Kills the engine again and again under open streams, and compares each text with that of an undisturbed run."""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time

import aiohttp
from servers import MODEL, Server, serve
from workloads import connect

TOPICS = ["the sea", "a lighthouse", "prime numbers", "bread", "a train at night", "bees", "chess"]
VARIANTS = [
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.95, "frequency_penalty": 0.5},
    {"structured_outputs": {"regex": r"([A-Z][a-z]{1,8}( [a-z]{1,8}){3,8}\. ){40}"}},
    {"scheduling_params": {"tpot_slo_ms": 50, "buffer_response": True}},
    {"logprobs": True, "top_logprobs": 2},
]


class Streams:
    def __init__(self, http: aiohttp.ClientSession, count: int, tokens: int) -> None:
        self.tokens = 0
        self.answers = asyncio.gather(*(self._read(http, number, tokens) for number in range(count)))

    async def _read(self, http: aiohttp.ClientSession, number: int, tokens: int) -> list[object]:
        """All that the stream said, however it was cut into events."""
        body = {
            "messages": [{"role": "user", "content": f"Write {number + 2} lines about {TOPICS[number % 7]}."}],
            **{"max_tokens": tokens, "ignore_eos": True, "seed": number, "priority": number % 3 - 1, "stream": True},
            **VARIANTS[number % len(VARIANTS)],
        }
        text, logprobs, endings = "", [], []
        async with http.post("/v1/chat/completions", json=body, timeout=aiohttp.ClientTimeout(3600)) as reply:
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    endings += [event["error"]] if "error" in event else []
                    for choice in event.get("choices", ()):
                        self.tokens += 1
                        text += choice["delta"].get("content", "")
                        logprobs += (choice["logprobs"] or {}).get("content", [])
                        endings += filter(None, [choice["finish_reason"]])
        return [endings, text, logprobs]


async def kill_again_and_again(
    server: Server, http: aiohttp.ClientSession, streams: Streams, kills: int
) -> list[float]:
    """Returns how long each restart took. The kills fall at random points, some of them into the recompute."""
    rng, restarts_s = random.Random(0), []
    while len(restarts_s) < kills and not streams.answers.done():
        await asyncio.sleep(rng.uniform(1, 5))
        async with http.get("/load") as reply:
            load = await reply.json()
        print(f"Kill {len(restarts_s) + 1}: {load['running'] + load['waiting']} open, {streams.tokens} tokens so far")
        server.process.children()[0].kill()
        killed_s = time.monotonic()
        for status in (503, 200):
            while (await http.get("/ready")).status != status:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        restarts_s.append(time.monotonic() - killed_s)
    return restarts_s


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--streams", type=int, default=50)
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--kills", type=int, default=10)
    options = parser.parse_args()
    async with serve(options.model, "--max-num-seqs", "16") as server, connect(server.port) as http:
        streams = Streams(http, options.streams, options.tokens)
        restarts_s = await kill_again_and_again(server, http, streams, options.kills)
        disturbed = await streams.answers
        undisturbed = await Streams(http, options.streams, options.tokens).answers
    finished = sum(endings in (["length"], ["stop"]) for endings, *_ in disturbed)
    equal = sum(ours == theirs for ours, theirs in zip(disturbed, undisturbed, strict=True))
    print(f"{len(restarts_s)} kills; a restart took {statistics.median(restarts_s):.1f} s in the median")
    print(f"Of {options.streams} streams, {finished} finished, and {equal} equal their undisturbed run")
    sys.exit(not (finished == equal == options.streams and len(restarts_s) == options.kills))


if __name__ == "__main__":
    asyncio.run(main())
