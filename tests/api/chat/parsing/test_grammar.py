import random

import pytest
from answers import Model, schema

from headway.api.chat.parsing.parts import Tool
from headway.errors import InvalidRequestError

FAMILIES = ["plain", "hermes", "llama", "mistral", "magistral", "mistral with ids", "phi", "functools"]


def with_unit(*units):
    return schema(unit={"$ref": "#/$defs/Unit"}) | {"$defs": {"Unit": {"enum": list(units)}}}


@pytest.fixture
def model(dialects, added_tokens):
    return lambda family="hermes", **options: Model(dialects[family], added_tokens[family], **options)


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_whatever_the_grammar_allows_is_parsed_as_valid_calls(model, family, special):
    tools = [Tool("get", parameters=with_unit("C")), Tool("get_all", parameters=with_unit("kg")), Tool("now")]
    valid = [("get", {"unit": "C"}), ("get_all", {"unit": "kg"}), ("now", {})]
    writer, rng = model(family, special=special), random.Random(0)
    answers = [writer.babble(tools, rng, parallel=True) for _ in range(10)]
    assert all(calls and all(call in valid for call in calls) for calls in answers)
    assert max(map(len, answers)) > 1
    assert all(len(writer.babble(tools, rng)) == 1 for _ in range(5))


@pytest.mark.parametrize(
    "name", ['a "b" \\ /c/', "天気🌦", "[ARGS]{", "<tool_call>", "a\nb\x7f\x00", " ", "a.b-c:d/é", ""]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_name_may_have_any_characters(model, family, name):
    assert model(family).babble([Tool(name)], random.Random(0)) == [(name, {})]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_model_may_write_as_it_was_trained_to(model, family):
    tools = [Tool("f", parameters=schema(a={"type": "integer"}, b={"type": "string"}))]
    assert model(family).may_write(tools, ("f", '{"a": 1, "b": "é"}'), ("f", '{"a":1,"b":""}'), parallel=True)


@pytest.mark.parametrize(("family", "is_allowed"), [("hermes", True), ("plain", False)])
def test_only_a_model_trained_on_tools_is_led_into_another_call_by_a_new_line(model, family, is_allowed):
    writer = model(family)
    text = writer.dialect.call_format.spell([("f", "{}")]) + "\n"
    assert writer.matcher([Tool("f")], parallel=True).consume_tokens(writer.tokenizer.encode(text).ids) == is_allowed


@pytest.mark.parametrize(
    ("parameters", "allowed", "refused"),
    [
        (None, "{}", '{"a": 1}'),
        ({}, "{}", "[]"),
        ({"type": "object"}, '{"a": 1}', '{"a":  1}'),
        ({"type": "dict", "properties": {"a": {"type": "float"}}}, '{"a": 1.5}', '{"b": 1}'),
        ({"$ref": "#/$defs/Missing"}, '{"a": 1}', "[]"),
        ({"type": ["object", "null"]}, "{}", "null"),
        ({"properties": {"a": {"type": "integer"}}}, '{"a": 1}', '{"a": 1, "made_up": 2}'),
        ({"properties": {}, "additionalProperties": {"type": "integer"}}, '{"a": 1}', '{"a": "1"}'),
        ({"properties": {}, "required": ["a"]}, '{"a": 1}', "{}"),
        ({"properties": {"next": {"$ref": "#"}}}, '{"next": {"next": {}}}', '{"next": 1}'),
        ({"$ref": "#/definitions/A", "definitions": {"A": schema(a={"const": 1})}}, '{"a": 1}', '{"a": 2}'),
        (schema(a={"type": "string", "format": "colour"}), '{"a": "red"}', '{"a": 1}'),
        (schema(a={"type": "array", "uniqueItems": True}), '{"a": [1]}', '{"a": 1}'),
        (schema(a={"const": "é\n"}) | {"x-guidance": {"whitespace_flexible": True}}, '{"a": "é\\n"}', '{ "a": "é\\n"}'),
    ],
)
def test_arguments_follow_the_schema(model, parameters, allowed, refused):
    tools = [Tool("f", parameters=parameters)]
    assert model().may_write(tools, ("f", allowed))
    assert not model().may_write(tools, ("f", refused))


def test_a_strict_tool_is_not_enforced_by_half(dialects):
    tool = Tool("f", parameters=schema(a={"type": "array", "uniqueItems": True}), strict=True)
    with pytest.raises(InvalidRequestError, match="'f' can't be enforced: uniqueItems at '#/properties/a'"):
        dialects["plain"].forced_call_grammar([Tool("g"), tool], parallel=False)


def test_tools_that_are_not_strict_lose_only_what_cannot_be_enforced(model, caplog):
    mail = Tool("mail", parameters=schema(to={"type": "string", "pattern": r"^(?!.*\.\.)[a-z.]{1,5}$"}))
    tools = [mail, Tool("find", parameters=schema(tags={"uniqueItems": True})), Tool("now", strict=True)]
    assert model().may_write(tools, ("mail", '{"to": "a.b"}'))
    assert [record.args for record in caplog.records] == [("pattern, uniqueItems",)]
    assert not model().may_write(tools, ("mail", '{"to": "A.B"}'))


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([], "no `tools`"),
        ([Tool("f", parameters={"type": "string"})], "'f' must be a schema of type 'object'"),
        ([Tool("f", parameters=schema(a={"maximum": float("inf")}))], "'f' .* not valid JSON"),
    ],
)
def test_tools_that_cannot_be_called_are_refused(dialects, tools, message):
    with pytest.raises(InvalidRequestError, match=message):
        dialects["plain"].forced_call_grammar(tools, parallel=True)
