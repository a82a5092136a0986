"""What is enforced of schemas that llguidance refuses as they stand."""

import enum
import json
import re
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

from headway import StructuredOutputs
from headway.sampling.compiling import BYTES
from headway.sampling.grammar import to_lark
from headway.sampling.json_schema import enforcement
from headway.sampling.matchers import GrammarError, new_matcher

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
UUID = "12345678-1234-%d234-a234-123456789012"


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    friend: "Pet | None" = None


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    barks: bool


Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


def of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def matching(pattern):
    return STRING | {"pattern": pattern}


def holding(**properties):
    return {"type": "object", "properties": properties}


def nest(depth, inner, wrap):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def check(schema, allowed, refused, *, strict):
    matcher = new_matcher(to_lark(StructuredOutputs(json=schema, strict=strict)), BYTES)
    assert not matcher.is_error(), matcher.get_error()

    def allows(value):
        copy = matcher.deep_copy()
        return copy.consume_tokens(list(json.dumps(value, ensure_ascii=False).encode())) and copy.is_accepting()

    assert [value for value in allowed if not allows(value)] == []
    assert [value for value in refused if allows(value)] == []


def passed_over(caplog):
    return ", ".join(record.args[0] for record in caplog.records)


A_AND_B = holding(a=INTEGER, b=INTEGER)
ENFORCED = {
    "brackets in a class": (matching(r"^[^[\]]+$"), ["a"], ["[", "a]"]),
    "empty classes": (matching(r"^[^]$|[]"), ["\n"], ["ab"]),
    "dash beside a set": (matching(r"^[\w-.[]+[+--]$"), ["a-.,"], ["a/,"]),
    "braces": (matching(r"^{a{2}}$"), ["{aa}"], ["{a}"]),
    "escapes": (matching(r"^\<\e\cJ\ud83d\ude00[\b]\>\Z"), ["<e\n😀\b>"], ["<e>"]),
    "int64": (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [-9 * 10**18, 9 * 10**18], [2**63, -(2**63) - 1]),
    "float32": ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, [-1.5, 10**18], [4e38, 10**39]),
    "safe integer as a length": (STRING | {"minLength": 2.0, "maxLength": 2**53}, ["ab"], ["a"]),
    "UUID4": (of(pydantic.UUID4), [UUID % 4], [UUID % 1, "a"]),
    "Base64": (of(pydantic.Base64Str), ["YQ=="], ["Y"]),
    "keys of an enum": (of(dict[Colour, int]), [{}, {"red": 1, "blue": 2}], [{"green": 1}, {"red": "a"}]),
    "keys of any text": ({"propertyNames": STRING, "additionalProperties": INTEGER}, [{"a": 1}], [{"a": "b"}]),
    "keys of a pattern": ({"propertyNames": matching("^a"), "additionalProperties": INTEGER}, [{"ab": 1}], [{"b": 1}]),
    "short keys": ({"propertyNames": {"maxLength": 2}}, [{"ab": 1}], [{"abc": 1}]),
    "keys of a format": (of(dict[pydantic.UUID4, int]), [{UUID % 4: 1}], [{"a": 1}]),
    "items that may repeat": ({"items": INTEGER, "uniqueItems": False}, [[1, 1]], [["a"]]),
    "recursive tagged union": (
        of(Pet),
        [{"kind": "cat", "friend": {"kind": "dog", "barks": True}}],
        [{"kind": "dog"}, {"kind": "cat", "barks": True}],
    ),
    "one of two keys": (
        A_AND_B | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "one of two ranges": (INTEGER | {"oneOf": [{"minimum": 1}, {"maximum": 2}]}, [0, 3], [1, 2]),
    "not these": (STRING | {"not": {"enum": ["ab", "a.c"]}}, ["", "a", "abc", "a.", "b"], ["ab", "a.c"]),
    "not null": ({"not": {"type": "null"}}, [1, "a"], [None]),
    "never": (holding(a={"not": {}}, b=INTEGER), [{"b": 1}], [{"a": 1}]),
    "dependency": (A_AND_B | {"dependentRequired": {"a": ["b"]}}, [{"b": 1}, {"a": 1, "b": 1}], [{"a": 1}]),
    "condition": (
        holding(a=STRING, b=INTEGER)
        | {"if": {"properties": {"a": {"const": "x"}}}, "then": {"required": ["b"]}, "else": holding(b={"const": 0})},
        [{"a": "x", "b": 1}, {"a": "y"}, {"a": "y", "b": 0}],
        [{"a": "x"}, {"a": "y", "b": 1}, {}],
    ),
    "unevaluated keys": ({"allOf": [A_AND_B], "unevaluatedProperties": False}, [{"a": 1}], [{"c": 1}]),
    "reference to itself with a type": (holding(a={"type": "object", "$ref": "#"}), [{"a": {"a": {}}}], [{"a": 1}]),
    "references by id and through unknown keywords": (
        holding(a={"$ref": "item"}, b={"$ref": "#/components/B"})
        | {"$id": "urn:x", "components": {"B": {"not": {"type": "null"}}}, "$defs": {"A": INTEGER | {"$id": "item"}}},
        [{"a": 1, "b": 1}],
        [{"a": "x"}, {"b": None}],
    ),
    "127 objects deep": (
        nest(127, INTEGER, lambda inner: holding(a=inner)),
        [nest(127, 1, lambda inner: {"a": inner})],
        [nest(127, "x", lambda inner: {"a": inner})],
    ),
    "types by other names": ({"type": "OBJECT", "properties": {"a": {"type": "int"}}}, [{"a": 1}], ["a", {"a": "x"}]),
    "long descriptions": (INTEGER | {"description": "a" * 2**19}, [1], ["a"]),
}
# With the keyword that is passed over.
PARTLY_ENFORCED = {
    "lookahead": (matching(r"^(?!.*\.\.)[a-z.]{1,5}$"), ["a.b"], ["A", "abcdef"], "pattern"),
    "lookbehind": (matching(r"^[a-c]+(?<!(a|[)]))$"), ["ab"], ["d"], "pattern"),
    "word boundary": (matching(r"^\bab\b$"), ["ab"], ["a"], "pattern"),
    "backreference": (matching(r"^(a|b)-\1$"), ["a-a"], ["c-c"], "pattern"),
    "inner anchors": (matching(r"(^a$)?"), ["a"], ["b"], "pattern"),
    "no regex at all": (matching("(") | {"maxLength": 1}, ["a"], ["ab"], "pattern"),
    "Path": (of(Path), ["/a"], [1], "format"),
    "set": (of(set[int]), [[1, 2]], [["a"]], "uniqueItems"),
    "contains": ({"items": INTEGER, "contains": {"const": 1}}, [[1]], [["a"]], "contains"),
    "inexact multiple": ({"type": "number", "multipleOf": 0.07, "maximum": 1}, [0.14], [2], "multipleOf"),
    "huge minimum": (INTEGER | {"minimum": 10**30}, [10**30], ["a"], "minimum"),
    "overlap": ({"oneOf": [matching("^a"), matching("b$")]}, ["a", "b"], ["c"], "oneOf"),
    "negated pattern": (STRING | {"not": {"pattern": "a"}}, ["b"], [1], "not"),
    "some of the keys": (A_AND_B | {"minProperties": 2}, [{"a": 1, "b": 1}], [{"a": "x"}], "minProperties"),
    "overlapping keys": (
        {"patternProperties": {"^a": INTEGER, "b$": INTEGER}},
        [{"a": 1}],
        [{"a": "x"}],
        "patternProperties",
    ),
    "missing reference": (holding(a={"$ref": "#/nowhere"}, b=INTEGER), [{"a": []}], [{"b": "x"}], "$ref"),
    "other document": (holding(a={"$ref": "other.json"}, b=INTEGER), [{"a": []}], [{"b": "x"}], "$ref"),
    "endless reference": ({"$ref": "#"}, [1], [], "$ref"),
    "unknown type": (holding(a={"type": "any"}, b=INTEGER), [{"a": "x"}], [{"b": "x"}], "type"),
    "malformed keyword": (holding(a=INTEGER | {"enum": "a"}), [{"a": 1}], [{"a": "x"}], "enum"),
    "contradiction": (INTEGER | {"minimum": 2, "maximum": 1}, [2], [1], "maximum"),
    "unknown option": (INTEGER | {"x-guidance": {"fast": True}}, [1], ["a"], "x-guidance"),
}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(("schema", "allowed", "refused"), ENFORCED.values(), ids=ENFORCED)
def test_schema_is_enforced_in_full(caplog, schema, allowed, refused, strict):
    check(schema, allowed, refused, strict=strict)
    assert not passed_over(caplog)


