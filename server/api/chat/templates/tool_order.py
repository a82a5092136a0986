"""One order for the tools in a prompt, and for their schemas' keywords, whichever order a request has them in.

Tools stand at the start of a prompt, so a client that lists them otherwise in its next turn would lose all of its
cached prefix. A model tends to write arguments in the order of their properties, so those follow the list `required`,
which clients keep in the author's order.
"""

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

from headway.api.chat.parsing.parts import Tool
from headway.turns import give_way, in_turns

# As people usually write them, and so as models have seen them. Any others follow by the alphabet.
USUAL_ORDER = ("type", "title", "description", "enum", "items", "properties", "required")
PLACES = {keyword: place for place, keyword in enumerate(USUAL_ORDER)}
HOLD_DATA = {"const", "default", "enum", "example", "examples"}
HOLD_NAMED_SCHEMAS = {"properties", "$defs", "definitions", "dependentSchemas", "patternProperties"}


def in_fixed_order(tools: Sequence[Tool]) -> list[Tool]:
    by_name = sorted(tools, key=attrgetter("name"))
    return [replace(tool, parameters=schema_in_fixed_order(tool.parameters)) for tool in in_turns(by_name)]


def schema_in_fixed_order(schema: Any) -> Any:
    """A copy of a schema, or of a list of them. It needn't be valid."""
    if isinstance(schema, list):
        return list(map(schema_in_fixed_order, in_turns(schema)))
    if not isinstance(schema, dict):
        return schema
    give_way()
    keywords = sorted(schema, key=lambda keyword: (PLACES.get(keyword, len(PLACES)), keyword))
    return {keyword: _value_of(keyword, schema) for keyword in in_turns(keywords)}


def _value_of(keyword: str, schema: dict[str, Any]) -> Any:
    value = schema[keyword]
    if keyword in HOLD_DATA:
        return value
    if isinstance(value, dict) and keyword in HOLD_NAMED_SCHEMAS:
        required = schema.get("required") if keyword == "properties" else None
        first = (
            [name for name in required if isinstance(name, str) and name in value] if isinstance(required, list) else []
        )
        return {name: schema_in_fixed_order(value[name]) for name in in_turns(dict.fromkeys(first + sorted(value)))}
    return schema_in_fixed_order(value)
