"""Negates subschemas and tells them apart, which is what `not`, `if` and `oneOf` need and llguidance can't do."""

from typing import Any

from headway.sampling.json_schema.patterns import none_of
from headway.sampling.json_schema.subschemas import TYPES, Schema, Subschema

MAX_STEPS = 200_000  # for one schema
MAX_LEVELS = 6  # of subschemas and references that are looked into
MAX_EXCLUDED_CHARACTERS = 500  # their regex grows with the square of this
TYPE_OF = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string", list: "array"}


class SchemaLogic:
    """Reasons about subschemas, exactly. Where it can't tell, or has run out of steps, it says None or False."""

    def __init__(self) -> None:
        self._steps = 0

    def negation(self, subschema: Subschema, level: int = 0) -> list[Schema] | None:
        """The alternatives for a value that breaks the subschema."""
        if subschema.faults or not self._may_go_on(level):
            return None
        alternatives = []
        for keyword, value in subschema.keywords.items():
            if (more := self._breaking(keyword, value, level + 1)) is None:
                return None
            alternatives += more
        return alternatives

    def are_disjoint(self, first: Subschema, second: Subschema, level: int = 0, *, objects: bool = False) -> bool:
        """Whether no value follows both. With `objects`, other values are known not to occur."""
        if not self._may_go_on(level):
            return False
        ours, theirs = self.conjuncts(first), self.conjuncts(second)
        both = [each.keywords for each in ours + theirs]
        types = {"object"} if objects else set(TYPES)
        types = types.intersection(*(types_of(keywords) for keywords in both))
        listed = [values for keywords in both if (values := values_of(keywords)) is not None]
        self._steps += sum(map(len, listed))
        if not types or (listed and not set.intersection(*({_hashable(each) for each in some} for some in listed))):
            return True
        if types == {"object"} and self._differ_in_a_required_key(both, level):
            return True
        return any(
            all(self.are_disjoint(branch, other, level + 1, objects=objects) for branch in each.keywords[keyword])
            for side, other in ((ours, second), (theirs, first))
            for each in side
            for keyword in ("anyOf", "oneOf")
            if keyword in each.keywords
        )

    def conjuncts(self, subschema: Subschema, level: int = 0) -> list[Subschema]:
        """Itself, and those that apply with it through `$ref` and `allOf`."""
        keywords, found = subschema.keywords, [subschema]
        for inner in (keywords.get("$ref"), *keywords.get("allOf", ())):
            if inner and self._may_go_on(level):
                found += self.conjuncts(inner, level + 1)
        return found

    def _differ_in_a_required_key(self, conjuncts: list[dict[str, Any]], level: int) -> bool:
        for name in dict.fromkeys(name for keywords in conjuncts for name in keywords.get("required", ())):
            if not self._may_go_on(level, steps=len(conjuncts)):
                return False
            schemas = [schema for keywords in conjuncts if (schema := _schema_of_key(keywords, name))]
            together = Subschema("", 0, {"allOf": schemas})
            if schemas and self.are_disjoint(together, Subschema("", 0), level + 1):
                return True
        return False

    def _breaking(self, keyword: str, value: Any, level: int) -> list[Schema] | None:
        match keyword:
            case "type":
                types = types_of({"type": value})
                others = [name for name in TYPES if name not in types]
                return None if "integer" in types and "number" in others else [{"type": others}] * bool(others)
            case "const" | "enum":
                return _other_than(value if keyword == "enum" else [value])
            case "required":
                return [{"type": "object", "properties": {name: False}} for name in value]
            case "minimum" | "maximum":
                return [{"type": "number", "exclusiveMaximum" if keyword == "minimum" else "exclusiveMinimum": value}]
            case "properties":
                broken = {name: self.negation(each, level) for name, each in value.items()}
                if None in broken.values():
                    return None
                return [
                    {"type": "object", "required": [name], "properties": {name: {"anyOf": alternatives}}}
                    for name, alternatives in broken.items()
                    if alternatives
                ]
            case "$ref":
                return self.negation(value, level)
            case "allOf" | "anyOf":
                negations = [negation for each in value if (negation := self.negation(each, level)) is not None]
                if len(negations) < len(value):
                    return None
                if keyword == "allOf":
                    return [alternative for negation in negations for alternative in negation]
                return [{"allOf": [{"anyOf": negation} for negation in negations]}]
        return None

    def _may_go_on(self, level: int, steps: int = 1) -> bool:
        self._steps += steps
        return level <= MAX_LEVELS and self._steps <= MAX_STEPS


def types_of(keywords: dict[str, Any]) -> set[str]:
    """The types that `type` allows, with "integer" wherever there is "number"."""
    named = keywords.get("type", TYPES)
    types = {named} if isinstance(named, str) else set(named)
    if (values := values_of(keywords)) is not None and "type" not in keywords:
        types = {TYPE_OF.get(type(value), "object") for value in values}
    return types | {"integer"} if "number" in types else types


def values_of(keywords: dict[str, Any]) -> list[Any] | None:
    return [keywords["const"]] if "const" in keywords else keywords.get("enum")


def _schema_of_key(keywords: dict[str, Any], name: str) -> Subschema | None:
    other = None if "patternProperties" in keywords else keywords.get("additionalProperties")
    schema: Subschema | None = keywords.get("properties", {}).get(name, other)
    return schema


def _hashable(value: object) -> object:
    """Values may be taken for equal when they aren't, but never the other way round."""
    return type(value) if isinstance(value, dict | list) else value


def _other_than(values: list[Any]) -> list[Schema] | None:
    texts = {value for value in values if isinstance(value, str)}
    if not all(isinstance(value, str | bool | None) for value in values):
        return None
    if sum(map(len, texts)) > MAX_EXCLUDED_CHARACTERS:
        return None
    others: Schema = {"type": ["number", "string", "array", "object"]} | ({"pattern": none_of(texts)} if texts else {})
    return [{"anyOf": [others, {"enum": [each for each in (None, True, False) if each not in values]}]}]
