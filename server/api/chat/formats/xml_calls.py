"""Calls whose arguments are bare text between tags: those of Qwen3-Coder, Qwen3.5 and GLM.

Nothing in a value is escaped, and nothing tells its type. So the tool's schema gives the type, and a tag ends a value
only if the call's markup goes on from there.
"""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

from headway.api.chat.formats.call_format import NAME_CHARACTERS, CallFormat, Frame, is_a_name
from headway.api.chat.formats.json_calls import HERMES
from headway.api.chat.grammars.arguments import ArgumentRules
from headway.api.chat.grammars.lark import ANY_BYTES, Lark, containing, quoted
from headway.api.chat.grammars.shapes import Schemas, Shape, as_json_schema, shapes_of
from headway.api.chat.parsing.json_values import PYTHON_WORDS, copy_value, decode, encode, escaped
from headway.api.chat.parsing.parser import ParseState
from headway.api.chat.parsing.parts import Prose, Tool
from headway.api.chat.parsing.reader import Sink, Waiting
from headway.api.chat.parsing.untyped_values import ALL_TYPES, ArgumentType, UntypedValue
from headway.sampling.matchers import GrammarError

KEY_CHARACTERS = re.compile(r"[^<>\n]*")
OPENING_BRACKETS = re.compile(r"[\[{\s]*")
ONLY_IN_JSON = ('"', "]", "}", *"-0123456789")  # after those brackets. Anything else may be a Python literal
NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"
WORDS = {"null": ["null"], "boolean": ["true", "false"]}


class Tags(NamedTuple):
    start: str = ""
    end: str = ""


@dataclass(frozen=True, kw_only=True)
class XmlCalls(CallFormat):
    key_tags: Tags
    value_tags: Tags
    after_name: str = ""
    after_arguments: str = ""
    line_break: str = "\n"  # between the tags
    pads_values: bool = False  # with a line break on either side
    has_python_words: bool = False  # its template prints `True` and `None`

    may_end_reasoning = True

    @property
    def tags(self) -> tuple[str, ...]:
        marks = (*self.key_tags, *self.value_tags, self.after_arguments)
        return super().tags + tuple(mark for mark in marks if mark.startswith("<"))

    @property
    def padding(self) -> str:
        return "\n" if self.pads_values else ""

    @property
    def after_key(self) -> list[str]:
        return [self.key_tags.end, self.line_break, self.value_tags.start]

    @property
    def after_value(self) -> list[str]:
        return [self.padding, self.value_tags.end, self.line_break]

    def around_arguments(self, name: str) -> list[Frame]:
        opening = [self.line_break, self.inner_opener] if self.inner_opener else []
        closing = [self.after_arguments, self.line_break] if self.after_arguments else []
        return [Frame([self.opener, *opening, name, self.after_name, self.line_break], [*closing, self.closer])]

    def spell_arguments(self, arguments: str) -> str:
        members = decode(arguments)
        return "".join(self.pieces_of(members)) if isinstance(members, dict) else arguments + self.line_break

    def pieces_of(self, members: dict[str, Any]) -> list[str]:
        pieces: list[str] = []
        for key, value in members.items():
            text = value if isinstance(value, str) else encode(value)
            pieces += [self.key_tags.start, key, *self.after_key, text, *self.after_value]
        return pieces

    def arguments_rule(self, lark: Lark, tool: Tool) -> str:
        return _XmlRules(lark, tool, self).rule()

    def read(self, state: ParseState, content: Prose) -> Waiting[None]:
        reader = state.reader
        reader.forget()
        if (yield from reader.accept(self.opener)):
            yield from reader.whitespace()
            if (yield from reader.sees("{")):  # these models also know the JSON of their forerunners
                reader.rewind()
                return (yield from HERMES.read(state, content))
        yield from _XmlCallReader(state, self).read(content)


