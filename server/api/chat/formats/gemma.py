"""Gemma 4's calls: `call:name{key:value}`, with bare keys, and strings between two of one token without escapes."""

import re
from collections import deque
from dataclasses import dataclass
from typing import Any

from headway.api.chat.formats.call_format import NAME_CHARACTERS, CallFormat, Frame, is_a_name
from headway.api.chat.grammars.arguments import ArgumentRules
from headway.api.chat.grammars.lark import Lark, containing
from headway.api.chat.grammars.shapes import Schemas, Shape, as_json_schema, shapes_of
from headway.api.chat.parsing.json_values import INVALID, MAX_NESTING, PYTHON_WORDS, copy_value, decode, encode, escaped
from headway.api.chat.parsing.parser import ParseState
from headway.api.chat.parsing.parts import Prose, Tool
from headway.api.chat.parsing.reader import Waiting

QUOTE = '<|"|>'
CALL = "call:"
BARE_TEXT = re.compile(r"[^<{}\[\],]*")
BARE_KEY = re.compile(r'[^<{}\[\],:"\s]+(?: +[^<{}\[\],:"\s]+)*')
AFTER_ARGUMENTS = re.compile(r"[\s}]*")
CLOSING = {"{": "}", "[": "]"}
SCALAR_TYPES = frozenset({"null", "boolean", "integer", "number"})


@dataclass(frozen=True, kw_only=True)
class GemmaCalls(CallFormat):
    may_end_reasoning = True

    def around_arguments(self, name: str) -> list[Frame]:
        return [Frame([self.opener, CALL + name], [self.closer])]

    def spell_arguments(self, arguments: str) -> str:
        members = decode(arguments)
        return "".join(_pieces_of(members)) if isinstance(members, dict) else f"{{{arguments}}}"

    def arguments_rule(self, lark: Lark, tool: Tool) -> str:
        return _GemmaRules(lark, tool).rule()

    def read(self, state: ParseState, content: Prose) -> Waiting[None]:
        reader = state.reader
        reader.forget()
        yield from reader.accept_even_if_cut(self.opener)
        yield from reader.whitespace()
        has_begun = bool((yield from reader.accept_even_if_cut(CALL)))
        name = (yield from reader.run(NAME_CHARACTERS)).strip() if has_begun else ""
        if not (is_a_name(name, state) and (yield from reader.sees("{"))):
            content.add((yield from state.give_up_call(has_begun=has_begun)))
            return
        state.writer.start_call(name)
        ends = (self.closer, self.opener, *self.end_tokens)
        if not (is_whole := (yield from _ArgumentReader(state, ends).value(depth=0))):
            # The rest goes out as it was written.
            yield from reader.copy_until(ends, state.writer.add_arguments)
        yield from state.end_call(is_whole=is_whole)
        padding = yield from reader.run(AFTER_ARGUMENTS)
        if (yield from reader.accept_even_if_cut(self.closer)):
            padding = yield from reader.whitespace()
        content.skip_call(padding)


GEMMA4 = GemmaCalls(
    name="gemma4",
    opener="<|tool_call>",
    closer="<tool_call|>",
    inner_tags=(QUOTE,),
    end_tokens=("<|tool_response>", "<turn|>"),
)


def _pieces_of(value: Any) -> list[str]:
    if isinstance(value, str):
        return [QUOTE, value, QUOTE]
    if not isinstance(value, dict | list):
        return [encode(value)]
    if isinstance(value, dict):
        bracket, entries = "{", [[*_key(key), *_pieces_of(value[key])] for key in sorted(value, key=str.lower)]
    else:
        bracket, entries = "[", list(map(_pieces_of, value))
    return [bracket, *[piece for entry in entries for piece in (",", *entry)][1:], CLOSING[bracket]]


def _key(key: str) -> list[str]:
    return [key + ":"] if BARE_KEY.fullmatch(key) else [QUOTE, key, QUOTE, ":"]


