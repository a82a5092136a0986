import asyncio
import json
import random
import threading

import pytest
from fastapi import FastAPI
from serving import eventually
from starlette.requests import ClientDisconnect, Request

from headway import InvalidRequestError
from headway.api.http import bodies
from headway.api.http.bodies import MAX_DEPTH, MAX_STRINGS_AND_CONTAINERS, MAX_VALUES, read_json
from headway.api.http.keys import ApiKey
from headway.priority_executor import Standing
from headway.scheduling.admission.rules import PriorityRules
from headway.scheduling.sequence import Tenant
from headway.sizes import json_size
from headway.turns import give_way

TEXTS = [
    r'["\ud83d", "\ude00", "\ud83d\ude00", "\ud83dx", "\u0000", "∀é"]',
    '"\ud83d"',
    "[NaN, -Infinity, 1e999, -0, -0.0, 0.1, 1E5, 5e-324, 18446744073709551616, -9223372036854775809]",
    "[-0, -0.0, 0.1, 1E5, 5e-324, 18446744073709551616, -9223372036854775809]",
    ' {"a": 1, "a": {"b": [null, true]}}\n',
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
@pytest.mark.parametrize("padding", [0, bodies.SLICE_BYTES + 1], ids=["small", "large"])
@pytest.mark.parametrize("text", TEXTS, ids=ascii)
def test_reads_what_python_reads(text, padding, encoding):
    raw = (text + " " * padding).encode(encoding, "surrogatepass")
    assert repr(read_json(raw)) == repr(json.loads(raw))


def test_depth_ignores_strings_wherever_the_slices_end(monkeypatch):
    rng = random.Random(0)
    for slice_bytes in range(1, 9):
        monkeypatch.setattr(bodies, "SLICE_BYTES", slice_bytes)
        value = 0
        for _ in range(MAX_DEPTH):
            text = "".join(rng.choices('\\"[]{},', k=rng.randrange(5)))
            value = rng.choice([[text, value], {text: value}])
        assert read_json(json.dumps(value).encode()) == value
        with pytest.raises(InvalidRequestError, match="the limit is 256 levels"):
            read_json(json.dumps([value]).encode())


def test_another_encoding_does_not_hide_depth():
    with pytest.raises(InvalidRequestError, match="256 levels"):
        read_json(('["∀",' + "[" * 300 + "]" * 301).encode("utf-16"))  # one of its bytes is a quote


@pytest.mark.parametrize(("item", "limit"), [(b"null", MAX_VALUES), (b'""', MAX_STRINGS_AND_CONTAINERS)])
def test_values_are_taken_up_to_their_limit(item, limit):
    def listed(count):
        return b"[" + (item + b",") * (count - 1) + item + b"]"

    assert len(read_json(listed(limit - 1))) == limit - 1
    with pytest.raises(InvalidRequestError, match=f"at most {limit} "):
        read_json(listed(limit + 1))


def test_size_is_that_of_compact_json_until_it_is_too_large():
    value = {"a": [1, 2.5, None, True, [], {}], "bc": {"d": "text"}}
    assert json_size(value, up_to=100) == len(json.dumps(value, separators=(",", ":")))
    assert 10 < json_size([value] * 1000, up_to=10) < 2000


@pytest.mark.parametrize(
    ("header", "agent", "priority"),
    [(None, b"", 3), ("7", b"bot", 7), ("-9", b"", 1), ("soon", b"", 3), (None, b"bot", 9), (None, b"boss", 1)],
)
async def test_work_on_a_large_body_goes_by_key_and_headers_and_stops_at_a_hang_up(header, agent, priority):
    begun, threads = asyncio.Event(), []
    loop, key = asyncio.get_running_loop(), ApiKey(Tenant("a"), priority=3, best_priority=1)

    async def hang_up():
        await begun.wait()
        return {"type": "http.disconnect"}

    def endless():
        threads.append(threading.current_thread())
        loop.call_soon_threadsafe(begun.set)
        while True:
            give_way()

    headers = [(b"x-vllm-priority", header.encode())] if header else []
    app = FastAPI()
    app.state.priority_rules = PriorityRules(["model:a=5", "header:User-Agent:bot=9", "header:User-Agent:boss=0"])
    scope = {"type": "http", "app": app, "headers": [*headers, (b"user-agent", agent)], "api_key": key}
    request = Request(scope | {"state": {"body_bytes": 10**6}}, hang_up)
    assert bodies.standing_of(request) == Standing(priority, key.tenant)
    with pytest.raises(ClientDisconnect):
        await bodies.work_for(request, endless)
    await eventually(lambda: not threads[0].is_alive())
