"""Schemas that aren't strict, llama.cpp's spellings, and answers that have been begun."""

import json

import pytest

SEVEN = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"]}
NO_DOUBLE_DOT = {"type": "string", "pattern": r"^(?!.*\.\.)[a-z.]{1,3}$"}


def text_of(reply):
    assert reply.status_code == 200, reply.text
    body = reply.json()
    if "output" in body:
        return body["output"][0]["content"][0]["text"]
    (choice,) = body["choices"]
    return choice["text"] if "text" in choice else choice["message"]["content"]


def respond(server, **fields):
    return server.post("/v1/responses", {"input": "Hi", "max_output_tokens": 12, "temperature": 0, **fields})


def continued(server, prefill, **fields):
    messages = [{"role": "user", "content": "A number, as JSON?"}, {"role": "assistant", "content": prefill}]
    return server.chat(messages=messages, continue_final_message=True, add_generation_prompt=False, **fields)


def test_schema_is_strict_only_if_it_says_so(server):
    def replies(**strict):
        named = {"name": "a", "schema": NO_DOUBLE_DOT, **strict}
        yield server.chat(response_format={"type": "json_schema", "json_schema": named}, max_tokens=12)
        yield respond(server, text={"format": {"type": "json_schema", **named}})

    assert all(1 <= len(json.loads(text_of(reply))) <= 3 for reply in replies())
    assert "a schema that isn't strict: pattern" in server.log
    for reply in replies(strict=True):
        assert reply.status_code == 400
        assert "pattern at '#'" in reply.text
        assert "look-around" in reply.text


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object", "schema": SEVEN}},
        {"response_format": {"type": "json_schema", "schema": SEVEN}},
        {"json_schema": SEVEN | {"not": {"pattern": "a", "type": "string"}}, "grammar": ""},
        {"json_schema": SEVEN, "response_format": {"type": "json_object"}},
        {"json_schema": SEVEN, "guided_json": SEVEN},
        {"json_schema": {}, "grammar": r'root ::= "{\"n\": 7}"', "response_format": {"type": "json_object"}},
        {"grammar": r'root ::= "{\"n\": 7}"'},
        {"grammar": r'start: "{\"n\":" /7/ "}"'},
    ],
    ids=[
        "json_object",
        "json_schema beside type",
        "json_schema",
        "with json_object",
        "twice",
        "beside defaults",
        "gbnf",
        "lark",
    ],
)
def test_constraint_in_llama_cpps_spelling_is_enforced(server, fields):
    assert json.loads(text_of(server.chat(**fields, max_tokens=16))) == {"n": 7}


def test_llama_cpps_spelling_works_on_the_other_routes(server):
    assert text_of(server.complete(grammar='root ::= "&"', max_tokens=4)) == "&"
    assert text_of(respond(server, json_schema={"const": 7})) == "7"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"json_schema": SEVEN, "grammar": 'root ::= "a"'}, "only one of json_schema and grammar"),
        ({"grammar": 'root ::= "a"', "grammar_lazy": True}, "grammar_lazy"),
        ({"response_format": {"type": "json_schema", "schema": SEVEN, "json_schema": {"schema": {}}}}, "only one of"),
    ],
)
def test_constraint_that_would_be_dropped_is_refused(server, fields, cause):
    reply = server.chat(**fields)
    assert reply.status_code == 400
    assert cause in reply.text


def test_answer_goes_on_from_its_prefill_or_starts_after_a_lead_in(server):
    assert json.loads('{"n":' + text_of(continued(server, '{"n":', json_schema=SEVEN, max_tokens=16))) == {"n": 7}
    assert json.loads(text_of(continued(server, "Here it is:", json_schema=SEVEN, max_tokens=16))) == {"n": 7}


@pytest.mark.parametrize("stream", [False, True])
def test_prefill_that_breaks_the_schema_is_refused(server, stream):
    reply = continued(server, '{"m":', json_schema=SEVEN, stream=stream)
    assert reply.status_code == 400
    assert "json_schema can't be enforced: the message to be continued begins an object, but breaks it" in reply.text


def test_forced_call_is_whole_whatever_the_prefill(server):
    tools = [{"type": "function", "function": {"name": "f", "parameters": SEVEN}}]
    reply = continued(server, "<", tools=tools, tool_choice="required", parallel_tool_calls=False, max_tokens=40)
    (call,) = reply.json()["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"n": 7}
