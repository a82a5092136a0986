"""Reads JSON values out of a model's text, in which they may be malformed or cut off."""

import itertools
import json
import re
from typing import Any

from headway.api.chat.parsing.reader import Reader, Sink, Waiting

MAX_NESTING = 64  # of a value that has to be understood, and not just handed on
IN_STRING = re.compile(r'[^"\\]*')
SCALAR = re.compile(r"[\w.+-]*")
STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.?)*+"?|[{\[\]}]', re.DOTALL)
NESTING = {"{": 1, "[": 1, "}": -1, "]": -1}
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates print them without `tojson`
INVALID: Any = object()  # None is taken by null


def encode(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def escaped(text: str) -> str:
    """A piece of a string, as it stands between JSON's quotes."""
    return encode(text)[1:-1]


def decode(text: str) -> Any:
    """The value of a JSON text, or INVALID."""
    if is_too_deep(text):
        return INVALID
    try:
        return json.loads(text, parse_constant=int)  # which refuses NaN and Infinity
    except ValueError:
        return INVALID


def is_too_deep(text: str) -> bool:
    if text.count("[") + text.count("{") <= MAX_NESTING:
        return False
    steps = map(NESTING.get, STRING_OR_BRACKET.findall(text), itertools.repeat(0))
    return max(itertools.accumulate(steps), default=0) > MAX_NESTING


def as_arguments(text: str) -> str | None:
    """The JSON object that a value stands for: itself, the one inside a string, or an empty one."""
    value = decode(text)
    if value is None or value == "":
        return "{}"
    if isinstance(value, str):
        # Half of a surrogate pair can't be sent, so it gets its escape back.
        text, value = value.encode(errors="backslashreplace").decode(), decode(value)
    return text if isinstance(value, dict) else None


def read_value(reader: Reader, tags: tuple[str, ...]) -> Waiting[str]:
    """The text of the next value, which may be malformed or cut off."""
    pieces: list[str] = []
    if (yield from reader.sees('"', "{", "[")):
        yield from copy_value(reader, tags, pieces.append)
    else:
        yield from reader.copy_run(SCALAR, pieces.append)
    return "".join(pieces)


def copy_value(reader: Reader, tags: tuple[str, ...], sink: Sink) -> Waiting[bool]:
    """Hands on a string, object or list as it arrives, and says whether it closed.

    It stops short at a tag outside a string, so that a missing bracket doesn't swallow the calls that follow.
    """
    depth = 0
    while (character := (yield from reader.peek())) and not (yield from reader.sees(*tags)):
        sink(reader.take(1))
        if character == '"' and not (yield from _copy_rest_of_string(reader, sink)):
            return False
        depth += NESTING.get(character, 0)
        if depth == 0:
            return True
    return False


def _copy_rest_of_string(reader: Reader, sink: Sink) -> Waiting[bool]:
    while True:
        yield from reader.copy_run(IN_STRING, sink)
        character = reader.take(1)
        sink(character)
        if character != "\\":
            return character == '"'
        yield from reader.peek()
        sink(reader.take(1))
