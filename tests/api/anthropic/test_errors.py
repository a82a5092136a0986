"""Errors in Anthropic's shape, and its header for keys."""

import asyncio
import json
import logging

import anthropic
import pytest
from guarded_app import TOO_LARGE, client_without_a_model
from in_process import stepped_engine

from headway.api.anthropic.messages import MessagesAdapter
from headway.api.generation import hosted_tools

HI = {"messages": [{"role": "user", "content": "Hi"}]}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def error_of(reply):
    assert reply.json()["type"] == "error"
    assert reply.headers["Request-Id"] == reply.headers["X-Request-Id"]
    return reply.status_code, reply.json()["error"]["type"]


@pytest.mark.parametrize("prefix", ["", "/llm"])
async def test_errors_from_every_layer_have_the_shape(prefix):
    async with client_without_a_model(root_path=prefix) as http:
        for path in (f"{prefix}/v1/messages", "/v1/messages/count_tokens"):
            assert error_of(await http.post(path, json={})) == (400, "invalid_request_error")
            assert error_of(await http.post(path, headers={"Authorization": ""})) == (401, "authentication_error")
            assert error_of(await http.post(path, json=HI | {"model": "other"})) == (404, "not_found_error")
            assert error_of(await http.get(path)) == (405, "invalid_request_error")
            too_large = {"Content-Length": str(TOO_LARGE)}
            assert error_of(await http.post(path, headers=too_large)) == (413, "request_too_large")
            assert error_of(await http.post(path, json=HI)) == (503, "overloaded_error")
        assert error_of(await http.get("/v1/messages/batches")) == (404, "not_found_error")
        assert error_of(await http.get("/v1/models/other", headers={"Anthropic-Version": "2023-06-01"}))[0] == 404
        assert list((await http.get("/v1/models/other")).json()) == ["error"]


async def test_either_header_may_hold_the_key_and_neither_is_logged(caplog):
    caplog.set_level(logging.INFO, "headway.api")
    async with client_without_a_model() as http:
        for bearer, own, status in [
            ("", "sk-SECRET", 404),
            ("Bearer placeholder", "sk-SECRET", 404),
            ("Bearer sk-SECRET", "another-SECRET", 404),
            ("", "sk-SECRET1", 401),
        ]:
            reply = await http.get(f"/v1/messages/x{own}x", headers={"Authorization": bearer, "X-Api-Key": own})
            assert reply.status_code == status
    records = [each for each in caplog.records if each.name.startswith("headway")]
    assert len(records) == 4
    assert "SECRET" not in repr(list(map(vars, records)))


async def test_too_long_a_prompt_is_refused_in_the_words_that_make_claude_code_compact(api):
    count = (await api.post(2000 * "!", path="/v1/messages/count_tokens")).json()["input_tokens"]
    for stream in (False, True):
        with pytest.raises(anthropic.BadRequestError) as caught:
            await api.create(2000 * "!", stream=stream)
        assert caught.value.body["error"]["message"] == f"prompt is too long: {count} tokens > 1023 maximum"
    assert (await api.post(15_000 * "!")).json()["error"]["message"].startswith("prompt is too long: ")


async def test_request_that_waits_too_long_gets_a_429_or_pings_and_then_an_error_event(serving):
    async with serving(stepped_engine, stream_hold_s=1, max_num_seqs=1) as api:
        busy = asyncio.create_task(api.post(max_tokens=400, ignore_eos=True))
        await asyncio.sleep(0.1)
        refused = await api.post(scheduling_params={"max_queue_ms": 10})
        assert (*error_of(refused), "Retry-After" in refused.headers) == (429, "rate_limit_error", True)
        *pings, last, end = (await api.post(stream=True, scheduling_params={"max_queue_ms": 1500})).text.split("\n\n")
        assert (pings, end) == (['event: ping\ndata: {"type":"ping"}'], "")
        assert json.loads(last.removeprefix("event: error\ndata: "))["error"]["type"] == "rate_limit_error"
        busy.cancel()
        await asyncio.wait([busy])


async def test_fault_in_mid_stream_raises_in_the_sdk(api, monkeypatch):
    api.script = "Some words."
    monkeypatch.setattr(MessagesAdapter, "_ending_of", lambda *_: 1 / 0)
    with pytest.raises(anthropic.APIStatusError) as caught:
        await api.stream()
    assert (caught.value.status_code, caught.value.body["error"]["type"]) == (200, "api_error")


async def test_hosted_tool_is_left_out_and_logged_once_unless_it_is_demanded(api, caplog, monkeypatch):
    monkeypatch.setattr(hosted_tools, "_logged", set())
    own = {"name": "lamp", "input_schema": {"type": "object"}}
    for choice in ("auto", "any"):
        await api.create(max_tokens=1, tools=[SEARCH, own, {"type": "my SECRET"}], tool_choice={"type": choice})
        assert ("lamp" in api.prompt, "web_search" in api.prompt) == (True, False)
    assert (caplog.text.count("web_search_20250305"), "SECRET" in caplog.text) == (1, False)
    for tools, choice in [([SEARCH], {"type": "any"}), ([own, SEARCH], {"type": "tool", "name": "web_search"})]:
        with pytest.raises(anthropic.BadRequestError, match=r"web_search_20250305.*can.?'t run"):
            await api.create(tools=tools, tool_choice=choice)
