"""Calls that are JSON objects with a name and arguments: those of Hermes, Llama, Mistral and Phi.

The reader takes more than any one format prescribes, since models stray: a list or several objects after one tag, keys
in any order, a bracket too many or too few at the end.
"""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from headway.api.chat.formats.call_format import PLAIN_NAME, CallFormat, Frame
from headway.api.chat.grammars.lark import Free, Lark
from headway.api.chat.parsing.json_values import INVALID, as_arguments, decode, encode, read_value
from headway.api.chat.parsing.parser import ParseState
from headway.api.chat.parsing.parts import Prose, Tool
from headway.api.chat.parsing.reader import Waiting

# Mistral's newer models write `[TOOL_CALLS]name[ARGS]{…}`, some with `[CALL_ID]id` after the name.
ARGS = "[ARGS]"
CALL_ID = "[CALL_ID]"
SHORT_ID = Free("[A-Za-z0-9]{9}", example="call00001")
ARGUMENTS_KEYS = ("arguments", "parameters")
KEYS = ("name", *ARGUMENTS_KEYS, "id", "type", "function")  # an object with any other is no call
BEFORE_ARGUMENTS = re.compile(r"[^\[{\n]*")
AFTER_CALL = re.compile(r"[\s,;\]}]*")


@dataclass(frozen=True, kw_only=True)
class JsonCalls(CallFormat):
    arguments_key: str = "arguments"
    is_list: bool = False  # all calls share one opener and one JSON list

    def around_calls(self) -> Frame:
        return Frame([self.opener, "["], ["]", self.closer]) if self.is_list else Frame([], [])

    def around_arguments(self, name: str) -> list[Frame]:
        # Escaped, so that no tokenizer takes part of an odd name for a tag.
        quoted = encode(name).replace("<", r"\u003c").replace("[", r"\u005b")
        head = f'{{"name": {quoted}, "{self.arguments_key}": '
        if self.closer and not self.is_list:
            return [Frame([self.opener, "\n" + head], ["}\n", self.closer])]
        return [Frame([head], ["}"])]

    def can_spell(self, name: str) -> bool:
        return True

    def read(self, state: ParseState, content: Prose) -> Waiting[None]:
        content.add((yield from _JsonCallReader(state, self).read(content)))


@dataclass(frozen=True, kw_only=True)
class MistralCalls(JsonCalls):
    """A JSON list of calls or, without `is_list`, each call's name ahead of its JSON."""

    writes_ids: bool = False

    def around_arguments(self, name: str) -> list[Frame]:
        if self.is_list:
            return super().around_arguments(name)
        with_id = [Frame([self.opener, name, CALL_ID, SHORT_ID, ARGS], [])] if self.writes_ids else []
        return [*with_id, Frame([self.opener, name, ARGS], [])]

    def start_rule(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        if self.is_list or all(PLAIN_NAME.fullmatch(tool.name) for tool in tools):
            return super().start_rule(lark, tools, parallel=parallel)
        return MISTRAL.start_rule(lark, tools, parallel=parallel)  # only JSON can quote such a name

    def new_call_id(self) -> str:
        return super().new_call_id()[-len(SHORT_ID.example) :]

    def id_in_history(self, call_id: str, name: str, index: int) -> str:
        if re.fullmatch(SHORT_ID.regex, call_id):
            return call_id
        # A hash keeps different ids apart, and gives the same prompt on each turn for the prefix cache.
        return hashlib.sha256(call_id.encode(errors="surrogatepass")).hexdigest()[: len(SHORT_ID.example)]


HERMES = JsonCalls(name="hermes", opener="<tool_call>", closer="</tool_call>", separator="\n")
# For models that weren't trained on it. They go on to a new line whatever they mean to write there, so a grammar that
# took the new line for the start of another call would never let them end.
HERMES_BACK_TO_BACK = replace(HERMES, separator="")
LLAMA = JsonCalls(name="llama3_json", opener="<|python_tag|>", arguments_key="parameters", separator="; ", is_bare=True)
MISTRAL = MistralCalls(name="mistral", opener="[TOOL_CALLS]", inner_tags=(ARGS, CALL_ID), separator=", ", is_list=True)
MISTRAL_NAME_FIRST = replace(MISTRAL, separator="", is_list=False)
MISTRAL_WITH_IDS = replace(MISTRAL_NAME_FIRST, writes_ids=True)
PHI = JsonCalls(
    name="phi4_mini_json", opener="<|tool_call|>", closer="<|/tool_call|>", separator=", ", is_bare=True, is_list=True
)
# What vLLM's template for Phi-4-mini asks for, under the same parser's name.
FUNCTOOLS = replace(PHI, opener="functools", closer="")


class _JsonCallReader:
    """Reads the calls that start at one opening tag."""

    def __init__(self, state: ParseState, call_format: JsonCalls) -> None:
        self._state = state
        self._reader = state.reader
        self._format = call_format
        self._tags = tuple(dict.fromkeys(call_format.tags + state.control_tokens))
        self._is_announced = state.is_forced  # by a tag or a grammar. If not, the JSON may be a plain answer

    def read(self, content: Prose) -> Waiting[str]:
        """Writes the calls that come next. Returns the text that it consumed and that proved to be no call."""
        reader = self._reader
        reader.forget()
        self._is_announced |= bool((yield from reader.accept_even_if_cut(self._format.opener)))
        is_call = yield from self._first_call()
        while is_call:
            padding = yield from reader.run(AFTER_CALL)
            if is_closed := (yield from reader.accept_even_if_cut(self._format.closer)):
                padding = yield from reader.whitespace()
            content.skip_call(padding)
            reader.forget()
            if is_closed or not (yield from reader.sees("{")):
                return ""
            is_call = yield from self._object()
        if self._is_announced:
            return (yield from self._state.give_up_call(has_begun=self._has_begun()))
        return self._state.visible(reader.recall())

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
        if not (name in self._state.tools or (is_tagged and PLAIN_NAME.fullmatch(name))):
            return False
        if (yield from reader.sees("{")):
            yield from self._state.stream_call(name, self._tags)
            return True
        if is_tagged and (arguments := as_arguments((yield from read_value(reader, self._tags)))):
            self._state.write_call(name, arguments)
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
                yield from self._state.stream_call(name, self._tags)
                return (yield from self._skip_other_members())
            text = yield from read_value(reader, self._tags)
            if key == "name" and (name := self._as_name(text)) is None:
                return False
            if key in ARGUMENTS_KEYS and (arguments := as_arguments(text)) is None:
                return False
            if name is not None and arguments is not None:
                self._state.write_call(name, arguments)
                return (yield from self._skip_other_members())
            if not (yield from self._punctuation(",")):
                return (yield from self._end_without_arguments(name))
        return False

    def _end_without_arguments(self, name: str | None) -> Waiting[bool]:
        if name is None or name not in self._state.tools or not (yield from self._reader.accept("}")):
            return False
        self._state.write_call(name, "{}")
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
        return name if name in self._state.tools or (self._is_announced and PLAIN_NAME.fullmatch(name)) else None