QWEN3_CODER = XmlCalls(
    name="qwen3_coder",
    opener="<tool_call>",
    inner_opener="<function=",
    after_name=">",
    key_tags=Tags("<parameter=", ">"),
    value_tags=Tags(end="</parameter>"),
    after_arguments="</function>",
    closer="</tool_call>",
    separator="\n",
    pads_values=True,
    has_python_words=True,
)
GLM45 = XmlCalls(
    name="glm45",
    opener="<tool_call>",
    key_tags=Tags("<arg_key>", "</arg_key>"),
    value_tags=Tags("<arg_value>", "</arg_value>"),
    closer="</tool_call>",
    separator="\n",
    end_tokens=("<|observation|>", "<|user|>"),
)
GLM47 = replace(GLM45, name="glm47", line_break="", separator="")


class Ending(Enum):
    """Whether a tag ends the value in which it stands."""

    NO = auto()
    PERHAPS = auto()  # if no surer end follows
    YES = auto()


class _XmlCallReader:
    """Reads one call, after any opener."""

    def __init__(self, state: ParseState, call_format: XmlCalls) -> None:
        self._state = state
        self._reader = state.reader
        self._format = call_format
        self._write = state.writer.add_arguments
        self._call_ends = tuple(filter(None, (call_format.after_arguments, call_format.closer)))
        self._parameters: dict[str, Any] = {}
        self._written: set[str] = set()

    def read(self, content: Prose) -> Waiting[None]:
        reader, state = self._reader, self._state
        name, is_call = yield from self._head()
        if not is_call:
            has_begun = name in state.tools or (bool(name) and any(each.startswith(name) for each in state.tools))
            content.add((yield from state.give_up_call(has_begun=has_begun)))
            return
        self._parameters = (name in state.tools and state.tools[name].parameters) or {}
        state.writer.start_call(name)
        yield from state.end_call(is_whole=(yield from self._arguments()))
        padding = ""
        for tag in self._call_ends:
            if (yield from reader.accept_even_if_cut(tag)):
                padding = yield from reader.whitespace()
        content.skip_call(padding)

    def _head(self) -> Waiting[tuple[str, bool]]:
        """What stands in the name's place, and whether the rest of a call follows it."""
        reader, syntax = self._reader, self._format
        is_announced = bool(reader.recall())
        is_opened = yield from reader.accept_even_if_cut(
            syntax.inner_opener, *([] if is_announced else [syntax.opener])
        )
        if syntax.inner_opener and not is_opened:
            return "", False
        name = (yield from reader.run(NAME_CHARACTERS)).strip()
        yield from reader.accept(syntax.after_name)
        yield from reader.whitespace()
        if not (name in self._state.tools or (is_announced and is_a_name(name, self._state))):
            return name, False
        if (yield from reader.sees(syntax.key_tags.start, *self._call_ends)):
            return name, True
        if not (yield from reader.sees(*syntax.openers)):
            yield from reader.accept_even_if_cut(syntax.key_tags.start, *self._call_ends)
        return name, False

    def _arguments(self) -> Waiting[bool]:
        """Writes them, and says whether they came to their end."""
        reader, syntax = self._reader, self._format
        self._write("{")
        while not (yield from reader.sees(*self._call_ends, syntax.opener)):
            reader.forget()
            if (key := (yield from self._key())) is None:
                # The rest goes out as it was written, and no brace closes it: a client must not run such a call.
                self._write(reader.recall())
                yield from reader.copy_until((*self._call_ends, syntax.opener), self._write)
                return False
            self._write(f'{", " if self._written else ""}"{escaped(key)}": ')
            self._written.add(key)
            if not (yield from self._value(ArgumentType.of(self._parameters, key))):
                return False
            yield from reader.whitespace()
        self._write("}")
        return True

    def _key(self) -> Waiting[str | None]:
        """Reads up to a value."""
        reader, syntax = self._reader, self._format
        if not (yield from reader.accept(syntax.key_tags.start)):
            return None
        key = yield from reader.run(KEY_CHARACTERS)
        if not (yield from reader.accept(syntax.key_tags.end)):
            return None
        if syntax.value_tags.start:
            yield from reader.whitespace()
            if not (yield from reader.accept(syntax.value_tags.start)):
                return None
        return key if self._is_declared(key) else key.strip()

    def _is_declared(self, key: str) -> bool:
        return isinstance(properties := self._parameters.get("properties"), dict) and key in properties

    def _value(self, declared: ArgumentType) -> Waiting[bool]:
        reader, syntax = self._reader, self._format
        padding = yield from reader.accept(syntax.padding)
        if "string" not in declared.types and (yield from self._sees_json(declared.brackets)):
            yield from reader.whitespace()
            yield from copy_value(reader, (syntax.value_tags.end, *self._call_ends), self._write)
            space = yield from reader.whitespace()
            if (yield from reader.peek()) not in ("<", ""):  # more text, which goes out as it was written
                self._write(space)
            return (yield from self._copy_text("", self._write))
        value = UntypedValue(declared, self._write, has_python_words=syntax.has_python_words)
        is_whole = yield from self._copy_text(padding, value.add)
        value.end(is_whole=is_whole)
        return is_whole

    def _sees_json(self, brackets: tuple[str, ...]) -> Waiting[bool]:
        start = self._reader.mark()
        opening = yield from self._reader.run(OPENING_BRACKETS)
        is_json = opening.lstrip().startswith(brackets) and (yield from self._reader.sees(*ONLY_IN_JSON))
        self._reader.rewind(start)
        return bool(is_json)

    def _copy_text(self, padding: str, sink: Sink) -> Waiting[bool]:
        """Hands on a value's text, consumes its closing tag, and says whether it ended before the answer did.

        A value may quote whole arguments, so their tags are counted. From the first tag that perhaps ends it, the text
        is held back until one surely does. If none does, that first tag was the end.
        """
        reader, syntax = self._reader, self._format
        opening, closing = padding + syntax.key_tags.start, padding + syntax.value_tags.end
        tags = (opening, closing, syntax.value_tags.end, padding + self._call_ends[0])
        depth, doubtful_end = 0, None

        def add(text: str) -> None:
            if doubtful_end is None:
                sink(text)

        while tag := (yield from reader.copy_until(tags, add)):
            here = reader.mark()
            ending = yield from self._ending(reader.take(len(tag)).removeprefix(padding))
            reader.rewind(here)
            if ending is Ending.YES and tag == closing and depth == 0:
                sink("" if doubtful_end is None else reader.recall(doubtful_end))
                break
            if ending is not Ending.NO and doubtful_end is None:
                if not self._state.looks_to_the_end:
                    break
                doubtful_end = here
            depth = max(depth + (tag == opening) - (tag == closing and ending is not Ending.NO), 0)
            add(reader.take(len(tag)))
        else:
            if doubtful_end is None:
                return False
            self._state.looks_to_the_end -= 1
            reader.rewind(doubtful_end)
        yield from reader.accept(closing, syntax.value_tags.end)
        return True

    def _ending(self, tag: str) -> Waiting[Ending]:
        """Judges a tag in a value, which was just consumed, by what follows it."""
        reader, syntax = self._reader, self._format
        if tag == syntax.key_tags.start:  # a model may leave out the closing tag before the next argument
            key = yield from reader.run(KEY_CHARACTERS)
            is_next = (
                self._is_declared(key) and key not in self._written and (yield from reader.sees(syntax.key_tags.end))
            )
            return Ending.PERHAPS if is_next else Ending.NO
        yield from reader.whitespace()
        if tag != syntax.value_tags.end:  # or before the end of the call
            return Ending.PERHAPS if (yield from self._sees_end_of_call()) else Ending.NO
        if (yield from reader.sees(*self._call_ends, syntax.opener)):
            return Ending.YES if (yield from self._sees_end_of_call()) else Ending.PERHAPS
        if (yield from reader.sees(syntax.key_tags.start)):
            is_key = (yield from self._key()) is not None
            return Ending.YES if is_key or (yield from self._sees_end_of_text()) else Ending.PERHAPS
        return Ending.YES if (yield from self._sees_end_of_text()) else Ending.NO

    def _sees_end_of_call(self) -> Waiting[bool]:
        """Whether no more than the call's last tags come before another call, or the end."""
        for tag in self._call_ends:
            yield from self._reader.accept(tag)
            yield from self._reader.whitespace()
        return bool((yield from self._reader.sees(*self._format.openers))) or (yield from self._sees_end_of_text())

    def _sees_end_of_text(self) -> Waiting[bool]:
        """It may have been cut off in a tag."""
        if not (yield from self._reader.sees(*self._format.tags)):
            yield from self._reader.accept_even_if_cut(*self._format.tags)
        return (yield from self._reader.is_at_end())