class _ArgumentReader:
    """Writes the arguments as JSON while it reads them. Each method says whether what it read was well formed."""

    def __init__(self, state: ParseState, ends: tuple[str, ...]) -> None:
        self._reader = state.reader
        self._write = state.writer.add_arguments
        self._ends = ends

    def value(self, depth: int) -> Waiting[bool]:
        reader = self._reader
        if (yield from reader.sees(QUOTE, '"')):
            return (yield from self._string(followers=(",", "}", "]")))
        if bracket := (yield from reader.sees(*CLOSING)):
            return depth < MAX_NESTING and (yield from self._container(bracket, depth + 1))
        start = reader.mark()
        text = (yield from reader.run(BARE_TEXT)).strip()
        if not (text and (yield from reader.sees(",", "}", "]", *self._ends))):
            reader.rewind(start)
            return False
        self._write(_scalar(text) or encode(text))
        return True

    def _container(self, bracket: str, depth: int) -> Waiting[bool]:
        reader, separator = self._reader, ""
        self._write(reader.take(1))
        yield from reader.whitespace()
        while not (yield from reader.accept(CLOSING[bracket])):
            self._write(separator)
            if (bracket == "{" and not (yield from self._key())) or not (yield from self.value(depth)):
                return False
            yield from reader.whitespace()
            if not ((yield from reader.accept(",")) or (yield from reader.sees(CLOSING[bracket]))):
                return False
            yield from reader.whitespace()
            separator = ", "
        self._write(CLOSING[bracket])
        return True

    def _key(self) -> Waiting[bool]:
        reader = self._reader
        if (yield from reader.sees(QUOTE, '"')):
            is_key = yield from self._string(followers=(":",))
            yield from reader.whitespace()
        else:
            is_key = yield from self._bare_key()
        if not (is_key and (yield from reader.accept(":"))):
            return False
        self._write(": ")
        yield from reader.whitespace()
        return True

    def _bare_key(self) -> Waiting[bool]:
        """A key such as `xml:lang` ends at its last colon, if a well-formed value follows that."""
        reader, start = self._reader, self._reader.mark()
        text = yield from reader.run(BARE_TEXT)
        reader.rewind(start)
        key, colon, rest = text.rpartition(":")
        if not colon:
            return False
        if '"' in key or (rest.strip() and not _scalar(rest.strip())):
            key = text.partition(":")[0]
        self._write(encode(reader.take(len(key)).strip()))
        return True

    def _string(self, followers: tuple[str, ...]) -> Waiting[bool]:
        """A quote token that none of the `followers` comes after is part of the string."""
        reader = self._reader
        if not (yield from reader.accept(QUOTE)):
            return (yield from copy_value(reader, (), self._write))
        self._write('"')
        while (yield from reader.copy_until((QUOTE,), lambda text: self._write(escaped(text)))):
            reader.take(len(QUOTE))
            after = reader.mark()
            yield from reader.whitespace()
            is_end = (yield from reader.sees(*followers, *self._ends)) or (yield from reader.is_at_end())
            reader.rewind(after)
            self._write('"' if is_end else escaped(QUOTE))
            if is_end:
                return True
        return False


def _scalar(text: str) -> str | None:
    """The JSON of a number, a truth value or null."""
    text = PYTHON_WORDS.get(text, text)
    return None if text.startswith('"') or decode(text) is INVALID else text


class _GemmaRules(ArgumentRules):
    """There is one rule for each set of schemas, so a schema that refers to itself gives a rule that does."""

    separator = ","

    def __init__(self, lark: Lark, tool: Tool) -> None:
        super().__init__(lark, tool)
        self._names: dict[Schemas, str] = {}
        self._undefined: deque[Schemas] = deque()

    def rule(self) -> str:
        rule = super().rule()
        while self._undefined:
            schemas = self._undefined.popleft()
            self.lark.define(self._names[schemas], self.lark.rule(*self._values(shapes_of(schemas))))
        return rule

    def in_order(self, keys: list[str]) -> list[str]:
        return sorted(keys, key=str.lower)  # as the template shows them

    def objects(self, shape: Shape) -> list[str]:
        if (listed := shape.listed) is not None:
            return [self.lark.literal(_pieces_of(value)) for value in listed if isinstance(value, dict)]
        return [] if (members := self.members(shape)) is None else [f'"{{" {members} "}}"']

    def member(self, key: str, schemas: Schemas) -> str:
        return f"{self.lark.literal(_key(key))} {self._value(schemas)}"

    def unlisted_member(self, keys: str, schemas: Schemas) -> str:
        return f"{self.lark.text_between([], keys, [':'])} {self._value(schemas)}"

    def _value(self, schemas: Schemas) -> str:
        if schemas not in self._names:
            self._names[schemas] = self.lark.new_name()
            self._undefined.append(schemas)
        return self._names[schemas]

    def _values(self, shapes: list[Shape]) -> list[str]:
        scalars = as_json_schema(shapes, SCALAR_TYPES)
        values = [self.lark.json(scalars)] if scalars["anyOf"] else []
        if any(shape.allows(None) for shape in shapes):
            values.append('"None"')  # as its first templates print null
        for shape in shapes:
            types = shape.possible_types
            if "string" in types:
                values.append(self.lark.text_between([QUOTE], self.strings(shape, [containing(QUOTE)]), [QUOTE]))
            values += self.objects(shape) if "object" in types else []
            values += self._arrays(shape) if "array" in types else []
        return values

    def _arrays(self, shape: Shape) -> list[str]:
        if (listed := shape.listed) is not None:
            return [self.lark.literal(_pieces_of(value)) for value in listed if isinstance(value, list)]
        self.check(shape)
        fewest, most = shape.counts("minItems", "maxItems")
        leading = max(shape.tuple_length, 1)  # the items that are spelled out. The others repeat one rule
        for index in range(leading + 1):
            if (most is None or index < most) and not shapes_of(shape.item(index)):
                most = index
        if most is not None and most < fewest:
            return []
        items = ""
        if most is None or most > leading:
            counts = f"{max(fewest - leading, 0)},{'' if most is None else most - leading}"
            items = f'("," {self._value(shape.item(leading))}){{{counts}}}'
        for index in reversed(range(leading if most is None else min(leading, most))):
            from_here = f"{self.lark.literal([',' if index else ''])} {self._value(shape.item(index))} {items}"
            items = self.lark.rule(from_here, *([] if index < fewest else [""]))
        return [f'"[" {items} "]"']
