"""The grammars that force calls in a syntax other than JSON, and those around reasoning."""

import json
import random

import jsonschema
import pytest
from answers import Answer, Model, merge, schema

from headway.api.chat.parsing.parts import Tool
from headway.errors import InvalidRequestError
from headway.sampling.compiling import matcher_for

OWN_SYNTAX = ["qwen xml", "glm4.5", "glm4.7", "gemma4"]
STRING, SHORT = {"type": "string"}, {"type": "string", "maxLength": 3}
DIGIT = {"type": "integer", "minimum": 3, "maximum": 9}
NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}, "n": DIGIT}, "required": ["n"]}
NEXT = "<|end|><|start|>assistant"


@pytest.fixture
def model(dialects, added_tokens):
    return lambda family: Model(dialects[family], added_tokens[family])


@pytest.mark.parametrize("family", ["qwen xml", "glm4.5", "gemma4", "harmony", "deepseek v3", "kimi"])
def test_whatever_the_grammar_allows_is_parsed_as_calls_that_follow_the_schema(model, family):
    properties = {
        "text": STRING,
        "text_or_more": {"anyOf": [SHORT, DIGIT, {"type": ["null", "boolean"]}]},
        "listed": {"enum": ["1", 2, None, ["a"], {"k": "v"}]},
        "code": {"type": "string", "pattern": "^[a-c]{2}$|^x$"},
        "pair": {"type": "array", "prefixItems": [DIGIT], "items": SHORT, "minItems": 1, "maxItems": 3},
        "node": {"$ref": "#/$defs/Node"},
    }
    parameters = {"type": "object", "properties": properties, "required": ["text_or_more"], "$defs": {"Node": NODE}}
    tools = {"get": Tool("get", parameters=parameters, strict=True), "get_all": Tool("get_all")}
    writer, rng = model(family), random.Random(0)
    calls = [call for _ in range(25) for call in writer.babble(list(tools.values()), rng, parallel=True)]
    for name, arguments in calls:
        jsonschema.validate(arguments, tools[name].parameters or {"maxProperties": 0})
    assert {key for _, arguments in calls for key in arguments} == properties.keys()
    assert (len(calls) > 25) == (family != "harmony")
    assert all(len(writer.babble([Tool("f")], rng)) == 1 for _ in range(5))


@pytest.mark.parametrize(
    ("declared", "allowed", "refused"),
    [
        (STRING, ["", "\n a\n", '<b>"é" \\ 🌦</b>', "123"], []),
        ({"type": ["string", "null"]}, [None, "nullable", "null and void", "1"], []),
        ({"anyOf": [STRING, DIGIT]}, [5, "5 apples", "a"], [12]),
        (DIGIT, [3], [2, "a", None]),
        ({"type": "string", "minLength": 2, "maxLength": 3}, ["天気"], ["天", "abcd"]),
        ({"type": ["string", "null"], "maxLength": 5000}, ["a", None], ["a" * 5001]),
        ({"type": "string", "pattern": r"\d/"}, ["a1/b"], ["a/b"]),
        ({"type": "string", "format": "date"}, ["2024-02-29"], ["2023-02-29", "soon"]),
        ({"type": "string", "format": "date-time"}, ["2024-12-31T23:59:00.5+01:00"], ["2024-12-31"]),
        ({"type": "string", "format": "ipv6"}, ["::1", "a::", "1:2:3:4:5:6:7:8"], ["1:2", "::1::"]),
        ({"type": "string", "format": "email"}, ["a.b+c@d.org"], ["a@"]),
        ({"const": "a"}, ["a"], ["b"]),
        ({"type": "array", "items": DIGIT, "maxItems": 2}, [[], [3, 4]], [[3, 4, 5], [1]]),
        ({"type": "object", "additionalProperties": DIGIT}, [{}, {"x": 3, "y": 4}], [{"x": "3"}]),
        ({"allOf": [schema(j=DIGIT), schema(k=SHORT)]}, [{"j": 3, "k": ""}], [{"j": 3}]),
        (
            {"oneOf": [schema(k={"const": 1}), schema(k={"const": 2}, n=DIGIT)]},
            [{"k": 1}, {"k": 2, "n": 3}],
            [{"k": 2}],
        ),
        ({}, ["a", 1.5, True, [{"k": None}]], []),
    ],
    ids=str,
)
@pytest.mark.parametrize("family", ["qwen xml", "glm4.7", "gemma4"])
def test_values_follow_the_schema(model, family, declared, allowed, refused):
    writer, tools = model(family), [Tool("f", parameters=schema(a=declared), strict=True)]
    fresh = writer.matcher(tools, parallel=False)
    texts = (writer.dialect.call_format.spell([("f", json.dumps({"a": each}))]) for each in allowed + refused)
    assert [writer.follows(fresh.deep_copy(), text) for text in texts] == [True] * len(allowed) + [False] * len(refused)


