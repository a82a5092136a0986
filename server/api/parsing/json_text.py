"""Finds where a JSON value ends while it is still being written."""

import json
import re
from typing import Any

from headway.api.parsing.reader import Reader, Sink, Waiting

IN_STRING = re.compile(r'[^"\\]*')
SCALAR = re.compile(r"[\w.+-]*")
NESTING = {"{": 1, "[": 1, "}": -1, "]": -1}
INVALID: Any = object()  # None is taken by null


def decode(text: str) -> Any:
    """The value of a JSON text, or INVALID."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return INVALID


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
