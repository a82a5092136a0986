"""How much later an urgent or a small request is because of another's work outside the model, on loopback.

With no port, it runs the cases of an agent's long prompt, on a server of its own with dummy weights and a long context.
"""

import argparse
import asyncio
import contextlib
import json
import random
import re
import shutil
import statistics
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import aiohttp
from agents.protocols import PROTOCOLS, Conversation, make_tools, prose
from servers import MODEL, serve
from workloads import complete, connect

BULK = 10
HEAD_START_S = 0.05, 0.25  # the other request's. It varies, so that the probe meets each of its phases
SETTLE_S = 0.2
STREAM_TOKENS = 17
EXPECTED_REFUSAL = re.compile("context_length_exceeded|too complex")
WORDS = ("the", "lazy", "dog", "sleeps", "while", "seven", "quick", "foxes", "jump", "over", "it")
LONG_CONTEXT, LONG_PROMPT_TOKENS, TOOLS, TOOL_CALLS = 2**17, 100_000, 50, 200
POLL_S, TOKENIZING_S = 0.25, 60

Probe = Callable[[aiohttp.ClientSession], Awaitable[float]]


@cache
def text(characters: int) -> str:
    return " ".join(random.choices(WORDS, k=characters // 4))[:characters]


def schema(properties: int) -> dict:
    """A new one each time, so that no cache has it."""
    names = (f"{uuid.uuid4().hex[:4]}{number}" for number in range(properties))
    return {"type": "object", "properties": {name: {"type": "string"} for name in names}}


def first_token(priority: int, fields: Callable[[], dict] = dict) -> Probe:
    async def probe(http: aiohttp.ClientSession) -> float:
        return (await complete(http, 16, 1, priority=priority, **fields())).first_token_s

    return probe


async def mean_gap(http: aiohttp.ClientSession) -> float:
    timing = await complete(http, 16, STREAM_TOKENS, scheduling_params={"priority": 0, "tpot_slo_ms": 150})
    return timing.decode_s / (STREAM_TOKENS - 1)


@dataclass
class Case:
    other: Callable[[], dict]  # its body
    probe: Probe = first_token(0)  # noqa: RUF009
    copies: int = 1
    patches: int = 0
    hangs_up: bool = False  # before the probe
    repeats: bool = False  # as soon as it ends, which a grammar that runs into its limits soon does
    head_start_s: tuple[float, float] = HEAD_START_S


def many_prompts() -> dict:
    return {"prompt": [text(30_000)] * 99}


def huge_prompt() -> dict:
    return {"prompt": text(600_000), "truncate_prompt_tokens": 16}


def large_schema() -> dict:
    return {"structured_outputs": {"json": schema(4000)}}


def long_stream(**fields: object) -> Callable[[], dict]:
    return lambda: {"max_tokens": 2000, "ignore_eos": True, "stream": True, **fields}


BIASES = {str(token_id): 0.5 for token_id in range(49_000)}
GUIDED = first_token(0, lambda: {"structured_outputs": {"json": schema(3)}, "logit_bias": None})
CASES = {
    "logit-bias": Case(long_stream(n=31, logit_bias=BIASES), mean_gap, head_start_s=(0.7, 0.8)),
    "regex": Case(long_stream(n=31, structured_outputs={"regex": "(.{0,300}e.{20}){100}"}), mean_gap, repeats=True),
    "logit-bias-arrives": Case(long_stream(n=31, logit_bias=BIASES), head_start_s=(0, 0.1)),
    "prompts": Case(many_prompts),
    "prompts-same-priority": Case(many_prompts, first_token(BULK)),
    "huge-prompt": Case(huge_prompt),
    "huge-chat": Case(lambda: {"messages": [{"role": "user", "content": "Hello"}] * 15_000}),
    "choices": Case(lambda: {"prompt": ["Hello"] * 8, "n": 128}, head_start_s=(0, 0.1)),
    "hang-ups": Case(huge_prompt, copies=8, hangs_up=True),
    "patches": Case(many_prompts, patches=8),
    "schema": Case(large_schema, GUIDED),
    "schemas-hung-up": Case(large_schema, GUIDED, copies=2, hangs_up=True),
}


@contextlib.asynccontextmanager
async def beside(http: aiohttp.ClientSession, case: Case) -> AsyncIterator[None]:
    label = uuid.uuid4().hex
    headers = {"Content-Type": "application/json", "X-Request-Id": label}

    async def send(path: str, body: bytes) -> None:
        async with http.post(path, data=aiohttp.BytesPayload(body), headers=headers) as reply:
            if reply.status != 200 and not EXPECTED_REFUSAL.search(problem := await reply.text()):
                raise RuntimeError(f"The other request got a {reply.status}: {problem:.300}")
            async for _ in reply.content.iter_any():
                pass
        if case.repeats:
            await send(path, body)

    async def hang_up() -> None:
        for task in others:
            task.cancel()
        for outcome in await asyncio.gather(*others, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome

    bodies = [case.other() for _ in range(case.copies)]
    path, prompt = ("/v1/chat/completions", {}) if "messages" in bodies[0] else ("/v1/completions", {"prompt": "Hello"})
    encoded = [json.dumps(prompt | {"max_tokens": 1, "priority": BULK} | body).encode() for body in bodies]
    others = [asyncio.create_task(send(path, body)) for body in encoded]
    try:
        await asyncio.sleep(random.uniform(*case.head_start_s))
        for number in range(case.patches):
            change = {"priority": BULK + 1 + number}
            async with http.patch("/scheduler/requests", params={"request_id": label}, json=change) as reply:
                reply.raise_for_status()
        if case.hangs_up:
            await hang_up()
        yield
    finally:
        await hang_up()


async def measure(http: aiohttp.ClientSession, name: str, pairs: int) -> None:
    case, alone_ms, beside_ms = CASES[name], [], []
    await case.probe(http)
    for pair in range(pairs):
        for has_other in (False, True) if pair % 2 else (True, False):
            await asyncio.sleep(SETTLE_S)
            async with beside(http, case) if has_other else contextlib.nullcontext():
                (beside_ms if has_other else alone_ms).append(1000 * await case.probe(http))
    report(name, "mean gap" if case.probe is mean_gap else "first token", alone_ms, beside_ms)


def report(name: str, what: str, alone_ms: list[float], beside_ms: list[float]) -> None:
    without, with_it = statistics.median(alone_ms), statistics.median(beside_ms)
    figures = f"{without:.1f} | {with_it:.1f} | {with_it - without:+.1f} | {max(beside_ms):.1f}"
    print(f"| {name} | {what} | {figures} |", flush=True)


def long_prompt(protocol: type[Conversation]) -> bytes:
    """An agent's request late in a task. Its words are new each time."""
    rng = random.Random()
    conversation = protocol(prose(rng, 3000), prose(rng, 50))
    for number in range(TOOL_CALLS):
        conversation.add_call(f"call_{number}", f"tool_{number % TOOLS}", {"path": "main.py", "note": prose(rng, 20)})
        conversation.go_on("\n".join(f"{line} → {prose(rng, 10)}" for line in range(25)))
    return json.dumps(conversation.body(make_tools(rng, TOOLS, 200), max_tokens=1)).encode()


@contextlib.asynccontextmanager
async def watched_stream(http: aiohttp.ClientSession) -> AsyncIterator[list[float]]:
    """Gives the gaps of a stream that lasts as long as the block, in a list that grows."""
    gaps_ms: list[float] = []

    async def watch(lines: aiohttp.StreamReader) -> None:
        last_s = time.perf_counter()
        async for line in lines:
            if line.startswith(b"data: {"):
                gaps_ms.append(1000 * ((now_s := time.perf_counter()) - last_s))
                last_s = now_s

    body = long_stream(prompt="Hello", max_tokens=100_000, logit_bias={"1000": 100})()
    async with http.post("/v1/completions", json=body, raise_for_status=True) as reply:
        watching = asyncio.create_task(watch(reply.content))
        await asyncio.sleep(SETTLE_S)
        gaps_ms.clear()
        yield gaps_ms
        if not watching.cancel():
            raise RuntimeError("The stream ended early.")


async def queued_tokens(http: aiohttp.ClientSession) -> int:
    """Waits a little, and then gives the length of the longest prompt that is tokenized."""
    await asyncio.sleep(POLL_S)
    async with http.get("/scheduler/requests", raise_for_status=True) as reply:
        return max(entry["prompt_tokens"] or 0 for entry in (await reply.json())["data"])


async def measure_long_prompt(http: aiohttp.ClientSession, name: str, pairs: int) -> None:
    """The stream has the only slot, so the model leaves the long prompt alone. Both of a pair last equally long."""
    protocol, alone_ms, beside_ms = PROTOCOLS[name], [], []
    for _ in range(pairs):
        body, polls = aiohttp.BytesPayload(long_prompt(protocol), content_type="application/json"), 1
        async with watched_stream(http) as gaps_ms:
            other = asyncio.create_task(http.post(protocol.path, data=body))
            async with asyncio.timeout(TOKENIZING_S):
                while (tokens := await queued_tokens(http)) < LONG_PROMPT_TOKENS:
                    polls += 1
                    if other.done():
                        raise RuntimeError(f"The long request was answered early: {await other.result().text():.300}")
            await asyncio.sleep(SETTLE_S)
            beside_ms.append(max(gaps_ms))
            other.cancel()
            await asyncio.sleep(SETTLE_S)
        async with watched_stream(http) as gaps_ms:
            for _ in range(polls):
                await queued_tokens(http)
            await asyncio.sleep(SETTLE_S)
            alone_ms.append(max(gaps_ms))
    report(f"{tokens:,} tokens to {protocol.path}, ready in {polls * POLL_S:.1f} s", "worst gap", alone_ms, beside_ms)


def write_long_model(folder: str) -> None:
    """It has no weights."""
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(MODEL, name), folder)
    config = Path(folder, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": LONG_CONTEXT}))


async def measure_long_prompts(names: list[str], pairs: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_long_model(folder)
        async with (
            serve(folder, "--load-format", "dummy", "--max-num-seqs", "1") as server,
            connect(server.port) as http,
        ):
            for name in names:
                await measure_long_prompt(http, name, pairs)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int, nargs="?")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE", help=" ".join(CASES))
    parser.add_argument("--protocols", nargs="+", choices=PROTOCOLS, default=list(PROTOCOLS), help="With no port.")
    parser.add_argument("--pairs", type=int, default=7)
    arguments = parser.parse_args()
    print("| Case | Of the probe | Without, ms | With, ms | Later by, ms | Worst with, ms |\n|---|---|---|---|---|---|")
    if arguments.port is None:
        await measure_long_prompts(arguments.protocols, arguments.pairs)
        return
    async with connect(arguments.port) as http:
        for name in arguments.cases:
            await measure(http, name, arguments.pairs)


if __name__ == "__main__":
    asyncio.run(main())