@pytest.mark.parametrize(("schema", "allowed", "refused", "keyword"), PARTLY_ENFORCED.values(), ids=PARTLY_ENFORCED)
def test_keyword_that_cannot_be_enforced_is_logged_or_if_strict_refused(caplog, schema, allowed, refused, keyword):
    check(schema, allowed, refused, strict=False)
    assert passed_over(caplog) == keyword
    with pytest.raises(GrammarError, match=f"^{re.escape(keyword)}( at '#.*')?: "):
        to_lark(StructuredOutputs(json=schema))


def test_keyword_is_passed_over_only_where_it_cannot_be_enforced(caplog):
    properties = {f"n{number}": {"type": "number", "multipleOf": 0.07 if number == 7 else 2} for number in range(40)}
    refused = [{name: 1} for name in properties if name != "n7"]
    check(holding(**properties), [{"n7": 1}], refused, strict=False)


def test_schema_that_llguidance_takes_reaches_it_unchanged():
    schema = {"title": "A", "oneOf": [matching(r"^[\w--\d]$"), {"type": "array", "items": {"$ref": "#"}}]}
    grammar = to_lark(StructuredOutputs(json=schema, strict=False))
    assert json.loads(grammar.removeprefix("start: %json ")).items() > schema.items()


def test_log_holds_nothing_that_the_user_wrote(caplog):
    check(holding(**{"secret\nERROR": STRING | {"format": "secret\n", "pattern": "(secret"}}), [{}], [], strict=False)
    assert caplog.messages == ["Passing over these keywords of a schema that isn't strict: format, pattern"]


def test_object_stays_an_object_when_time_runs_out(monkeypatch, caplog):
    monkeypatch.setattr(enforcement, "MAX_SEARCH_CPU_S", -1)
    check(holding(a=of(set[int])), [{"a": 1}], [[]], strict=False)
    assert "properties" in passed_over(caplog)


@pytest.mark.parametrize(
    "schema", [nest(256, {}, lambda inner: {"items": inner}), '{"items":' * 10**5], ids=["object", "text"]
)
def test_schema_beyond_the_depth_limit_is_refused_by_name(schema):
    with pytest.raises(GrammarError, match="nested more than 256 levels"):
        to_lark(StructuredOutputs(json=schema, strict=False))
