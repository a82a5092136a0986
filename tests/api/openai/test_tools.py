"""Structured output, tools and responses, as OpenAI's client reads them."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from checkpoints import REAL_MODEL
from openai.types.responses import Response, ResponseStreamEvent
from serving import events

QUESTION = "What is the weather in Rome?"
CHAT = {"model": REAL_MODEL, "messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 80}
RESPONSE = {"model": REAL_MODEL, "input": QUESTION, "temperature": 0, "max_output_tokens": 80}


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    coastal: bool
    model_config = pydantic.ConfigDict(extra="forbid")


class Clock(pydantic.BaseModel):
    pass


TOOLS = [openai.pydantic_function_tool(Place), openai.pydantic_function_tool(Clock)]
SET = {"type": "array", "uniqueItems": True}
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]


def test_parse_and_stream_helpers_give_the_same_object(client):
    whole = client.chat.completions.parse(**CHAT, response_format=Place).choices[0].message
    with client.chat.completions.stream(**CHAT, response_format=Place) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == whole.parsed
    assert isinstance(whole.parsed, Place)


@pytest.mark.parametrize(
    ("field", "start"),
    [
        ({"response_format": {"type": "json_object"}}, "{"),
        ({"response_format": {"type": "json_schema", "json_schema": {"strict": False, "schema": SET}}}, "["),
        ({"guided_json": {"type": "array"}}, "["),
        ({"guided_regex": "#[0-9]+"}, "#"),
        ({"guided_choice": ["%"]}, "%"),
        ({"guided_grammar": 'root ::= "&"'}, "&"),
        ({"structured_outputs": {"json_object": True, "disable_any_whitespace": True}}, "{"),
    ],
    ids=str,
)
def test_each_way_to_ask_for_a_structure_works_on_both_routes(server, field, start):
    assert server.complete(**field, max_tokens=2).json()["choices"][0]["text"].startswith(start)
    assert server.chat(**field, max_tokens=2).json()["choices"][0]["message"]["content"].startswith(start)


def test_named_call_streams_its_id_and_name_once_and_its_arguments_in_pieces(server, client):
    request = CHAT | {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "Place"}}}
    whole = client.chat.completions.parse(**request).choices[0]
    (call,) = whole.message.tool_calls
    assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
    assert isinstance(call.function.parsed_arguments, Place)
    choices = [choice for event in events(server.chat(**request, stream=True)) for choice in event["choices"]]
    first, *rest = (piece for choice in choices for piece in choice["delta"].get("tool_calls", ()))
    assert (first["type"], first["function"]["name"], first["id"][:5]) == ("function", "Place", "call_")
    assert len(rest) > 3
    assert all(piece == {"index": 0, "function": {"arguments": piece["function"]["arguments"]}} for piece in rest)
    assert "".join(piece["function"]["arguments"] for piece in (first, *rest)) == call.function.arguments
    assert [choice["finish_reason"] for choice in choices if choice["finish_reason"]] == ["tool_calls"]


@pytest.mark.parametrize("cut", [{"max_tokens": 24}, {"stop": "coastal"}], ids=str)
def test_call_that_is_cut_off_finishes_with_length(client, cut):
    choice = client.chat.completions.create(**CHAT | cut, tools=TOOLS[:1], tool_choice="required").choices[0]
    assert (choice.finish_reason, choice.message.tool_calls[0].function.name) == ("length", "Place")


def test_with_tools_and_a_format_the_model_may_call_or_answer_until_it_repeats_itself(server):
    structure = {"type": "json_schema", "json_schema": {"name": "place", "schema": Place.model_json_schema()}}

    def message(first_token, history=()):
        (token_id,) = server.post("/tokenize", {"prompt": first_token}).json()["tokens"]
        request = {"tools": TOOLS, "parallel_tool_calls": False, "response_format": structure}
        request |= CHAT | {"messages": [*CHAT["messages"], *history]}
        return server.chat(**request, logit_bias={token_id: 30}).json()["choices"][0]["message"]

    exchange = [message("<"), {"role": "tool", "content": "sunny"}]
    assert message("<", exchange)["tool_calls"]
    assert Place.model_validate_json(message("<", exchange * 2)["content"])
    assert Place.model_validate_json(message('{"')["content"])


def test_history_of_calls_gives_one_prompt_on_both_routes(server):
    call = {"name": "Place", "arguments": '{"city": "Rome"}'}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "a", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "21 degrees"}]},
    ]
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": QUESTION}]},
        {"type": "function_call", "call_id": "a", **call},
        {"type": "function_call_output", "call_id": "a", "output": "21 degrees"},
    ]
    chat = server.chat(messages=messages, tools=TOOLS, return_token_ids=True).json()
    prompt = server.post("/detokenize", {"tokens": chat["prompt_token_ids"]}).json()["prompt"]
    assert all(text in prompt for text in ("Be brief.", "coastal", call["arguments"], "21 degrees"))
    request = {"input": items, "instructions": "Be brief.", "tools": FLAT_TOOLS, "max_output_tokens": 8}
    response = Response.model_validate(server.post("/v1/responses", RESPONSE | request).json())
    assert response.usage.input_tokens == chat["usage"]["prompt_tokens"]
    assert response.output_text == chat["choices"][0]["message"]["content"]


def test_tool_choice_none_hides_the_tools(server):
    assert server.chat(tools=TOOLS, tool_choice="none").json()["choices"] == server.chat().json()["choices"]


def test_responses_parse_and_stream_helpers_give_the_same_object(client):
    whole = client.responses.parse(**RESPONSE, text_format=Place, extra_body={"priority": 1})
    with client.responses.stream(**RESPONSE, text_format=Place) as stream:
        assert stream.get_final_response().output_parsed == whole.output_parsed
    assert (type(whole.output_parsed), whole.status, whole.scheduling["priority"]) == (Place, "completed", 1)


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"tools": FLAT_TOOLS, "tool_choice": {"type": "function", "name": "Place"}}, "completed"),
        ({"max_output_tokens": 5, "top_logprobs": 2}, "incomplete"),
    ],
    ids=["call", "cut text"],
)
def test_response_events_have_openais_types_and_add_up(server, fields, ending):
    reply = server.post("/v1/responses", RESPONSE | fields | {"stream": True})
    parts = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events(reply))
    assert [line[7:] for line in reply.text.splitlines() if line.startswith("event: ")] == [part.type for part in parts]
    assert [part.sequence_number for part in parts] == list(range(len(parts)))
    assert (parts[0].type, parts[-1].type) == ("response.created", f"response.{ending}")
    (item,), deltas = parts[-1].response.output, [part for part in parts if part.type.endswith(".delta")]
    assert (item, item.status) == (parts[-2].item, ending)
    if item.type == "function_call":
        assert json.loads("".join(part.delta for part in deltas)) == json.loads(item.arguments)
    else:
        assert "".join(part.delta for part in deltas) == item.content[0].text
        assert [len(token.top_logprobs) for token in item.content[0].logprobs] == [2] * 5


def test_a_thinking_part_gives_the_prompt_that_reasoning_does(server):
    def tokens(answer):
        messages = [*CHAT["messages"], {"role": "assistant"} | answer, *CHAT["messages"]]
        return server.chat(messages=messages, return_token_ids=True).json()["prompt_token_ids"]

    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Warm."}]
    assert tokens({"content": parts}) == tokens({"content": "Warm.", "reasoning": "Hm."})
