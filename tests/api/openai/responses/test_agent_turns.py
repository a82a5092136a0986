"""Requests in the shapes that coding agents send, as OpenAI's client reads the replies."""

import json
import logging

import pydantic
import pytest
from in_process import stepped_server
from openai.types.responses import Response, ResponseStreamEvent
from serving import events

from headway import EngineConfig
from headway.api.generation import hosted_tools
from headway.api.openai.responses.request import ResponsesRequest

KEY = {"type": "object", "properties": {"key": {"type": "string"}}}
GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": '"[ab]{3}\n'}
NOTES = {"type": "namespace", "name": "notes", "description": "Kept notes.", "tools": [{"name": "read"}]}
LATE = {"type": "namespace", "name": "late", "tools": [{"type": "function", "name": "sort", "parameters": KEY}]}
TOOLS = [
    {"type": "custom", "name": "edit", "format": GRAMMAR},
    {**NOTES, "tools": [{"type": "function", "name": "read", "parameters": KEY}]},
    {"type": "tool_search", "execution": "client", "parameters": KEY},
    {"type": "web_search"},
]
AGENT = {
    "tools": TOOLS,
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "reasoning": {"summary": "auto"},
    "text": {"verbosity": "low"},
    "prompt_cache_key": "thread",
    "client_metadata": {"turn": "1"},
}
OPENING = [{"role": role, "content": f"Text {n}."} for n, role in enumerate(["developer"] * 2 + ["user"] * 2)]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def conversation(*items, **fields):
    return ResponsesRequest.model_validate({"input": list(items), **fields}).to_conversation()[0]


def without_ids(items):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id", "status")} for item in items]


async def test_each_kind_of_call_comes_back_as_history_and_keeps_the_prefix(service, script, caplog):
    hosted_tools._logged.clear()
    turns = [
        (
            call("edit", input='say "é"\n'),
            {"type": "custom_tool_call", "name": "edit", "input": 'say "é"\n'},
            [{"type": "custom_tool_call_output", "output": "Edited."}],
        ),
        (
            call("notes__read", key="a"),
            {"type": "function_call", "name": "read", "namespace": "notes", "arguments": '{"key": "a"}'},
            [{"type": "function_call_output", "output": [{"type": "input_text", "text": "Blue."}]}, OPENING[0]],
        ),
        (
            call("tool_search", key="b"),
            {"type": "tool_search_call", "execution": "client", "arguments": {"key": "b"}},
            [{"type": "tool_search_output", "tools": [LATE]}],
        ),
        (call("sort"), {"type": "function_call", "name": "sort", "namespace": "late", "arguments": "{}"}, []),
    ]
    history, before = list(OPENING), 0
    http = service().http
    for text, expected, results in turns:
        script.append(f"<think>Hm.</think>{text}")
        body = AGENT | {"input": [item | {"id": f"new_{before}"} for item in history], "stream": True}
        parts = events(await http.post("/responses", json=body))
        assert parts[-1]["type"] == "response.completed", parts[-1]["response"]["error"]
        pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(parts)
        response = parts[-1]["response"]
        thought, item = response["output"]
        assert without_ids([item]) == [expected]
        assert [part["item"] for part in parts if part["type"] == "response.output_item.done"] == [thought, item]
        deltas = [part["delta"] for part in parts if part["type"] == "response.custom_tool_call_input.delta"]
        assert "".join(deltas) == item.get("input", "")
        assert response["usage"]["input_tokens_details"]["cached_tokens"] > before - 32
        before = response["usage"]["input_tokens"]
        history += [thought | {"content": None}, item, *(each | {"call_id": item["call_id"]} for each in results)]

    shown = script.asked[-1].messages
    assert [each.get("reasoning_content") for each in shown if each["role"] == "assistant"] == ["Hm."] * 3
    assert all(text in str(shown) for text in ("Kept notes.", "late__sort", "[ab]{3}", "Edited.", "Blue."))
    warnings = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    assert len(warnings) == 1
    assert "'web_search'" in warnings[0]


def test_named_custom_tool_writes_what_its_grammar_allows(client):
    choice = {"type": "custom", "name": "edit"}
    response = client.responses.create(model="", input="Hi", tools=TOOLS[:1], tool_choice=choice, temperature=0)
    (item,) = Response.model_validate(response.to_dict()).output
    assert (item.type, item.input[0], len(item.input), item.input[1:].strip("ab")) == ("custom_tool_call", '"', 5, "\n")


