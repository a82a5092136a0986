import json
import random

import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from headway.api.chat.parsing.parts import CallArguments, CallStart, Tool
from headway.errors import InvalidRequestError

FAMILIES = ["plain", "hermes", "llama", "mistral", "magistral", "phi", "functools"]
END = 256


def schema(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def with_unit(*units):
    return schema(unit={"$ref": "#/$defs/Unit"}) | {"$defs": {"Unit": {"enum": list(units)}}}


class Model:
    """Has a token for each byte and each added token, and writes whatever a grammar lets it."""

    def __init__(self, dialect, added_tokens, *, special=True):
        self.dialect = dialect
        vocabulary = {piece: index for index, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
        self.tokenizer = Tokenizer(models.BPE(vocabulary, []))
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        self.tokenizer.add_special_tokens(["<end>"])
        (self.tokenizer.add_special_tokens if special else self.tokenizer.add_tokens)(list(added_tokens))
        self.guide = LLTokenizer(self.tokenizer.to_str(), eos_token=END, slices=[])

    def matcher(self, tools, parallel):
        matcher = LLMatcher(self.guide, self.dialect.forced_call_grammar(tools, parallel=parallel), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def may_write(self, tools, *calls, parallel=False):
        matcher = self.matcher(tools, parallel)
        token_ids = self.tokenizer.encode(self.dialect.call_format.spell(calls)).ids
        return matcher.consume_tokens(token_ids) and matcher.is_accepting()

    def babble(self, tools, rng, *, parallel=False):
        """The calls that the parser finds in random tokens."""
        matcher = self.matcher(tools, parallel)
        token_ids = []
        while (token_id := rng.choice([i for i, bias in enumerate(matcher.compute_logit_bias()) if bias])) != END:
            assert matcher.consume_token(token_id), matcher.get_error()
            token_ids.append(token_id)
        parser = self.dialect.parser(tools, "closed", calls="forced", parallel=parallel)
        parts = parser.feed(self.tokenizer.decode(token_ids, skip_special_tokens=False)) + parser.finish()
        assert [type(part) for part in parts] == [CallStart, CallArguments] * (len(parts) // 2)
        assert not parser.is_inside_call
        return [(start.name, json.loads(rest.text)) for start, rest in zip(parts[::2], parts[1::2], strict=True)]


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
