"""A vision model's greedy tokens and logprobs over HTTP, against transformers' in float32, on drawn images.

It starts two servers in turn: one with default flags, and one with short steps and a cache for only one request. Any
flag that it doesn't know goes to both.
"""

import argparse
import asyncio
import json
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "benchmarks"), str(ROOT / "tests/support")]

import vision_checkpoints as oracle  # noqa: E402
from servers import serve  # noqa: E402
from vision_checkpoints import chat, drawn_image  # noqa: E402
from workloads import complete, connect  # noqa: E402

TOP_LOGPROBS = 5
STEP_TOKENS = 24  # less than a tile's placeholders, and no divisor of them
BLOCK_TOKENS = 16


def one_image(seed: int) -> list[dict]:
    return chat(drawn_image(seed, (640, 480)), "Describe this picture in detail.")


def several_images(seed: int) -> list[dict]:
    first, second, third = (drawn_image(seed + n, size) for n, size in enumerate([(300, 800), (900, 250), (90, 70)]))
    return chat("Here is a picture:", first, "And two more:", second, third, "How do they differ?")


@dataclass
class Answer:
    prompt_ids: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, float]] = field(default_factory=list)  # of the likeliest tokens
    has_begun: asyncio.Event = field(default_factory=asyncio.Event)

    def add(self, event: dict) -> None:
        self.prompt_ids = event.get("prompt_token_ids") or self.prompt_ids
        for choice in event["choices"]:
            self.token_ids += choice.get("token_ids") or ()
            for entry in (choice.get("logprobs") or {}).get("content") or ():
                top = entry["top_logprobs"]
                self.logprobs.append({int(each["token"].removeprefix("token_id:")): each["logprob"] for each in top})
                self.has_begun.set()


async def ask(http: aiohttp.ClientSession, messages: list[dict], tokens: int, answer: Answer) -> Answer:
    body = {
        "messages": oracle.openai_messages(messages),
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": True,
        "top_logprobs": TOP_LOGPROBS,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "priority": 1,
        "stream": True,
    }
    async with http.post("/v1/chat/completions", json=body) as reply:
        if reply.status != 200:
            raise RuntimeError(f"The server answered {reply.status}: {await reply.text():.300}")
        async for line in reply.content:
            if line.startswith(b"data: {"):
                answer.add(json.loads(line.removeprefix(b"data: ")))
    if not len(answer.token_ids) == len(answer.logprobs) == tokens:
        raise RuntimeError(f"Expected {tokens} tokens with logprobs, but got {len(answer.logprobs)}.")
    return answer


async def ask_and_evict(http: aiohttp.ClientSession, messages: list[dict], tokens: int, context: int) -> Answer:
    """Once the answer has begun, an urgent prompt takes the whole cache, but for a block or two."""
    answer, before = Answer(), await recomputed_tokens(http)

    async def evict() -> None:
        await answer.has_begun.wait()
        await complete(http, context - 1, 1, priority=0)

    await asyncio.gather(ask(http, messages, tokens, answer), evict())
    if (recomputed := await recomputed_tokens(http) - before) < len(answer.prompt_ids) - 2 * BLOCK_TOKENS:
        raise RuntimeError(f"Only {recomputed} tokens were computed again. Try more --tokens.")
    return answer


async def recomputed_tokens(http: aiohttp.ClientSession) -> int:
    async with http.get("/metrics", raise_for_status=True) as reply:
        values = re.findall(r"^\S*recomputed_tokens_total(?:\{.*\})? (\S+)", await reply.text(), re.MULTILINE)
    return round(sum(map(float, values)))


def tight_flags(config: object, context: int) -> list[str]:
    """A token takes a key and a value of 16-bit numbers for each layer and KV head."""
    text = config.get_text_config()
    token_bytes = 4 * text.num_hidden_layers * text.num_key_value_heads * text.head_dim
    cache = ["--max-model-len", context, "--kv-cache-memory-bytes", (context + BLOCK_TOKENS) * token_bytes]
    return list(map(str, [*cache, "--swap-space", 0, "--max-num-seqs", 2, "--max-num-batched-tokens", STEP_TOKENS]))


def compare(name: str, model: object, inputs: dict, answer: Answer, tolerance: float) -> bool:
    """transformers reads our answer, so a tie doesn't put the two on different paths."""
    if answer.prompt_ids != inputs["input_ids"][0].tolist():
        print(f"| {name} | not transformers' tokens | | |")
        return False
    expected = oracle.transformers_logprobs(model, inputs, answer.token_ids)
    same = sum(int(row.argmax()) == token_id for row, token_id in zip(expected, answer.token_ids, strict=True))
    behind = max(float(row.max() - row[token_id]) for row, token_id in zip(expected, answer.token_ids, strict=True))
    pairs = zip(expected, answer.logprobs, strict=True)
    error = max(abs(float(row[token_id]) - logprob) for row, top in pairs for token_id, logprob in top.items())
    print(f"| {name} | {len(answer.prompt_ids)} | {same} of {len(answer.token_ids)} | {error:.4f} |", flush=True)
    return max(behind, error) <= tolerance


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=oracle.REAL_VISION_MODEL)
    parser.add_argument("--mm-processor-kwargs", default="{}", help='For few tiles: {"size": {"longest_edge": 512}}')
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--tolerance", type=float, default=0.05, help="Of a logprob.")
    options, flags = parser.parse_known_args()
    flags += ["--mm-processor-kwargs", options.mm_processor_kwargs]
    processor = oracle.transformers_processor(options.model, **json.loads(options.mm_processor_kwargs))
    model = oracle.load_vision_model(options.model)

    plain = {"One image": one_image(0), "Three images": several_images(1)}
    chunked = {f"{name}, in chunks of {STEP_TOKENS}": messages for name, messages in plain.items()}
    evicted = {"Three images, in chunks and preempted": several_images(4)}
    chats = plain | chunked | evicted
    inputs = {name: oracle.transformers_inputs(processor, messages) for name, messages in chats.items()}
    longest = max(each["input_ids"].shape[1] for each in inputs.values()) + options.tokens
    context = longest + -longest % BLOCK_TOKENS

    async with serve(options.model, *flags) as server, connect(server.port) as http:
        answers = {name: await ask(http, each, options.tokens, Answer()) for name, each in plain.items()}
    async with (
        serve(options.model, *tight_flags(model.config, context), *flags) as server,
        connect(server.port) as http,
    ):
        answers |= {name: await ask(http, each, options.tokens, Answer()) for name, each in chunked.items()}
        answers |= {name: await ask_and_evict(http, each, options.tokens, context) for name, each in evicted.items()}

    print(
        "| Case | Prompt tokens | Greedy tokens that are transformers' | Worst error of a logprob |\n|---|---|---|---|"
    )
    passed = [compare(name, model, inputs[name], answer, options.tolerance) for name, answer in answers.items()]
    is_same = all(answers[a].logprobs == answers[b].logprobs for a, b in zip(plain, chunked, strict=True))
    print(f"Chunks {'leave every logprob as it is' if is_same else 'change some logprobs'}.")
    print(f"The first answer: {processor.tokenizer.decode(answers['One image'].token_ids)!r}")
    sys.exit(not all(passed))


if __name__ == "__main__":
    asyncio.run(main())
