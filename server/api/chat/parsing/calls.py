"""Reads the tool calls that start at an opening tag.

It takes more than any one format prescribes, since models stray: a list or several objects after one tag, keys in any
order, a bracket too many or too few at the end.
"""

import json
import re
from collections.abc import Collection
from typing import Any

from headway.api.chat.parsing.formats import ARGS, CALL_ID, PLAIN_NAME, CallFormat
from headway.api.chat.parsing.parts import Prose, Writer
from headway.api.chat.parsing.reader import Reader, Sink, Waiting

ARGUMENTS_KEYS = ("arguments", "parameters")
KEYS = ("name", *ARGUMENTS_KEYS, "id", "type", "function")  # an object with any other is no call
BEFORE_ARGUMENTS = re.compile(r"[^\[{\n]*")
AFTER_CALL = re.compile(r"[\s,;\]}]*")
IN_STRING = re.compile(r'[^"\\]*')
SCALAR = re.compile(r"[\w.+-]*")
NESTING = {"{": 1, "[": 1, "}": -1, "]": -1}
INVALID: Any = object()  # None is taken by null


class CallReader:
    def __init__(
        self,
        reader: Reader,
        writer: Writer,
        call_format: CallFormat,
        names: Collection[str],
        control_tokens: tuple[str, ...],
        *,
        is_forced: bool,
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._format = call_format
        self._tags = tuple(dict.fromkeys(call_format.tags + control_tokens))
        self._names = names
        self._is_forced = is_forced
        self._is_announced = False  # by a tag or a grammar. If not, the JSON may be a plain answer
        self.is_cut_off = False

    def read(self, content: Prose) -> Waiting[str]:
        """Writes the calls that come next. Returns the text that it consumed and that proved to be no call."""
        reader = self._reader
        reader.forget()
        self._is_announced = bool((yield from reader.accept_even_if_cut(self._format.opener))) or self._is_forced
        is_call = yield from self._first_call()
        while is_call:
            padding = yield from reader.run(AFTER_CALL)
            if is_closed := (yield from reader.accept_even_if_cut(self._format.closer)):
                padding = yield from reader.whitespace()
            content.skip_call(padding[len(padding.rstrip()) :])
            reader.forget()
            if is_closed or not (yield from reader.sees("{")):
                return ""
            is_call = yield from self._object()
        if self._is_announced and not (yield from reader.peek()):
            # The text ended before there was a call to write.
            self.is_cut_off = self._writer.takes_another_call and (self._is_forced or self._has_begun())
            if self._is_forced or not self._writer.takes_another_call:
                return ""  # the grammar's own words, or a call that nobody wants
        return reader.recall()

    def _has_begun(self) -> bool:
        """An answer that ends in a bare tag, or in a tag and prose, may well be finished."""
        text = self._reader.recall()
        return "{" in text or ARGS in text

    def _first_call(self) -> Waiting[bool]:
        reader = self._reader
        yield from reader.whitespace()
        if (yield from reader.sees(*self._tags)):
            return False
        if (yield from reader.accept("[")):
            yield from reader.whitespace()
        elif ARGS in self._tags and not (yield from reader.sees("{")):
            return (yield from self._name_then_arguments())
        return (yield from self._object())

    def _name_then_arguments(self) -> Waiting[bool]:
        reader = self._reader
        name = (yield from reader.run(BEFORE_ARGUMENTS)).strip()
        if (yield from reader.accept(CALL_ID)):
            yield from reader.run(BEFORE_ARGUMENTS)
        is_tagged = yield from reader.accept_even_if_cut(ARGS)
        yield from reader.whitespace()
        if not (name in self._names or (is_tagged and PLAIN_NAME.fullmatch(name))):
            return False
        if (yield from reader.sees("{")):
            yield from self._stream_call(name)
            return True
        if is_tagged and (arguments := _as_arguments((yield from read_value(reader, self._tags)))):
            self._write_call(name, arguments)
            return True
        return False

    def _object(self) -> Waiting[bool]:
        """Reads `{"name": …, "arguments": …}`. Nothing is written until it has that shape."""
        reader = self._reader
        if not (yield from reader.accept("{")):
            return False
        name = arguments = None
        while (key := (yield from self._key())) in KEYS:
            if key == "function":  # the call is inside, as in OpenAI's replies
                if name is not None or arguments is not None or not (yield from reader.accept("{")):
                    return False
                continue
            if key in ARGUMENTS_KEYS and name is not None and (yield from reader.sees("{")):
                yield from self._stream_call(name)
                return (yield from self._skip_other_members())
            text = yield from read_value(reader, self._tags)
            if key == "name" and (name := self._as_name(text)) is None:
                return False
            if key in ARGUMENTS_KEYS and (arguments := _as_arguments(text)) is None:
                return False
            if name is not None and arguments is not None:
                self._write_call(name, arguments)
                return (yield from self._skip_other_members())
            if not (yield from self._punctuation(",")):
                return (yield from self._end_without_arguments(name))
        return False

    def _end_without_arguments(self, name: str | None) -> Waiting[bool]:
        if name is None or name not in self._names or not (yield from self._reader.accept("}")):
            return False
        self._write_call(name, "{}")
        return True

    def _key(self) -> Waiting[str | None]:
        yield from self._reader.whitespace()
        if not (yield from self._reader.sees('"')):
            return None
        key = decode((yield from read_value(self._reader, self._tags)))
        return key if key is not INVALID and (yield from self._punctuation(":")) else None

    def _punctuation(self, mark: str) -> Waiting[bool]:
        yield from self._reader.whitespace()
        is_there = yield from self._reader.accept(mark)
        yield from self._reader.whitespace()
        return bool(is_there)

    def _skip_other_members(self) -> Waiting[bool]:
        while (yield from self._punctuation(",")) and (yield from self._key()) is not None:
            yield from read_value(self._reader, self._tags)
        return True

    def _as_name(self, text: str) -> str | None:
        name = decode(text)
        if not isinstance(name, str):
            return None
        # A call of a tool that doesn't exist still goes out, so that the client can tell the model.
        return name if name in self._names or (self._is_announced and PLAIN_NAME.fullmatch(name)) else None

    def _write_call(self, name: str, arguments: str) -> None:
        self._writer.start_call(name)
        self._writer.add_arguments(arguments)

    def _stream_call(self, name: str) -> Waiting[None]:
        is_wanted = self._writer.takes_another_call
        self._writer.start_call(name)
        is_whole = yield from copy_value(self._reader, self._tags, self._writer.add_arguments)
        self.is_cut_off = is_wanted and not is_whole and not (yield from self._reader.peek())


def _as_arguments(text: str) -> str | None:
    """The JSON object that a value stands for: itself, the one inside a string, or an empty one."""
    value = decode(text)
    if value is None or value == "":
        return "{}"
    if isinstance(value, str):
        # Half of a surrogate pair can't be sent, so it gets its escape back.
        text, value = value.encode(errors="backslashreplace").decode(), decode(value)
    return text if isinstance(value, dict) else None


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