def test_tools_in_the_input_are_listed_at_its_start_and_described_in_place_later():
    first, later = ({"type": "additional_tools", "role": "developer", "tools": [each]} for each in (NOTES, LATE))
    told = conversation(first, *OPENING, later)
    assert ([tool.name for tool in told.tools], told.unlisted_tools) == (["notes__read", "late__sort"], {"late__sort"})
    assert told.messages[:-1] == conversation(*OPENING, tools=[NOTES]).messages
    assert "late__sort" in told.messages[-1]["content"]


def test_request_for_a_summary_has_its_history_but_no_tools():
    found = {"type": "tool_search_output", "call_id": "a", "tools": [LATE]}
    told = conversation(*OPENING, {"type": "tool_search_call", "call_id": "a", "arguments": {}}, found, tools=[])
    assert (told.tools, [each["role"] for each in told.messages[-2:]]) == ([], ["assistant", "tool"])


def test_other_agents_messages_are_the_users_and_a_hosted_search_is_left_out():
    parts = [{"type": "input_text", "text": "Task:\n"}, {"type": "encrypted_content", "encrypted_content": "Count."}]
    effort = {"type": "configuration_update", "reasoning": {"effort": "high"}}
    told = conversation({"type": "web_search_call"}, effort, {"type": "agent_message", "content": parts})
    assert (told.messages, told.reasoning_effort) == ([{"role": "user", "content": "Task:\nCount."}], "high")


@pytest.mark.parametrize("packed", ["gAAAAAB-of-another-provider", "headway1:é", "headway1:/w=="])
def test_reasoning_that_we_cannot_unpack_gives_way_to_its_summary(packed):
    item = {"type": "reasoning", "encrypted_content": packed, "summary": [{"text": "In short."}]}
    assert conversation(item).messages[0]["reasoning"] == "In short."


IMAGE = [{"type": "input_image", "image_url": "data:image/png;base64,"}]


def test_model_is_told_of_an_image_that_a_tool_returned():
    (result,) = conversation({"type": "function_call_output", "output": IMAGE}).messages
    assert "The image was left out" in result["content"]


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice", "'web_search', which this server"),
        ({"tools": TOOLS[-1:], "tool_choice": "required"}, "tool_choice", "'web_search', which this server"),
        ({"tools": TOOLS, "tool_choice": {"type": "custom", "name": "x"}}, "tool_choice", "not among the tools"),
        ({"tools": [NOTES, {"name": "notes__read"}]}, "tools", "both be called 'notes__read'"),
        ({"tools": [NOTES | {"tools": [NOTES]}]}, "tools[0].tools[0]", "a function or a custom tool"),
        ({"tools": [{"type": "custom", "name": "a", "format": {}}]}, "tools[0].format", "text or grammar"),
        ({"tools": [{"type": ["function"]}]}, "tools[0].type", "string"),
        ({"tools": [7]}, "tools[0]", "JSON object"),
        ({"input": [{"role": "user", "content": IMAGE}]}, "input[0].content[0]", "images"),
        ({"input": [{"type": "compaction", "encrypted_content": "a"}]}, "input[0]", "one of these types"),
        ({"input": [{"id": "msg_1"}]}, "input", "--enable-response-store"),
        ({"background": True}, "background", "--enable-response-store"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_request_is_refused_with_its_cause(server, fields, param, cause):
    reply = server.post("/v1/responses", {"input": "Hi", **fields})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert cause in reply.json()["error"]["message"]


def test_long_stream_is_refused_with_the_code_on_which_agents_compact(server):
    reply = server.post("/v1/responses", AGENT | {"input": "word " * 3000, "stream": True})
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")


async def test_stream_that_fails_midway_ends_as_a_failed_response(thinking_model):
    body = {"input": "Hi", "stream": True, "ignore_eos": True}
    async with (
        stepped_server(EngineConfig(thinking_model, num_threads=1)) as server,
        server.http.stream("POST", "/v1/responses", json=body) as reply,
    ):
        await server.http.delete(f"/scheduler/requests/{reply.headers['X-Request-Id']}")
        await reply.aread()
    *_, error, failed = parts = events(reply)
    assert [part["sequence_number"] for part in parts] == list(range(len(parts)))
    assert (error["type"], failed["type"], failed["response"]["status"]) == ("error", "response.failed", "failed")
    assert failed["response"]["error"] == {"code": "invalid_prompt", "message": error["message"]}
