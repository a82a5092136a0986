"""The rows that measure tokens a second over HTTP."""

import asyncio
import statistics
import time
from typing import Any

from gpu.client import SAMPLED, Client
from gpu.results import Note
from gpu.scale import Load, Scale


async def warm_up(client: Client, scale: Scale) -> None:
    await _seconds_for(client, scale.warm_up)
    await _seconds_for(client, scale.warm_up, **SAMPLED)


async def one_stream(client: Client, scale: Scale, note: Note) -> None:
    load = scale.one_stream
    seconds = statistics.median([await _seconds_for(client, load) for _ in range(scale.rounds)])
    note("tokens_per_s", load.tokens_out / seconds)


async def prefill(client: Client, scale: Scale, note: Note) -> None:
    load = scale.prefill
    seconds = statistics.median([await _seconds_for(client, load) for _ in range(scale.rounds)])
    note("tokens_per_s", load.requests * (load.tokens_in + load.tokens_out) / seconds)


async def decode(client: Client, scale: Scale, note: Note, **sampling: Any) -> None:
    load = scale.decode
    note("tokens_per_s", load.requests * load.tokens_out / await _seconds_for(client, load, **sampling))


async def sampled(client: Client, scale: Scale, note: Note) -> None:
    await decode(client, scale, note, **SAMPLED)


async def long_context(client: Client, scale: Scale, note: Note) -> None:
    """From the first token to the last, each of which reads all the weights and all the KV."""
    _, tokens_in, tokens_out = scale.long_context
    reply = await client.complete(client.new_prompt(tokens_in), tokens_out)
    # In a rehearsal, the whole reply can arrive in one read.
    began_s = reply.sent_s if scale.is_rehearsal else reply.first_token_s
    tokens_per_s = (tokens_out - 1) / (reply.last_token_s - began_s)
    step_bytes = scale.step_weight_bytes + scale.token_kv_bytes * (tokens_in + tokens_out / 2)
    note("ttft_ms", reply.ttft_ms)
    note("tokens_per_s", tokens_per_s)
    note("gb_per_s", step_bytes * tokens_per_s / 1e9)


async def _seconds_for(client: Client, load: Load, **sampling: Any) -> float:
    """Sends all the requests at once, and waits for the last token of the last."""
    prompts = [client.new_prompt(load.tokens_in) for _ in range(load.requests)]
    began_s = time.perf_counter()
    async with asyncio.TaskGroup() as requests:
        for prompt in prompts:
            requests.create_task(client.complete(prompt, load.tokens_out, **sampling))
    return time.perf_counter() - began_s
