"""Overloads a server for a long time, with clients that behave and clients that don't, and checks what is left."""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import socket
import sys
import time
from collections import Counter
from dataclasses import dataclass

import aiohttp
from servers import MODEL, Server, serve

FLAGS = ["--max-num-seqs", "16", "--max-model-len", "2048", "--max-num-queued-reqs", "100"]
FLAGS += ["--kv-cache-memory-bytes", "256M"]  # prefixes fill it during the warm-up, so any later growth is a leak
KINDS = {"chat": 40, "bulk": 25, "structured": 10, "hang-up": 15, "bad input": 9, "slow reader": 1}
WORDS = "sea light number bread train night bee game river stone winter market".split()  # noqa: SIM905
BAD_BODIES = [
    b'{"messages": [',
    b"[" * 100_000,
    b'{"messages": [{"role": "user", "content": "Hi"}], "temperature": "warm"}',
    b'{"messages": [{"role": "user", "content": "Hi"}], "structured_outputs": {"regex": "("}}',
    b'{"messages": [{"role": "user", "content": "%b"}]}' % (b"word " * 400_000),
]
CAPACITY_S = 45
WARM_UP_SHARE = 0.2
MAX_GROWTH = 0.05


@dataclass
class Clients:
    http: aiohttp.ClientSession

    def __post_init__(self) -> None:
        self.rng = random.Random(0)
        self.outcomes: dict[str, tuple[str, str]] = {}  # a kind and an outcome, by X-Request-Id
        self._numbers = itertools.count()

    async def send_one(self) -> None:
        label, (kind,) = f"soak-{next(self._numbers)}", self.rng.choices(list(KINDS), list(KINDS.values()))
        try:
            async with asyncio.timeout(self.rng.uniform(0.05, 10) if kind == "hang-up" else None):
                outcome = await self._exchange(label, kind)
        except TimeoutError:
            outcome = "hung up" if kind == "hang-up" else "FAULT: no answer"
        except aiohttp.ClientError as error:
            outcome = f"FAULT: {type(error).__name__}"
        self.outcomes[label] = kind, outcome

    async def _exchange(self, label: str, kind: str) -> str:
        body, headers = self._body(kind), {"X-Request-Id": label, "Content-Type": "application/json"}
        data = self.rng.choice(BAD_BODIES) if kind == "bad input" else json.dumps(body)
        async with self.http.post("/v1/chat/completions", data=data, headers=headers) as reply:
            if reply.status != 200 or not body.get("stream"):
                await reply.json()
                return str(reply.status) if reply.status in (200, 400, 413, 429) else f"FAULT: {reply.status}"
            await asyncio.sleep(120 if kind == "slow reader" else 0)
            return _outcome_of_stream(await reply.text(), body.get("n", 1))

    def _body(self, kind: str) -> dict:
        rng = self.rng
        text = "Write about " + " ".join(rng.choices(WORDS, k=rng.randint(5, 200 if kind == "bulk" else 40)))
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": rng.randint(8, 64), "stream": True}
        targets = {"ttft_slo_ms": 2000, "tpot_slo_ms": 200, "buffer_response": rng.random() < 0.3}
        schema = {"properties": {rng.choice(WORDS): {"type": "integer", "maximum": rng.randrange(10**6)}}}
        return body | {
            "chat": {"priority": rng.choice([-1, 0, 0]), "scheduling_params": targets | {"max_queue_ms": 20_000}},
            "bulk": {"priority": rng.randint(1, 1000), "stream": False, "n": rng.choice([1, 1, 2])},
            "structured": {"structured_outputs": {"json": schema}},
            "hang-up": {"priority": rng.randint(-1, 1), "stream": rng.random() < 0.5},
            # Its events are large enough to fill the connection's buffers.
            "slow reader": {
                "priority": -1,
                "max_tokens": 450,
                "ignore_eos": True,
                "logprobs": True,
                "top_logprobs": 20,
            },
        }.get(kind, {})


