"""What a feature saves or costs, from pairs of runs with and without it, in alternating order, on loopback."""

import argparse
import asyncio
import math
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import aiohttp
from workloads import SLOTS, complete, connect

PROMPTS = Path(__file__).with_name("prompts")
Run = Callable[[], Awaitable[float]]


async def compare(name: str, without: Run, with_it: Run, pairs: int) -> None:
    """Prints the geometric mean of the speed-ups, and a 95% interval by the bootstrap."""
    seconds: dict[Run, list[float]] = {without: [], with_it: []}
    for pair in range(pairs):
        for run in (without, with_it) if pair % 2 else (with_it, without):
            seconds[run].append(await run())
    logs = [math.log(before / after) for before, after in zip(*seconds.values(), strict=True)]
    means = sorted(statistics.fmean(random.choices(logs, k=pairs)) for _ in range(2000))
    ratio, low, high = map(math.exp, (statistics.fmean(logs), means[50], means[-50]))
    before_ms, after_ms = (1000 * statistics.median(each) for each in seconds.values())
    print(
        f"| {name} | {before_ms:,.0f} | {after_ms:,.0f} | {ratio:.3f} | {low:.3f} to {high:.3f} | {pairs} |", flush=True
    )


async def prefix(http: aiohttp.ClientSession) -> None:
    def tokens(count: int) -> list[int]:
        return random.choices(range(1000, 30000), k=count)

    async def first_token_s(start: list[int] | None) -> float:
        return (await complete(http, 0, 1, prompt=(start or tokens(1024)) + tokens(16))).first_token_s

    await first_token_s(known := tokens(1024))
    await compare("1,024 repeated tokens and 16 new", partial(first_token_s, None), partial(first_token_s, known), 5)


async def sampling(http: aiohttp.ClientSession) -> None:
    """Random prompts and no bias make flat distributions, which are the dearest to cut."""

    async def whole_s(streams: int, **fields: object) -> float:
        start_s = time.perf_counter()
        await asyncio.gather(*(complete(http, 4, 32, logit_bias=None, **fields) for _ in range(streams)))
        return time.perf_counter() - start_s

    for streams, pairs in ((1, 60), (SLOTS, 60)):
        greedy = partial(whole_s, streams)
        await compare(f"top_p, {streams} at once", greedy, partial(greedy, temperature=0.8, top_p=0.95), pairs)


async def lora(plain: aiohttp.ClientSession, adapted: aiohttp.ClientSession) -> None:
    """The second server's adapters take turns among the requests of `batch`."""
    async with adapted.get("/v1/models", raise_for_status=True) as reply:
        names = [card["id"] for card in (await reply.json())["data"] if "parent" in card]

    async def whole_s(http: aiohttp.ClientSession, models: list[str | None]) -> float:
        start_s = time.perf_counter()
        await asyncio.gather(*(complete(http, 128, 64, model=models[each % len(models)]) for each in range(SLOTS)))
        return time.perf_counter() - start_s

    case = f"{len(names)} adapters among {SLOTS} requests"
    await compare(case, partial(whole_s, plain, [None]), partial(whole_s, adapted, names), 10)


async def greedy_chat_s(http: aiohttp.ClientSession, question: str, max_tokens: int, answers: dict[str, str]) -> float:
    """Raises if the answer isn't the one that `answers` has from an earlier run."""
    body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": max_tokens}
    body["cache_salt"] = str(random.random())  # so that the prompt is computed every time
    start_s = time.perf_counter()
    async with http.post("/v1/chat/completions", json=body, raise_for_status=True) as reply:
        answer = (await reply.json())["choices"][0]["message"]["content"]
    if answers.setdefault(question, answer) != answer:
        raise RuntimeError(f"The servers' answers to {question[:40]!r} differ.")
    return time.perf_counter() - start_s


async def chat(plain: aiohttp.ClientSession, speculating: aiohttp.ClientSession, rounds: int = 1) -> None:
    questions, answers = rounds * (PROMPTS / "chat.txt").read_text().splitlines(), {}

    def run_on(http: aiohttp.ClientSession) -> Run:
        upcoming = iter(questions)
        return lambda: greedy_chat_s(http, next(upcoming), 100, answers)

    await compare("open chat", run_on(plain), run_on(speculating), len(questions))


async def speculation(plain: aiohttp.ClientSession, speculating: aiohttp.ClientSession) -> None:
    rename = partial(greedy_chat_s, question=(PROMPTS / "rename.txt").read_text(), max_tokens=800, answers={})
    await compare("renaming a variable", partial(rename, plain), partial(rename, speculating), 3)
    await chat(plain, speculating, rounds=6)


async def main() -> None:
    features = {feature.__name__: feature for feature in (prefix, sampling, lora, speculation, chat)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("feature", choices=features)
    parser.add_argument("ports", type=int, nargs="+", help="for the last three, a plain server's and one with it")
    arguments = parser.parse_args()
    if len(arguments.ports) != (wanted := 2 if arguments.feature in ("lora", "speculation", "chat") else 1):
        parser.error(f"{arguments.feature} takes {wanted} of them")
    sessions = [connect(port) for port in arguments.ports]
    print("| Case | Without, ms | With, ms | Speed-up | 95% interval | Pairs |\n|---|---|---|---|---|---|")
    try:
        await features[arguments.feature](*sessions)
    finally:
        await asyncio.gather(*(session.close() for session in sessions))


if __name__ == "__main__":
    asyncio.run(main())
