"""Turns an argument that is bare text, such as `123`, into JSON of the type that the tool's schema gives it."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from headway.api.chat.parsing.json_values import INVALID, PYTHON_WORDS, decode, escaped, is_too_deep
from headway.api.chat.parsing.reader import Sink
from headway.sampling.json_schema.subschemas import TYPE_ALIASES, TYPES

Types = frozenset[str]

ALL_TYPES = frozenset(TYPES)
MAX_SCHEMAS_VISITED, MAX_SCHEMA_DEPTH = 1024, 32  # for one argument. Those beyond allow any type
MAX_PYTHON_CHARACTERS = 2**16
LONGEST_WORD = len("false")
NUMERIC = re.compile(r"[-+.0-9eE]*")
BRACKETS = {"object": "{", "array": "["}


def type_of(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return "null" if value is None else TYPE_ALIASES[type(value).__name__]


def named_types(declared: object) -> Types:
    """Those that a schema's `type` allows. Every integer is a number too."""
    names = {str(name).lower() for name in (declared if isinstance(declared, list) else [declared])}
    types = ALL_TYPES & {TYPE_ALIASES.get(name, name) for name in names}
    return types | {"integer"} if "number" in types else types


@dataclass(frozen=True)
class ArgumentType:
    """What a tool's schema says about the type of one argument."""

    types: Types
    listed_strings: frozenset[str]  # by `enum` or `const`. They are strings whatever they look like

    @staticmethod
    def of(parameters: dict[str, Any] | None, key: str) -> "ArgumentType":
        search = _TypeSearch(parameters)
        return ArgumentType(search.types(parameters, key) or ALL_TYPES, frozenset(search.listed_strings))

    @property
    def brackets(self) -> tuple[str, ...]:
        """Those with which its JSON may begin."""
        return tuple(bracket for name, bracket in BRACKETS.items() if name in self.types)


class _TypeSearch:
    """Looks up the types of one argument. It runs on the event loop, so it never reads the whole schema."""

    def __init__(self, root: object) -> None:
        self._root = root
        self._visits = 0
        self.listed_strings: set[str] = set()

    def types(self, schema: object, key: str | None = None, depth: int = 0) -> Types | None:
        """The types that a schema allows, or allows for the member `key`. None if it says nothing of them."""
        self._visits += 1
        if not isinstance(schema, dict) or self._visits > MAX_SCHEMAS_VISITED or depth > MAX_SCHEMA_DEPTH:
            return None
        limits: list[Types | None] = []
        limits += self._own_limits(schema) if key is None else [self.types(_member(schema, key), None, depth + 1)]
        for inner in (self._target(schema.get("$ref")), *_listed(schema, "allOf")):
            limits.append(None if inner is None else self.types(inner, key, depth + 1))
        for keyword in ("anyOf", "oneOf"):
            branches = [self.types(branch, key, depth + 1) for branch in _listed(schema, keyword)]
            if key is not None or None not in branches:  # a branch without the member isn't the one being written
                limits.append(frozenset().union(*filter(None, branches)))
        if not any(limits):
            return None
        types = ALL_TYPES.intersection(*filter(None, limits))
        return types | {"null"} if key is None and schema.get("nullable") is True else types

    def _own_limits(self, schema: dict[str, Any]) -> Iterator[Types]:
        yield named_types(schema.get("type"))
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(values, list):
            self.listed_strings.update(value for value in values if isinstance(value, str))
            yield frozenset(map(type_of, values))

    def _target(self, reference: object) -> Any:
        if not (isinstance(reference, str) and reference.partition("/")[0] == "#"):
            return None
        target: Any = self._root
        try:
            for step in unquote(reference).split("/")[1:]:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
        return target if isinstance(target, dict) else None


def _member(schema: dict[str, Any], key: str) -> object:
    properties = schema.get("properties")
    return properties[key] if isinstance(properties, dict) and key in properties else schema.get("additionalProperties")


def _listed(schema: dict[str, Any], keyword: str) -> list[Any]:
    return found[:MAX_SCHEMAS_VISITED] if isinstance(found := schema.get(keyword), list) else []


class UntypedValue:
    """Writes one argument's text as JSON. It streams from the moment when the text can only be a string."""

    def __init__(self, declared: ArgumentType, sink: Sink, *, has_python_words: bool) -> None:
        """With `has_python_words`, `None` is null even where it could be a string."""
        self._declared = declared
        self._sink = sink
        self._has_python_words = has_python_words
        self._held: list[str] | None = []
        self._beginning = ""
        self._is_numeric = "integer" in declared.types or "number" in declared.types

    def add(self, text: str) -> None:
        if self._held is None:
            self._sink(escaped(text))
            return
        self._held.append(text)
        self._beginning = (self._beginning + text)[: LONGEST_WORD + 1]
        self._is_numeric &= bool(NUMERIC.fullmatch(text))
        if not self._may_be_no_string():
            self._sink('"' + escaped("".join(self._held)))
            self._held = None

    def end(self, *, is_whole: bool) -> None:
        if self._held is None:
            self._sink('"' * is_whole)
            return
        text = "".join(self._held)
        # What is of no type that the schema allows stays a string, so that the client sees what the model wrote.
        typed = self._beside_strings(text) if "string" in self._declared.types else _as_json(text.strip())
        self._sink(typed or '"' + escaped(text) + '"' * is_whole)

    def _may_be_no_string(self) -> bool:
        types = self._declared.types
        may_be_word = len(self._beginning) <= LONGEST_WORD and ("null" in types or "boolean" in types)
        is_bracketed = self._beginning.startswith(self._declared.brackets)
        return "string" not in types or may_be_word or is_bracketed or self._is_numeric

    def _beside_strings(self, text: str) -> str | None:
        """The JSON of a text that is exactly that of a value of one of the other types."""
        if text in self._declared.listed_strings or text != text.strip():
            return None
        spelled = PYTHON_WORDS.get(text, text) if self._has_python_words else text
        value = decode(spelled)
        return spelled if value is not INVALID and type_of(value) in self._declared.types - {"string"} else None


def _as_json(text: str) -> str | None:
    """The JSON of a text that is JSON or a Python literal."""
    if decode(text) is not INVALID:
        return text
    if len(text) > MAX_PYTHON_CHARACTERS or is_too_deep(text):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # of odd escapes
            spelled = json.dumps(ast.literal_eval(text), allow_nan=False, ensure_ascii=False)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None
    return spelled.encode(errors="backslashreplace").decode()  # half of a surrogate pair gets its escape back
