"""The row that compares answers alone with answers under load, bit for bit."""

import asyncio
import random
from typing import Any

from gpu.client import GREEDY, SAMPLED, Client, Reply
from gpu.results import Note
from gpu.scale import Scale

COMPANY, COMPARED = 0, 1  # priorities
ATTEMPTS = 3  # a quick reply can end before it is evicted
MAX_EVICTORS = 100
EVICTOR_PAUSE_S = 0.15  # long enough for the last one to get a step, and with that its blocks
POLL_S = 0.002

Request = dict[str, Any]
Token = tuple[str, float, dict[str, float]]  # its spelling, its logprob, and the likeliest tokens' logprobs


async def same_bits(client: Client, scale: Scale, note: Note) -> None:
    requests = [
        {"prompt": client.new_prompt(length), "tokens_out": scale.compared_tokens_out, "priority": COMPARED}
        | {"seed": number, "logprobs": 2, "return_tokens_as_token_ids": True}
        | (SAMPLED if number % 2 else GREEDY)
        for number, length in enumerate(scale.compared_prompts)
    ]
    # Each run has a salt of its own, or it would find the prompts' KV in the prefix cache and compute nothing.
    alone = [tokens_of(await client.complete(**request, cache_salt="alone")) for request in requests]
    for attempt in range(ATTEMPTS):
        salted = [request | {"cache_salt": f"load {attempt}"} for request in requests]
        loaded = [tokens_of(reply) for reply in await _under_load(client, scale, salted)]
        differences = [found for pair in zip(alone, loaded, strict=True) if (found := first_difference(*pair))]
        if (evictions := await _evictions(client)) or differences:
            break
    note("evictions", evictions)
    note("same_answers", len(requests) - len(differences))
    note("answers", len(requests))
    if differences:
        raise AssertionError(f"{len(differences)} of {len(requests)} answers changed under load. {differences[0]}")
    if not evictions:
        raise AssertionError(
            "/metrics shows that no compared request lost its KV, so the comparison proves too little."
        )


def tokens_of(reply: Reply) -> list[Token]:
    columns = (choice["logprobs"] for event in reply.events() for choice in event["choices"] if choice["logprobs"])
    return [
        token
        for each in columns
        for token in zip(each["tokens"], each["token_logprobs"], each["top_logprobs"], strict=True)
    ]


def first_difference(alone: list[Token], loaded: list[Token]) -> str | None:
    if not alone or len(alone) != len(loaded):
        return f"It had {len(alone)} logprobs alone, and {len(loaded)} under load."
    for position, (expected, actual) in enumerate(zip(alone, loaded, strict=True)):
        if expected != actual:
            return f"Token {position} was {expected} alone, and {actual} under load."
    return None


async def _under_load(client: Client, scale: Scale, requests: list[Request]) -> list[Reply]:
    """The requests share their steps with a shrinking batch of others, and lose their KV part of the way through."""
    rng, company, replies = random.Random(0), scale.company, [Reply() for _ in requests]
    async with asyncio.TaskGroup() as group:
        for _ in range(company.requests):
            prompt = client.new_prompt(rng.randint(1, company.tokens_in))
            group.create_task(client.complete(prompt, rng.randint(1, company.tokens_out), priority=COMPANY))
        compared = [
            group.create_task(client.complete(**request, reply=reply))
            for request, reply in zip(requests, replies, strict=True)
        ]
        while min(reply.event_count for reply in replies) < scale.compared_tokens_out // 8:  # noqa: ASYNC110
            await asyncio.sleep(POLL_S)
        await _evict(client, scale, compared)
    return replies


async def _evict(client: Client, scale: Scale, victims: list[asyncio.Task[Reply]]) -> None:
    """Fills the KV cache with long prompts until the victims have lost their blocks, and then withdraws them.

    A prompt takes all its blocks in its first step. Each outranks the one before, so none has to be computed.
    """
    async with asyncio.TaskGroup() as group:
        evictors = []
        for number in range(1, 1 + MAX_EVICTORS):
            prompt = client.new_prompt(scale.long_context.tokens_in)
            evictors.append(group.create_task(client.complete(prompt, 1, priority=COMPANY - number)))
            await asyncio.sleep(EVICTOR_PAUSE_S)
            if await _evictions(client) >= sum(not victim.done() for victim in victims):
                break
        for evictor in evictors:
            evictor.cancel()


async def _evictions(client: Client) -> int:
    """How often the compared requests have lost their KV. Losing only a slot wouldn't test its way back."""
    name, priority = "headway:preemptions_total", str(COMPARED)
    return int(sum([await client.metric(name, priority=priority, kind=kind) for kind in ("swap", "recompute")]))