@pytest.mark.parametrize("family", OWN_SYNTAX)
def test_required_keys_must_come_and_unlisted_ones_only_where_the_schema_is_open(model, family):
    closed = {"type": "object", "properties": {"a": DIGIT, "b": DIGIT}, "required": ["b"]}
    writer = model(family)
    for parameters, verdicts in ((closed, [1, 1, 0, 0]), (closed | {"additionalProperties": True}, [1, 1, 0, 1])):
        arguments = ['{"a": 3, "b": 3}', '{"b": 3}', '{"a": 3}', '{"b": 3, "c": "x"}']
        assert [writer.may_write([Tool("f", parameters=parameters)], ("f", each)) for each in arguments] == verdicts


@pytest.mark.parametrize("family", OWN_SYNTAX)
def test_what_the_syntax_cannot_enforce_is_refused_only_for_a_strict_tool(model, family, caplog):
    parameters = {"type": "object", "minProperties": 1}
    with pytest.raises(InvalidRequestError, match="'f' can't be enforced: minProperties: this model's format"):
        model(family).matcher([Tool("f", parameters=parameters, strict=True)], parallel=False)
    assert model(family).may_write([Tool("f", parameters=parameters)], ("f", "{}"))
    assert [record.args for record in caplog.records] == [("minProperties",)]


@pytest.mark.parametrize(
    ("family", "tool", "message"),
    [
        ("harmony", Tool("two words"), "name of the tool 'two words' can't be written"),
        ("gemma4", Tool("a{b"), "name of the tool"),
        ("qwen xml", Tool("f", parameters=schema(**{"a>b": STRING})), "the key 'a>b' can't be written"),
    ],
)
def test_a_name_that_the_format_cannot_spell_is_refused(dialects, family, tool, message):
    with pytest.raises(InvalidRequestError, match=message):
        dialects[family].forced_call_grammar([tool], parallel=False)


@pytest.mark.parametrize(
    ("family", "state", "reasoning", "before_answer"),
    [
        ("qwen xml", "open", "Hm.\n</think>\n\n", ""),
        ("glm4.5", "optional", "\n<think>Hm.</think>\n", ""),
        ("gemma4", "optional", "<|channel>thought\nHm.\n<channel|>", ""),
        ("harmony", "optional", f"<|channel|>analysis<|message|>Hm.{NEXT}", "<|channel|>final<|message|>"),
        ("harmony", "open", f"Hm.{NEXT}", "<|channel|>final <|constrain|>json<|message|>"),
    ],
)
def test_the_model_may_reason_and_then_must_call_or_follow_the_form(
    model, added_tokens, family, state, reasoning, before_answer
):
    writer, tools = model(family), [Tool("f")]
    dialect = writer.dialect
    form, call = 'start: %json {"enum": [[1]]}', dialect.forced_call_grammar(tools, parallel=False)
    fresh = matcher_for(dialect.turn_format.grammar(form, call, state, added_tokens[family]), writer.guide)
    answers = {
        before_answer + "[1]": Answer("[1]", [], "Hm."),
        dialect.call_format.spell([("f", "{}")]).removeprefix(NEXT): Answer("", [("f", "{}")], "Hm."),
    }
    for text, answer in answers.items():
        assert writer.follows(fresh.deep_copy(), reasoning + text)
        assert writer.follows(fresh.deep_copy(), text) == (state == "optional")
        assert merge(dialect, [reasoning + text], state, tools=tools) == answer
    assert not writer.follows(fresh.deep_copy(), reasoning + before_answer + "Hi")
