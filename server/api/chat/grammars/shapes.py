"""Multiplies a JSON schema out into the shapes that a value may have, so that any syntax can spell them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from headway.api.chat.parsing.untyped_values import ALL_TYPES, Types, named_types, type_of
from headway.sampling.json_schema.subschemas import Schema, Subschema
from headway.sampling.matchers import GrammarError
from headway.turns import give_way

Schemas = tuple[Subschema, ...]  # all of which one value must follow

MAX_SHAPES = 1024  # of one value
COMBINING = ("$ref", "allOf", "anyOf", "oneOf")


@dataclass(frozen=True)
class Shape:
    """One way to follow some schemas: a branch is chosen in each `anyOf`, and references are followed."""

    parts: Schemas

    def each(self, keyword: str) -> list[Any]:
        """The keyword's value in each part that has it."""
        return [part.keywords[keyword] for part in self.parts if keyword in part.keywords]

    @property
    def types(self) -> Types:
        return ALL_TYPES.intersection(*map(named_types, self.each("type")))

    @property
    def listed(self) -> list[Any] | None:
        """The only values that it allows, if it lists them."""
        if not (lists := self.each("enum") + [[value] for value in self.each("const")]):
            return None
        types, others = self.types, [set(map(repr, values)) for values in lists[1:]]
        return [value for value in lists[0] if type_of(value) in types and all(repr(value) in each for each in others)]

    @property
    def possible_types(self) -> Types:
        return self.types if (listed := self.listed) is None else frozenset(map(type_of, listed))

    def allows(self, value: bool | None) -> bool:
        listed = self.listed
        return type_of(value) in self.types if listed is None else any(each is value for each in listed)

    def counts(self, minimum: str, maximum: str) -> tuple[int, int | None]:
        """The tightest values of a pair of keywords."""
        most = min(self.each(maximum), default=math.inf)
        return int(max(self.each(minimum), default=0)), None if most == math.inf else int(most)

    @property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(key for keys in self.each("required") for key in keys)

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for keys in self.each("properties") for key in keys) | self.required)

    def member(self, key: str | None) -> Schemas:
        """The schemas of a key's value. None stands for every key that it doesn't name."""
        keywords = (part.keywords for part in self.parts)
        found = (each.get("properties", {}).get(key, each.get("additionalProperties")) for each in keywords)
        return tuple(filter(None, found))

    def item(self, index: int) -> Schemas:
        return tuple(filter(None, (_item(part.keywords, index) for part in self.parts)))

    @property
    def tuple_length(self) -> int:
        """How many items have schemas of their own."""
        return max((len(_leading_items(part.keywords)) for part in self.parts), default=0)


def _leading_items(keywords: Schema) -> list[Subschema]:
    items = keywords.get("prefixItems", keywords.get("items"))
    return items if isinstance(items, list) else []


def _item(keywords: Schema, index: int) -> Subschema | None:
    if index < len(leading := _leading_items(keywords)):
        return leading[index]
    rest: Subschema | None = keywords.get("additionalItems" if isinstance(keywords.get("items"), list) else "items")
    return rest


def shapes_of(schemas: Schemas) -> list[Shape]:
    """Those that some value has. A `oneOf` counts as an `anyOf`: the `Enforcer` has made its branches exclusive."""
    shapes: list[Shape] = []
    # The parts so far, and the choices that remain. A schema that must hold is a choice of one.
    unfinished: list[tuple[dict[Subschema, None], list[list[Subschema]]]] = [({}, [[each] for each in schemas[::-1]])]
    while unfinished:
        parts, choices = unfinished.pop()
        while choices and len(choices[-1]) == 1:
            give_way()
            if (part := choices.pop()[0]) not in parts:
                parts[part] = None
                choices += reversed(list(_choices_in(part.keywords)))
        if choices:
            unfinished += [(dict(parts), [*choices[:-1], [branch]]) for branch in reversed(choices[-1])]
        else:
            shapes.append(Shape(tuple(parts)))
        if len(shapes) + len(unfinished) > MAX_SHAPES:
            raise GrammarError(f"one of its values has more than {MAX_SHAPES} alternatives.")
    return [shape for shape in shapes if shape.possible_types]


def _choices_in(keywords: Schema) -> Iterator[list[Subschema]]:
    if "$ref" in keywords:
        yield [keywords["$ref"]]
    yield from ([each] for each in keywords.get("allOf", ()))
    yield from (keywords[keyword] for keyword in ("anyOf", "oneOf") if keyword in keywords)


def as_json_schema(shapes: list[Shape], types: Types) -> Schema:
    """A schema, complete in itself, for those values of the shapes that have one of the types."""
    numbers: dict[Subschema, int] = {}
    defined: list[Subschema] = []

    def written(value: Any, keyword: str = "") -> Any:
        if keyword in ("enum", "const"):
            return value
        if keyword == "$ref":
            if numbers.setdefault(value, len(numbers)) == len(defined):
                defined.append(value)
            return f"#/$defs/{numbers[value]}"
        if isinstance(value, Subschema):
            give_way()
            return False if value.keywords == {"enum": []} else keywords_of(value)
        if isinstance(value, dict):
            return {name: written(each) for name, each in value.items()}
        return list(map(written, value)) if isinstance(value, list) else value

    def keywords_of(subschema: Subschema, without: tuple[str, ...] = ()) -> Schema:
        return {name: written(value, name) for name, value in subschema.keywords.items() if name not in without}

    branches = [
        {"allOf": [{"type": sorted(shape.types & types)}, *(keywords_of(part, COMBINING) for part in shape.parts)]}
        for shape in shapes
        if shape.possible_types & types
    ]
    definitions = {str(numbers[each]): written(each) for each in defined}  # the list grows meanwhile
    return {"anyOf": branches, "$defs": definitions}
