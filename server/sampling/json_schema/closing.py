"""Narrows a JSON schema to what its author most likely meant. Whatever follows the result also follows the original."""

import copy
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

ALTERNATIVES = {"anyOf", "oneOf", "$ref"}
ABOUT_KEYS = {"properties", "required", "additionalProperties", "patternProperties", "minProperties", "const", "enum"}


def without_unlisted_keys(schema: Schema) -> Schema:
    """By default an object may have any other keys, and a model then makes them up until its tokens run out."""
    schema = copy.deepcopy(schema)
    parts = list(_parts(schema))
    if not any(map(_merges_schemas, parts)):  # else one part's keys may be listed in another
        for part in filter(_lists_all_its_keys, parts):
            part["additionalProperties"] = False
    return schema


def _parts(schema: object) -> Iterator[Schema]:
    if isinstance(schema, list):
        for each in schema:
            yield from _parts(each)
    elif isinstance(schema, dict):
        yield schema
        for keyword in ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"):
            yield from _parts(schema.get(keyword))
        for keyword in ("properties", "patternProperties", "$defs", "definitions"):
            if isinstance(named := schema.get(keyword), dict):
                yield from _parts(list(named.values()))


def _merges_schemas(part: Schema) -> bool:
    may_overlap = "oneOf" in part and "discriminator" not in part  # closing would hide that two of them match
    return "allOf" in part or may_overlap or bool(ALTERNATIVES & part.keys() and ABOUT_KEYS & part.keys())


def _lists_all_its_keys(part: Schema) -> bool:
    properties, required = part.get("properties"), part.get("required", [])
    if not (properties and isinstance(properties, dict) and isinstance(required, list)):
        return False
    is_listed = all(isinstance(key, str) and key in properties for key in [*required, *_conditional_keys(part)])
    return is_listed and ABOUT_KEYS & part.keys() <= {"properties", "required"}


def _conditional_keys(part: Schema) -> Iterator[object]:
    """The keys that it speaks of only under a condition."""
    consequences = [part.get("then"), part.get("else")]
    for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
        consequences += named.values() if isinstance(named := part.get(keyword), dict) else ()
    for each in consequences:
        for keys in (each.get("properties"), each.get("required")) if isinstance(each, dict) else [each]:
            yield from keys if isinstance(keys, dict | list) else ()