def _outcome_of_stream(text: str, choices: int) -> str:
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    errors = [event["error"]["type"] for event in events if "error" in event]
    finishes = sum(bool(choice["finish_reason"]) for event in events for choice in event.get("choices", ()))
    outcomes = {(choices, ()): "200", (0, ("rate_limit_error",)): "429 in the stream"}
    ends_once = text.endswith("data: [DONE]\n\n") and text.count("data: [DONE]") == 1
    return (ends_once and outcomes.get((finishes, tuple(errors)))) or f"FAULT: {finishes} finishes, errors {errors}"


def _socket_with_a_small_buffer(address: tuple) -> socket.socket:
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)  # as on a network; loopback buffers megabytes
    return connection


async def measure_capacity(clients: Clients) -> float:
    """Requests of the mix that end in a second, while there are always more than the slots."""

    async def one_after_another() -> None:
        while True:
            await clients.send_one()

    senders = [asyncio.create_task(one_after_another()) for _ in range(24)]
    await asyncio.sleep(CAPACITY_S / 3)
    before = len(clients.outcomes)
    await asyncio.sleep(CAPACITY_S)
    for sender in senders:
        sender.cancel()
    return (len(clients.outcomes) - before) / CAPACITY_S


async def overload(clients: Clients, rate: float, duration_s: float) -> None:
    end_s = time.monotonic() + duration_s
    async with asyncio.TaskGroup() as requests:
        while time.monotonic() < end_s:
            requests.create_task(clients.send_one())
            await asyncio.sleep(clients.rng.expovariate(rate))


async def watch(server: Server, http: aiohttp.ClientSession, megabytes: list[float], paused: set[str]) -> None:
    while True:
        await asyncio.sleep(1)
        megabytes.append(server.resident_mb())
        async with http.get("/scheduler/requests?limit=1000") as reply:
            paused |= {entry["id"] for entry in (await reply.json())["data"] if entry["reason"] == "slow_reader"}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--minutes", type=float, default=15)
    options = parser.parse_args()
    connector = aiohttp.TCPConnector(limit=0, force_close=True, socket_factory=_socket_with_a_small_buffer)
    settings = {
        "connector": connector,
        "timeout": aiohttp.ClientTimeout(60 * options.minutes + 600),
        "read_bufsize": 4096,
    }
    megabytes, paused = [], set()
    async with (
        serve(options.model, *FLAGS) as server,
        aiohttp.ClientSession(f"http://127.0.0.1:{server.port}", **settings) as http,
    ):
        clients = Clients(http)
        capacity = await measure_capacity(clients)
        print(f"Capacity: {capacity:.2f} requests/s. Sending twice that for {options.minutes:g} minutes.", flush=True)
        clients.outcomes.clear()
        watching = asyncio.create_task(watch(server, http, megabytes, paused))
        await overload(clients, 2 * capacity, 60 * options.minutes)
        await asyncio.sleep(2)
        watching.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await watching
        load, log = await (await http.get("/load")).json(), server.log()

    for (kind, outcome), count in sorted(Counter(clients.outcomes.values()).items()):
        print(f"{kind:12} {outcome:20} {count:6}")
    lines = Counter(entry.get("request_id") for entry in log)
    warm = megabytes[int(WARM_UP_SHARE * 60 * options.minutes) :]
    print(f"{len(clients.outcomes)} requests; {len(paused)} were paused for their readers")
    print(f"Resident after warm-up: {min(warm):,.0f} to {max(warm):,.0f} MB, {max(warm) / min(warm) - 1:.1%} apart")
    checks = {
        "One outcome each, and no 5xx": not any("FAULT" in outcome for _, outcome in clients.outcomes.values()),
        "One log line each": all(lines[label] == 1 for label in clients.outcomes),
        "No error in the log": not any(entry["level"].upper() == "ERROR" for entry in log),
        "Nothing open, and all blocks free": (load["running"], load["waiting"], load["kv_usage"]) == (0, 0, 0),
        "Memory flat": max(warm) <= (1 + MAX_GROWTH) * min(warm),
    }
    for name, holds in checks.items():
        print(f"{name}: {'ok' if holds else 'FAILED'}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    asyncio.run(main())
