"""How much of their earlier turns ten long conversations get from the prefix cache, with default flags."""

import argparse
import asyncio
import random
import sys

import aiohttp
from servers import serve

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
WORDS = "sea light number bread train night bee game river stone winter market".split()  # noqa: SIM905
TEMPLATE_TOKENS = 30
MIN_SHARE = 0.95


async def take_turn(http: aiohttp.ClientSession, messages: list[dict], text: str) -> dict:
    """Gives the reply's usage."""
    messages.append({"role": "user", "content": text})
    async with http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 16}) as response:
        reply = await response.json()
    messages.append(reply["choices"][0]["message"])
    return reply["usage"]


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--conversations", type=int, default=10)
    parser.add_argument("--tokens", type=int, default=1200)
    options, rng = parser.parse_args(), random.Random(0)
    conversations: list[list[dict]] = [[] for _ in range(options.conversations)]
    async with (
        serve(options.model) as server,
        aiohttp.ClientSession(f"http://127.0.0.1:{server.port}", raise_for_status=True) as http,
    ):
        print(*(entry["message"] for entry in server.log() if "cache" in entry["message"]), sep="\n")
        texts = [" ".join(rng.choices(WORDS, k=options.tokens - TEMPLATE_TOKENS)) for _ in conversations]
        first = [await take_turn(http, messages, text) for messages, text in zip(conversations, texts, strict=True)]
        second = [await take_turn(http, messages, "Go on.") for messages in conversations]
    shares = []
    for before, after in zip(first, second, strict=True):
        cached = after["prompt_tokens_details"]["cached_tokens"]
        shares.append(cached / before["total_tokens"])
        print(f"{cached:,} of {before['total_tokens']:,} tokens: {shares[-1]:.1%}")
    sys.exit(min(shares) < MIN_SHARE)


if __name__ == "__main__":
    asyncio.run(main())
