"""Puts each keyword of a JSON schema in llguidance's terms, as a constraint that can be kept or passed over alone."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any

from headway.sampling.json_schema.logic import SchemaLogic, types_of, values_of
from headway.sampling.json_schema.patterns import ANY_CHARACTER, translations
from headway.sampling.json_schema.subschemas import BOUNDS, COUNTS, Schema, Subschema
from headway.turns import give_way

MAX_BOUND = 2**63 - 1024  # llguidance turns a bound into a float, and that into a 64-bit integer
MAX_COUNT = 2**30  # no answer has more characters, items or keys
MAX_BRANCHES = 16  # that negations may split one value into: the parser follows them all at once
INLINE_LEVELS = 12  # llguidance reads JSON to a depth of 128, so deeper subschemas move to `$defs`
UUID = "^[0-9a-fA-F]{8}-[0-9a-fA-F]{4}-%d[0-9a-fA-F]{3}-[89abAB][0-9a-fA-F]{3}-[0-9a-fA-F]{12}$"
BASE64 = "^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
FORMATS = {
    **{f"uuid{version}": UUID % version for version in range(1, 9)},
    **{"byte": BASE64, "base64": BASE64, "json-pointer": "^(?:/(?:[^/~]|~[01])*)*$"},
}
STRUCTURE = ("$ref", "properties", "items", "prefixItems", "additionalItems", "allOf", "anyOf", "oneOf")
SIMPLE = ("type", "required", "enum", "const", "additionalProperties")
TYPE_CONCERNED = {
    **dict.fromkeys(("pattern", "format"), "string"),
    **dict.fromkeys(("uniqueItems", "contains", "unevaluatedItems"), "array"),
    **dict.fromkeys(("propertyNames", "unevaluatedProperties"), "object"),
}
EVALUATING = {"anyOf", "oneOf", "if", "dependencies", "dependentSchemas", "patternProperties", "additionalProperties"}
OVERLAP = "its alternatives may overlap. Use anyOf, or give each a required key with a const of its own"


class Precedence(IntEnum):
    """Where constraints can't be enforced together, the later rank gives way, since less is lost with it."""

    STRUCTURE = auto()  # it leads to other subschemas, which would be lost too
    SIMPLE = auto()
    DETAIL = auto()  # bounds, patterns and formats
    BESIDE_A_REFERENCE = auto()  # llguidance can't always merge it with the reference's target
    DERIVED = auto()  # our own `allOf`, made of a negation or a condition


@dataclass(eq=False)
class Constraint:
    owner: Subschema
    keyword: str  # the one that it came from
    terms: Schema | None  # with a `Subschema` for each of the user's schemas. None if it can't be enforced
    problem: str = "it is not supported"
    in_place_of: Schema | None = None  # looser terms, which these make needless

    @property
    def precedence(self) -> Precedence:
        if self.keyword != "$ref" and "$ref" in self.owner.keywords:
            return Precedence.BESIDE_A_REFERENCE
        if self.keyword != "allOf" and "allOf" in (self.terms or ()):
            return Precedence.DERIVED
        return (
            Precedence.STRUCTURE
            if self.keyword in STRUCTURE
            else Precedence.SIMPLE
            if self.keyword in SIMPLE
            else Precedence.DETAIL
        )


def assembled(subschemas: list[Subschema], constraints: Collection[Constraint]) -> Schema:
    """The schema that has just these constraints.

    A subschema's terms are merged into one object, so `{"type": "string"}` and `{"maxLength": 3}` become
    `{"type": "string", "maxLength": 3}`. A reference or a condition joins that in an `allOf`. Subschemas that are
    referred to, or lie too deep, are written once under `$defs`.
    """
    terms: dict[Subschema, list[Schema]] = {subschema: [] for subschema in subschemas}
    needless = {id(constraint.in_place_of) for constraint in constraints}
    for constraint in constraints:
        if constraint.terms and id(constraint.terms) not in needless:
            terms[constraint.owner].append(constraint.terms)
    names: dict[Subschema, str] = {}
    defined: list[Subschema] = []

    def reference(subschema: Subschema) -> str:
        if subschema not in names:
            names[subschema] = str(len(names))
            defined.append(subschema)
        return f"#/$defs/{names[subschema]}"

    def written(value: Any) -> Any:
        if isinstance(value, Subschema):
            # llguidance refuses a definition that nothing satisfies, so `false` stays where it is.
            is_deep = value.depth % INLINE_LEVELS == INLINE_LEVELS - 1 and value.keywords != {"enum": []}
            return {"$ref": reference(value)} if value.is_referenced or is_deep else whole(value)
        if isinstance(value, dict):
            return {name: written(each) for name, each in value.items()}
        return [written(each) for each in value] if isinstance(value, list) else value

    def whole(subschema: Subschema) -> Schema:
        give_way()
        # Keys are written in the order in which they are met, so a base's come first, and a condition's last.
        bases: list[Schema] = []
        plain: Schema = {}
        conditions: list[Schema] = []
        for each in terms[subschema]:
            if "$ref" in each:
                bases.append({"$ref": reference(each["$ref"])})
            elif each.get("allOf") is subschema.keywords.get("allOf", ()):  # the user's own, and none that we derived
                bases += written(each["allOf"])
            elif "allOf" in each or "anyOf" in each:
                conditions += written(each.get("allOf", [each]))
            elif "patternProperties" in each:
                plain.setdefault("patternProperties", {}).update(written(each["patternProperties"]))
            else:
                plain |= written(each)
        parts = [*bases, *filter(None, [plain]), *conditions]
        return {"allOf": parts} if len(parts) > 1 else parts[0] if parts else {}

    root = written(subschemas[0])
    definitions = {names[subschema]: whole(subschema) for subschema in defined}  # the list grows meanwhile
    return {**root, "$defs": definitions} if definitions else root


