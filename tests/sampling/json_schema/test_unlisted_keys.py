import pytest

from headway.sampling.json_schema.enforcement import without_unlisted_keys

PERSON = {"type": "object", "properties": {"name": {"type": "string"}}}
CLOSED = PERSON | {"additionalProperties": False}


def test_objects_that_list_their_keys_are_closed_at_any_depth():
    def around(person):
        return {"$defs": {"a": person}, "items": {"anyOf": [person, {"$ref": "#/$defs/a"}]}, "default": PERSON}

    assert without_unlisted_keys(around(dict(PERSON))) == around(CLOSED) | {"default": PERSON}
    assert "additionalProperties" not in PERSON


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "properties": {}},
        PERSON | {"additionalProperties": True},
        PERSON | {"required": ["age"]},
        PERSON | {"minProperties": 2},
        PERSON | {"dependentRequired": {"name": ["age"]}},
        PERSON | {"if": {"required": ["name"]}, "then": {"properties": {"age": {}}}},
        {"allOf": [PERSON, {"properties": {"age": {}}}]},
        {"oneOf": [PERSON, {"properties": {"age": {}}, "required": ["age"]}]},
        {"$defs": {"a": PERSON}, "$ref": "#/$defs/a", "required": ["age"]},
        {"properties": 5, "required": [[]], "items": "a"},
    ],
)
def test_schema_that_may_want_other_keys_stays_as_it_is(schema):
    assert without_unlisted_keys(schema) == schema