class _XmlRules(ArgumentRules):
    """A string is bare text, and any other value is JSON."""

    def __init__(self, lark: Lark, tool: Tool, call_format: XmlCalls) -> None:
        super().__init__(lark, tool)
        self._format = call_format

    def objects(self, shape: Shape) -> list[str]:
        if (listed := shape.listed) is not None:
            return [self.lark.literal(self._format.pieces_of(members)) for members in listed]
        return [] if (members := self.members(shape)) is None else [members]

    def member(self, key: str, schemas: Schemas) -> str:
        if not KEY_CHARACTERS.fullmatch(key):
            raise GrammarError(f"the key {key!r:.80} can't be written in this model's format, {self._format.name}.")
        head = self.lark.literal([self._format.key_tags.start, key, *self._format.after_key])
        return f"{head} {self._value(schemas, ArgumentType.of(self.tool.parameters, key))}"

    def unlisted_member(self, keys: str, schemas: Schemas) -> str:
        head = self.lark.text_between([self._format.key_tags.start], keys, self._format.after_key)
        return f"{head} {self._value(schemas, ArgumentType.of(self.tool.parameters, '<unlisted>'))}"

    def _value(self, schemas: Schemas, declared: ArgumentType) -> str:
        """The rule for a value and its closing tag."""
        lark, syntax, shapes = self.lark, self._format, shapes_of(schemas)
        without = [containing(syntax.padding + syntax.value_tags.end, syntax.padding + syntax.key_tags.start)]
        without += self._lookalikes(declared)
        texts = [self.strings(shape, without) for shape in shapes if "string" in shape.possible_types]
        if syntax.has_python_words:
            texts += [
                quoted(word) for word, each in PYTHON_WORDS.items() if any(s.allows(decode(each)) for s in shapes)
            ]
        alternatives = [lark.text_between([], text, syntax.after_value) for text in texts]
        if (others := as_json_schema(shapes, ALL_TYPES - {"string"}))["anyOf"]:
            alternatives.append(f"{lark.json(others)} {lark.literal(syntax.after_value)}")
        return lark.rule(*alternatives)

    def _lookalikes(self, declared: ArgumentType) -> list[str]:
        """Terminals for the strings that would be read as values of the argument's other types."""
        words = [word for name in sorted(declared.types) for word in WORDS.get(name, ())]
        words += [word for word, each in PYTHON_WORDS.items() if each in words and self._format.has_python_words]
        scalars = [*map(quoted, words), *([NUMBER] if declared.types & {"integer", "number"} else [])]
        # llguidance's lexer follows the longest match. So no string may begin like such a value and its closing tag.
        closing = quoted("".join(self._format.after_value)[0])
        return [
            *(f"({scalar} ({closing} {ANY_BYTES})?)" for scalar in scalars),
            *(f"({quoted(bracket)} {ANY_BYTES})" for bracket in declared.brackets),
        ]
