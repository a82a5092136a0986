"""Rewrites a JSON schema for llguidance, keeping as much as it can enforce. Only trying it shows how much that is."""

import json
import logging
import time
from collections.abc import Iterator, Mapping
from typing import Any

from headway.errors import one_line
from headway.sampling.json_schema.constraints import Constraint, Translator, assembled
from headway.sampling.json_schema.subschemas import Schema, read_schema
from headway.sampling.matchers import MAX_GRAMMAR_CHARACTERS, GrammarError, try_grammar
from headway.text import well_formed
from headway.turns import give_way, in_turns

logger = logging.getLogger(__name__)

MAX_SCHEMA_DEPTH = 256  # of objects and arrays, as JSON
MAX_SCHEMA_CHARACTERS = MAX_GRAMMAR_CHARACTERS - 4096  # the rest of the grammar needs room too
MAX_SEARCH_CPU_S = 10  # for all the schemas of a grammar. What is untried by then is passed over
TOO_DEEP = f"the schema is nested more than {MAX_SCHEMA_DEPTH} levels deep as JSON. Move its inner parts to $defs."
OUT_OF_TIME = f"compiling the schema takes more than {MAX_SEARCH_CPU_S} seconds"

ALTERNATIVES = {"anyOf", "oneOf", "$ref"}
ABOUT_KEYS = {"properties", "required", "additionalProperties", "patternProperties", "minProperties", "const", "enum"}


class Enforcer:
    """Writes the schemas of one grammar for llguidance, and notes the keywords that it passes over."""

    def __init__(self) -> None:
        self.passed_over: set[str] = set()
        self._began_s = time.thread_time()
        self._compiling_s = 0.0
        self._known: dict[str, str | None] = {}

    def schema_text(self, schema: Schema, options: Mapping[str, Any], *, strict: bool) -> str:
        """`options` are llguidance's. A strict schema is enforced in full, or raises `GrammarError`."""
        _check_depth(schema)
        schema = without_unlisted_keys(schema)
        text = _text(schema, options)
        if (strict and self._is_spent) or not self._problem_in(text):
            return text
        return _text(self._most_of(schema, options, strict=strict), options)

    def options(self, schema: Schema, defaults: Schema, overrides: Schema, *, strict: bool) -> Schema:
        """A schema may have options of its own for llguidance, under `x-guidance`."""
        own = schema.get("x-guidance", {})
        problem = "it must be an object"
        if isinstance(own, dict):
            options = defaults | own | overrides
            if options == defaults or not (problem := self._problem_in(_text({}, options)) or ""):
                return options
        if strict:
            raise GrammarError(f"{'x-guidance' if own else 'whitespace_pattern'}: {problem.rstrip('.')}.")
        self.passed_over.add("x-guidance")
        return defaults | overrides

    def log(self) -> None:
        """The keywords are JSON Schema's own, so the line holds nothing that a user wrote."""
        if self.passed_over:
            logger.warning(
                "Passing over these keywords of a schema that isn't strict: %s", ", ".join(sorted(self.passed_over))
            )

    def _most_of(self, schema: Schema, options: Mapping[str, Any], *, strict: bool) -> Schema:
        subschemas, translator = read_schema(schema), Translator(self._problem_with_a_string)
        constraints = [
            constraint
            for subschema in in_turns(subschemas, every=16)
            for constraint in translator.constraints_of(subschema)
        ]

        def pass_over(constraint: Constraint, problem: str) -> None:
            if strict:
                raise GrammarError(f"{constraint.keyword} at {constraint.owner.place!r:.100}: {problem.rstrip('.')}.")
            self.passed_over.add(constraint.keyword)
            if constraint.keyword == "if":
                self.passed_over |= {"then", "else"} & constraint.owner.keywords.keys()

        def keep_most_of(group: list[Constraint]) -> None:
            """Bisects, so a few bad ones among thousands take few trials."""
            problem = (
                OUT_OF_TIME if self._is_spent else self._problem_with(assembled(subschemas, kept + group), options)
            )
            if not problem:
                kept.extend(group)
            elif len(group) == 1 or problem == OUT_OF_TIME:
                for constraint in group:
                    pass_over(constraint, problem)
            else:
                keep_most_of(group[: len(group) // 2])
                keep_most_of(group[len(group) // 2 :])

        for constraint in constraints:
            if not constraint.terms:
                pass_over(constraint, constraint.problem)
        # Whatever else is lost, an object stays an object.
        kept = [each for each in constraints if each.owner is subschemas[0] and each.terms == {"type": "object"}]
        if rest := [each for each in constraints if each.terms and each not in kept]:
            keep_most_of(sorted(rest, key=lambda constraint: constraint.precedence))
        return assembled(subschemas, kept)

    @property
    def _is_spent(self) -> bool:
        return time.thread_time() - self._began_s + self._compiling_s > MAX_SEARCH_CPU_S

    def _problem_with_a_string(self, schema: Schema) -> str | None:
        if (text := _text(schema, {})) not in self._known:
            self._known[text] = self._problem_in(text)
        return self._known[text]

    def _problem_with(self, schema: Schema, options: Mapping[str, Any]) -> str | None:
        if len(text := _text(schema, options)) > MAX_SCHEMA_CHARACTERS:
            return f"with it, the schema has more than {MAX_SCHEMA_CHARACTERS} characters"
        return self._problem_in(text)

    def _problem_in(self, text: str) -> str | None:
        if self._is_spent:
            return OUT_OF_TIME
        problem, cpu_s = try_grammar(f"start: %json {text}")
        self._compiling_s += cpu_s
        return problem


def without_unlisted_keys(schema: Schema) -> Schema:
    """Narrows a schema to what its author most likely meant. Whatever follows the result also follows the original.

    By default an object may have any other keys, and a model then makes them up until its tokens run out.
    """
    schema = dict(_copied(schema))
    parts = list(in_turns(_parts(schema)))
    if not any(map(_merges_schemas, in_turns(parts))):  # else one part's keys may be listed in another
        for part in filter(_lists_all_its_keys, in_turns(parts)):
            part["additionalProperties"] = False
    return schema


def _copied(value: Any) -> Any:
    if not isinstance(value, dict | list):
        return value
    give_way()
    if isinstance(value, list):
        return list(map(_copied, value))
    return dict(zip(value, map(_copied, value.values()), strict=True))


def _check_depth(schema: Schema) -> None:
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in in_turns(level))
        if not (level := [each for values in inner for each in values if isinstance(each, dict | list | tuple)]):
            return
    raise GrammarError(TOO_DEEP)


def _text(schema: Schema, options: Mapping[str, Any]) -> str:
    try:
        return well_formed(json.dumps(schema | {"x-guidance": options}, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise GrammarError(f"the schema is not valid JSON ({one_line(error)}).") from error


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
