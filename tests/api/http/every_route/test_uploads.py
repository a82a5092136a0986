"""Large and slow bodies, on any route."""

import io
import urllib.error
import urllib.request

import aiohttp
import httpx
import pytest
from guarded_app import HEADERS, TOO_LARGE, begin_upload

from headway.api.generation.adapter import ServedModel
from headway.api.http import bodies


def test_declared_length_over_the_limit_is_refused_before_any_of_the_body(server):
    with begin_upload(server, TOO_LARGE) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


async def test_clients_that_send_all_before_they_read_see_the_413(server):
    url, body = f"{server.url}/v1/completions", b" " * TOO_LARGE
    assert server.http.post(url, content=iter([body, body])).status_code == 413  # chunked
    async with aiohttp.ClientSession() as session, session.post(url, data=io.BytesIO(body), headers=HEADERS) as reply:
        assert "larger than 32 MiB" in await reply.text()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # it asks for the connection to be closed
    with pytest.raises(urllib.error.HTTPError, match="413") as raised:
        opener.open(urllib.request.Request(url, body, HEADERS))
    raised.value.close()


def test_body_of_exactly_the_limit_is_taken(server):
    body = b'{"prompt": "hi"}'.ljust(bodies.MAX_BODY_BYTES)
    assert server.http.post("/v1/completions", content=body).status_code == 200


def test_client_that_stalls_in_its_upload_is_let_go(server, lines, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_SILENCE_S", 0.01)
    monkeypatch.setattr(bodies, "MAX_DISCARD_SILENCE_S", 0.01)
    with begin_upload(server, 100, b"{") as connection, connection.makefile("rb") as reply:
        assert reply.read().startswith(b"HTTP/1.1 408")
    assert [each.fields["outcome"] for each in lines()] == ["upload_timeout"]


@pytest.mark.parametrize(("owner", "step"), [(bodies, "read_json"), (ServedModel, "resolve")])
def test_others_are_answered_while_a_large_body_is_worked_on(server, monkeypatch, owner, step):
    work, statuses = getattr(owner, step), []

    def ask_meanwhile(*arguments):
        statuses.append(httpx.get(f"{server.url}/health", timeout=20).status_code)
        return work(*arguments)

    monkeypatch.setattr(owner, step, ask_meanwhile)
    assert server.complete(prompt="word " * 10**5).json()["error"]["code"] == "context_length_exceeded"
    assert statuses == [200]


def test_long_lists_of_tokens_come_back_whole(server):
    text = "naïve café " * 20_000
    reply = server.post("/tokenize", {"prompt": text, "return_token_strs": True, "add_special_tokens": False}).json()
    assert reply["count"] == len(reply["tokens"]) == len(reply["token_strs"]) > 40_000
    assert server.post("/detokenize", {"tokens": reply["tokens"]}).json()["prompt"] == text
