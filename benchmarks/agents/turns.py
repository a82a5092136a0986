"""How much of an agent's previous turn is cached at each of its turns, on each chat protocol, beside a bulk flood.

It starts a server with default flags. Any flag that it doesn't know goes to that server.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp
from protocols import PROTOCOLS, Conversation, make_tools, prose, reordered

sys.path.append(str(Path(__file__).resolve().parent.parent))

from servers import MODEL, serve
from workloads import complete, connect

MIN_SHARE = 0.95
BULK_PROMPT_TOKENS, BULK_OUTPUT_TOKENS, OPEN_BULK_REQUESTS = 500, 8, 64
ANSWER_TOKENS = 120
USER_SPEAKS_AFTER = 5  # turns. All others end in a tool call


@contextlib.asynccontextmanager
async def flood(http: aiohttp.ClientSession, priority: int) -> AsyncIterator[list[object]]:
    """Gives a list with an entry for each bulk request that has finished."""
    finished: list[object] = []

    async def keep_one_open() -> None:
        while True:
            finished.append(await complete(http, BULK_PROMPT_TOKENS, BULK_OUTPUT_TOKENS, priority=priority))

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(keep_one_open()) for _ in range(OPEN_BULK_REQUESTS)]
        yield finished
        for task in tasks:
            task.cancel()


async def cached_shares(
    http: aiohttp.ClientSession, protocol: type[Conversation], turns: int, tool_s: float
) -> list[float]:
    """For each turn but the first. The shares are of the previous turn's prompt and answer together."""
    rng = random.Random(protocol.path)
    conversation, tools, usages = protocol(prose(rng, 800), prose(rng, 40)), make_tools(rng, 8, 60), []
    for turn in range(1, turns + 1):
        must_call = turn % USER_SPEAKS_AFTER != 0  # a small model wouldn't choose to
        body = conversation.body(reordered(rng, tools), ANSWER_TOKENS if must_call else 20, must_call=must_call)
        async with http.post(protocol.path, json=body | {"seed": turn}) as response:
            if response.status != 200:
                sys.exit(f"{protocol.path} answered {response.status}: {await response.text()}")
            usages.append(conversation.take(await response.json()))
        await asyncio.sleep(tool_s)
        conversation.go_on(prose(rng, 150))
    return [now.cached_tokens / before.total_tokens for before, now in itertools.pairwise(usages)]


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--protocols", nargs="+", choices=PROTOCOLS, default=list(PROTOCOLS))
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("--tool-s", type=float, default=1, help="How long each tool runs, while the flood goes on.")
    parser.add_argument("--bulk-priority", type=int, default=10)
    options, flags = parser.parse_known_args()
    worst = 1.0
    async with serve(options.model, *flags) as server, connect(server.port) as http:
        print(*(entry["message"] for entry in server.log() if "cache" in entry["message"]), sep="\n")
        print("| Protocol | Cached at turns 2 and up | Worst |\n|---|---|---|")
        async with flood(http, options.bulk_priority) as finished:
            for name in options.protocols:
                shares = await cached_shares(http, PROTOCOLS[name], options.turns, options.tool_s)
                print(f"| {name} | {' '.join(f'{each:.1%}' for each in shares)} | {min(shares):.1%} |", flush=True)
                worst = min(worst, *shares)
    print(f"The flood finished {len(finished)} requests, with {len(finished) * BULK_PROMPT_TOKENS:,} prompt tokens.")
    sys.exit(worst < MIN_SHARE or not finished)


if __name__ == "__main__":
    asyncio.run(main())