class Translator:
    """Turns a subschema's keywords into constraints. Each may allow less than its keyword did, and never more."""

    def __init__(self, problem_with: Callable[[Schema], str | None]) -> None:
        self._problem_with = problem_with
        self._logic = SchemaLogic()
        # The subschemas that describe one value share an entry.
        self._value_of: dict[Subschema, Subschema] = {}
        self._branches: dict[Subschema, int] = {}

    def constraints_of(self, subschema: Subschema) -> Iterator[Constraint]:
        keywords, types = subschema.keywords, types_of(subschema.keywords)
        for inner in (*keywords.get("allOf", ()), *keywords.get("anyOf", ()), *keywords.get("oneOf", ())):
            self._value_of[inner] = self._value_of.get(subschema, subschema)
        for keyword, problem in subschema.faults.items():
            yield Constraint(subschema, keyword, None, problem)
        target = keywords.get("$ref")
        for keyword, value in keywords.items():
            is_repeated = (
                keyword == "type" and target and target is not subschema and target.keywords.get("type") == value
            )
            if not is_repeated and (keyword not in TYPE_CONCERNED or TYPE_CONCERNED[keyword] in types):
                for terms in self._translated(subschema, keyword, value):
                    yield terms if isinstance(terms, Constraint) else Constraint(subschema, keyword, terms)

    def _translated(self, owner: Subschema, keyword: str, value: Any) -> Iterable[Schema | Constraint | None]:
        keywords = owner.keywords
        match keyword:
            case "pattern":
                pattern, problem = self._pattern(value)
                lost = [Constraint(owner, keyword, None, problem)] if problem else []
                return lost if pattern is None else [*lost, {keyword: pattern}]
            case "patternProperties":
                return self._pattern_properties(owner, value)
            case "format" if value in FORMATS:
                return [{"allOf": [{"pattern": FORMATS[value]}]}]
            case "format" if problem := self._problem_with({"type": "string", keyword: value}):
                return [Constraint(owner, keyword, None, problem)]
            case "propertyNames":
                return self._property_names(value)
            case "uniqueItems":
                return [None] if value and keywords.get("maxItems", math.inf) > 1 else []
            case "oneOf":
                return self._one_of(owner, value)
            case "not":
                return [self._any_of(owner, self._logic.negation(value))]
            case "if" if "then" in keywords or "else" in keywords:
                return [self._conditional(owner, value)]
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                return [self._any_of(owner, [{"properties": {name: False}}, each]) for name, each in value.items()]
            case "if" | "then" | "else":
                return []
            case "minContains" | "maxContains":
                return [None] if "contains" in keywords else []
            case "unevaluatedProperties" | "unevaluatedItems":
                return self._unevaluated(owner, keyword, value)
            case "contains" | "$dynamicRef" | "$recursiveRef":
                return [None]
            case _ if keyword in BOUNDS and not isinstance(value, bool):
                is_upper = keyword in ("maximum", "exclusiveMaximum")
                return [{keyword: min(value, MAX_BOUND) if is_upper else max(value, -MAX_BOUND)}]
            case _ if keyword in COUNTS:
                is_idle = keyword.startswith("max") and value >= MAX_COUNT
                return [] if is_idle else [{keyword: int(value) if value == int(value) else value}]
        return [{keyword: value}]

    def _pattern(self, pattern: str) -> tuple[str | None, str | None]:
        """The closest that can be enforced, and why the pattern itself can't be."""
        exact, *looser = translations(pattern)
        for each in (exact, pattern):  # pydantic's patterns are in Rust's dialect already
            if not (problem := self._problem_with({"type": "string", "pattern": each})):
                return each, None
        usable = (each for each in looser if not self._problem_with({"type": "string", "pattern": each}))
        return next(usable, None), problem

    def _pattern_properties(self, owner: Subschema, schemas: dict[str, Subschema]) -> Iterator[Schema | Constraint]:
        for given, schema in schemas.items():
            pattern, problem = self._pattern(given)
            if problem:  # the wrong keys may now pass for matching ones, or for additional ones
                affected = [each for each in ("patternProperties", "additionalProperties") if each in owner.keywords]
                yield from (Constraint(owner, keyword, None, problem) for keyword in affected)
            if pattern is not None:
                yield {"patternProperties": {pattern: schema}}

    def _property_names(self, names: Subschema) -> Iterator[Schema | None]:
        def only(keyword: str, keys: Iterable[str]) -> Schema:
            return {"allOf": [{keyword: dict.fromkeys(keys, True), "additionalProperties": False}]}

        for each in self._logic.conjuncts(names):
            rest = {name: value for name, value in each.keywords.items() if name not in ("$ref", "allOf", "type")}
            if (listed := values_of(rest)) is not None:
                yield only("properties", (name for name in listed if isinstance(name, str)))
                del rest["const" if "const" in rest else "enum"]
            if rest.get("format") in (*FORMATS, "uuid"):
                yield only("patternProperties", [FORMATS.get(rest.pop("format"), UUID.replace("%d", "[1-8]"))])
            if "pattern" in rest:
                pattern, problem = self._pattern(rest.pop("pattern"))
                yield from [None] * bool(problem)
                yield from [] if pattern is None else [only("patternProperties", [pattern])]
            if "minLength" in rest or "maxLength" in rest:
                lengths = f"{rest.pop('minLength', 0)},{rest.pop('maxLength', '')}"
                yield only("patternProperties", [f"^{ANY_CHARACTER}{{{lengths}}}$"])
            if rest or each.faults or "string" not in types_of(each.keywords):
                yield None

    def _one_of(self, owner: Subschema, branches: list[Subschema]) -> list[Schema | Constraint]:
        """`anyOf`, with each branch ruling out the others that could hold with it."""
        objects = types_of(owner.keywords) == {"object"}
        any_of: Schema = {"anyOf": branches}
        exclusive, count = [], 0
        for branch in branches:
            ours = Subschema("", 0, {"$ref": branch, "required": owner.keywords.get("required", [])})
            negations = []
            for other in branches:
                if other is not branch and not self._logic.are_disjoint(ours, other, objects=objects):
                    if not (negation := self._logic.negation(other)):
                        return [any_of, Constraint(owner, "oneOf", None, OVERLAP)]
                    negations.append(negation)
            count += math.prod(map(len, negations)) if negations else 0
            exclusive.append({"allOf": [branch, *({"anyOf": negation} for negation in negations)]})
        if not count:
            return [any_of]
        terms = {"allOf": [{"anyOf": exclusive}]} if self._may_split(owner, count) else None
        return [any_of, Constraint(owner, "oneOf", terms, OVERLAP, in_place_of=any_of)]

    def _conditional(self, owner: Subschema, condition: Subschema) -> Schema | None:
        then, otherwise = (owner.keywords.get(keyword, True) for keyword in ("then", "else"))
        negation = self._logic.negation(condition)
        branches = [{"allOf": [condition, then]}, *({"allOf": [each, otherwise]} for each in negation or ())]
        return None if negation is None else self._any_of(owner, branches)

    def _unevaluated(self, owner: Subschema, keyword: str, schema: Subschema) -> list[Schema | None]:
        if not (schema.keywords or schema.faults):
            return []
        own = [each.keywords for each in self._logic.conjuncts(owner)]
        if keyword == "unevaluatedItems" or any(EVALUATING & keywords.keys() for keywords in own):
            return [None]
        names = dict.fromkeys((name for keywords in own for name in keywords.get("properties", ())), True)
        return [{"allOf": [{"properties": names, "additionalProperties": schema}]}]

    def _any_of(self, owner: Subschema, alternatives: list[Any] | None) -> Schema | None:
        if alternatives is None or not self._may_split(owner, len(alternatives)):
            return None
        return {"allOf": [{"anyOf": alternatives}]}

    def _may_split(self, owner: Subschema, ways: int) -> bool:
        value = self._value_of.get(owner, owner)
        branches = self._branches.get(value, 1) * max(ways, 1)
        if branches <= MAX_BRANCHES:
            self._branches[value] = branches
        return branches <= MAX_BRANCHES
