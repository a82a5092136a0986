"""Reads a JSON schema of any draft into a graph of subschemas, with references resolved and annotations left out."""

from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from referencing import Registry, Specification
from referencing.jsonschema import DRAFT202012, specification_with

from headway.turns import give_way

if TYPE_CHECKING:
    from referencing._core import Resolver

Schema = dict[str, Any]

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
# As Python names them. Gemini's clients write types in capitals.
TYPE_ALIASES = {
    "dict": "object",
    "list": "array",
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
}
WITH_A_SCHEMA = {
    *("items", "additionalItems", "contains", "unevaluatedItems", "additionalProperties", "propertyNames"),
    *("unevaluatedProperties", "not", "if", "then", "else"),
}
WITH_LISTED_SCHEMAS = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}
WITH_NAMED_SCHEMAS = {"properties", "patternProperties", "dependencies", "dependentRequired", "dependentSchemas"}
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
KINDS_OF_VALUE: dict[str, Any] = {
    **dict.fromkeys((*BOUNDS, *COUNTS, "multipleOf", "minContains", "maxContains"), int | float),
    **dict.fromkeys(("pattern", "format", "$ref", "$dynamicRef", "$recursiveRef"), str),
    **{"type": str | list, "enum": list, "const": object, "required": list, "uniqueItems": bool},
}
KEYWORDS = {*KINDS_OF_VALUE, *WITH_A_SCHEMA, *WITH_LISTED_SCHEMAS, *WITH_NAMED_SCHEMAS}


@dataclass(eq=False)
class Subschema:
    place: str  # for messages
    depth: int  # how many subschemas lie around it, up to the root or a reference
    keywords: dict[str, Any] = field(default_factory=dict)  # with a `Subschema` for each schema, and for "$ref"
    faults: dict[str, str] = field(default_factory=dict)  # the keywords that are left out as unreadable, and why
    is_referenced: bool = False


def read_schema(schema: dict[str, Any]) -> list[Subschema]:
    """The subschemas that apply to an answer: the root first, and each after one that leads to it."""
    return _Reader(schema).read()


class _Reader:
    def __init__(self, schema: dict[str, Any]) -> None:
        self._draft = specification_with(str(schema.get("$schema")), default=DRAFT202012)
        self._found: dict[int, tuple[Subschema, object]] = {}  # by the id of an object, which is kept alive
        self._in_order: list[Subschema] = []
        self._unread: deque[tuple[Subschema, object, Resolver[Any]]] = deque()
        try:
            resource = self._draft.create_resource(schema)
            resolver = Registry().with_resource(uri := resource.id() or "", resource).crawl().resolver(uri)
        except Exception:  # it assumes a valid schema. Pointers work without knowing the ids
            resolver = Registry().resolver_with_root(Specification.OPAQUE.create_resource(schema))
        self._subschema(schema, "#", 0, resolver)

    def read(self) -> list[Subschema]:
        while self._unread:
            give_way()
            subschema, given, resolver = self._unread.popleft()
            if isinstance(given, dict):
                self._read_keywords(subschema, given, resolver)
            elif given is False:
                subschema.keywords["enum"] = []
            elif given is not True:
                subschema.faults["type"] = f"{given!r:.40} is not a schema"
        return self._in_order

    def _subschema(self, given: object, place: str, depth: int, resolver: "Resolver[Any]") -> Subschema:
        if not (isinstance(given, dict) and id(given) in self._found):
            subschema = Subschema(place[-200:], depth)
            self._found[id(given)] = subschema, given
            self._in_order.append(subschema)
            self._unread.append((subschema, given, resolver))
        return self._found[id(given)][0]

    def _read_keywords(self, subschema: Subschema, given: dict[str, Any], resolver: "Resolver[Any]") -> None:
        def inner(value: object, *path: object) -> Subschema:
            give_way()
            place = "/".join(map(str, (subschema.place, *path)))
            return self._subschema(value, place, subschema.depth + 1, self._entered(value, resolver))

        for keyword, value in given.items():
            if keyword not in KEYWORDS or (keyword == "prefixItems" and self._draft is not DRAFT202012):
                continue
            if keyword == "type" and isinstance(value, str):
                value = TYPE_ALIASES.get(value.lower(), value.lower())
            if keyword in WITH_LISTED_SCHEMAS and isinstance(value, list):
                subschema.keywords[keyword] = [inner(each, keyword, index) for index, each in enumerate(value)]
            elif keyword in WITH_NAMED_SCHEMAS and isinstance(value, dict):
                if keyword.startswith("dependen"):  # a list of names is short for a schema
                    value = {key: {"required": each} if isinstance(each, list) else each for key, each in value.items()}
                subschema.keywords[keyword] = {name: inner(each, keyword, name) for name, each in value.items()}
            elif keyword in WITH_A_SCHEMA and isinstance(value, dict | bool):
                subschema.keywords[keyword] = inner(value, keyword)
            elif not _is_valid(keyword, value):
                subschema.faults[keyword] = f"{value!r:.40} is not a valid value for it"
            elif keyword == "$ref":
                self._follow(subschema, value, resolver)
            else:
                subschema.keywords[keyword] = value

    def _follow(self, subschema: Subschema, reference: str, resolver: "Resolver[Any]") -> None:
        try:
            resolved = resolver.lookup(reference)  # this registry retrieves nothing
        except Exception:  # a pointer through a malformed part raises all sorts
            subschema.faults["$ref"] = f"{reference!r:.80} is not in this schema, and no other is fetched"
        else:
            target = subschema.keywords["$ref"] = self._subschema(resolved.contents, reference, 0, resolved.resolver)
            target.is_referenced = True

    def _entered(self, given: object, resolver: "Resolver[Any]") -> "Resolver[Any]":
        try:
            return resolver.in_subresource(self._draft.create_resource(given))
        except (AttributeError, TypeError, ValueError):  # it has no valid id
            return resolver


def _is_valid(keyword: str, value: Any) -> bool:
    if not isinstance(value, KINDS_OF_VALUE.get(keyword, ())):
        return False
    if keyword == "type":
        return all(name in TYPES for name in ([value] if isinstance(value, str) else value))
    return keyword != "required" or all(isinstance(name, str) for name in value)
