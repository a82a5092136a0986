"""The load client. While a reply streams it only stores the bytes, so that it is never what limits a row."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec
import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from servers import ServerError

GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05}
EVENT, LAST_EVENT = b"data: ", b"data: [DONE]"
POLL_S = 0.05


@dataclass
class Reply:
    """A streamed reply, so far."""

    stream: bytearray = field(default_factory=bytearray)
    sent_s: float = 0
    first_token_s: float = 0
    last_token_s: float = 0

    @property
    def ttft_ms(self) -> float:
        return 1000 * (self.first_token_s - self.sent_s)

    @property
    def event_count(self) -> int:
        return self.stream.count(EVENT)

    def events(self) -> list[dict[str, Any]]:
        lines = (line for line in self.stream.splitlines() if line.startswith(EVENT) and line != LAST_EVENT)
        return [msgspec.json.decode(line[len(EVENT) :]) for line in lines]

    def require_tokens(self, count: int) -> None:
        """Reads the closing event alone, which has the usage."""
        if (end := self.stream.rfind(LAST_EVENT)) <= 0:
            raise ServerError("A stream was cut off.")
        closing = msgspec.json.decode(self.stream[self.stream.rfind(EVENT, 0, end) + len(EVENT) : end])
        if (closing.get("usage") or {}).get("completion_tokens") != count:
            raise ServerError(f"A stream that should have had {count} tokens ended with {closing}")


class Client:
    def __init__(self, http: aiohttp.ClientSession, vocab_size: int) -> None:
        self._http = http
        self._vocab_size = vocab_size
        self._rng = np.random.default_rng(0)

    def new_prompt(self, length: int) -> list[int]:
        """Random tokens, so that the prefix cache never helps."""
        return self._rng.integers(self._vocab_size, size=length).tolist()

    async def complete(
        self, prompt: list[int], tokens_out: int, *, priority: int = 0, reply: Reply | None = None, **fields: Any
    ) -> Reply:
        """Streams one completion, greedy unless `fields` say otherwise. Pass a `reply` to watch it grow."""
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        body = {"prompt": prompt, "max_tokens": tokens_out, "ignore_eos": True, **streaming, **GREEDY, **fields}
        encoded, reply = msgspec.json.encode(body), reply or Reply()
        # In a header, the priority already holds while a large body is parsed.
        headers = {"Content-Type": "application/json", "X-Vllm-Priority": str(priority)}
        reply.sent_s = time.perf_counter()
        async with self._request("POST", "/v1/completions", data=encoded, headers=headers) as response:
            async for data in response.content.iter_any():
                reply.stream += data
                reply.last_token_s = time.perf_counter()
                if not reply.first_token_s and EVENT in reply.stream:  # a stream that waits gets comments first
                    reply.first_token_s = reply.last_token_s
        reply.require_tokens(tokens_out)
        return reply

    async def metric(self, name: str, **labels: str) -> float:
        """The sum of the series that have these labels."""
        async with self._request("GET", "/metrics") as response:
            lines = [line for line in (await response.text()).splitlines() if line.startswith(name + "{")]
        samples = (each for family in text_string_to_metric_families("\n".join(lines)) for each in family.samples)
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    async def open_requests(self) -> int:
        async with self._request("GET", "/load") as response:
            load = await response.json()
        return load["running"] + load["waiting"]

    async def wait_until_idle(self) -> None:
        while await self.open_requests():  # noqa: ASYNC110 (another process ends the wait)
            await asyncio.sleep(POLL_S)

    @asynccontextmanager
    async def _request(self, method: str, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._http.request(method, path, **options) as response:
                if response.status != 200:
                    blame = ServerError if response.status >= 500 else ValueError
                    raise blame(f"{path} answered with {response.status}: {await response.text()}")
                yield response
        except aiohttp.ClientError as error:
            raise ServerError(f"The connection for {path} broke: {error!r}") from None


@asynccontextmanager
async def connect(port: int, vocab_size: int) -> AsyncIterator[Client]:
    async with aiohttp.ClientSession(
        f"http://127.0.0.1:{port}",
        connector=aiohttp.TCPConnector(limit=0, force_close=True),  # the server may just have closed an idle one
        timeout=aiohttp.ClientTimeout(),
    ) as http:
        yield Client(http, vocab_size)
