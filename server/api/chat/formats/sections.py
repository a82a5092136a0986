"""Calls in a section of their own, each with tags around its name and its JSON: those of DeepSeek and Kimi."""

import re
from abc import abstractmethod
from dataclasses import dataclass, replace

from headway.api.chat.formats.call_format import NAME_CHARACTERS, CallFormat, Frame, is_a_name
from headway.api.chat.grammars.lark import Free
from headway.api.chat.parsing.json_values import as_arguments, read_value
from headway.api.chat.parsing.parser import ParseState
from headway.api.chat.parsing.parts import Prose
from headway.api.chat.parsing.reader import Waiting

FENCE = "```"
AFTER_ARGUMENTS = re.compile(r"[\s\]}]*")


@dataclass(frozen=True, kw_only=True)
class SectionCalls(CallFormat):
    """`opener` and `closer` stand around the section, and `inner_opener` and `inner_closer` around each call."""

    inner_closer: str
    divider: str  # within a call

    may_end_reasoning = True

    @property
    def tags(self) -> tuple[str, ...]:
        return (*super().tags, self.inner_closer, self.divider)

    def around_calls(self) -> Frame:
        return Frame([self.opener], [self.closer])

    def read(self, state: ParseState, content: Prose) -> Waiting[None]:
        reader = state.reader
        reader.forget()
        if (yield from reader.accept(self.opener)):
            yield from reader.whitespace()
        has_begun = bool((yield from reader.accept_even_if_cut(self.inner_opener, self.opener)))
        if not (has_begun and (yield from self._call(state))):
            content.add((yield from state.give_up_call(has_begun=has_begun)))
            return
        padding = yield from reader.run(AFTER_ARGUMENTS)
        for tag in (FENCE, self.inner_closer, self.closer):
            if (yield from reader.accept_even_if_cut(tag)):
                padding = yield from reader.whitespace()
        content.skip_call(padding)

    @abstractmethod
    def _name(self, state: ParseState) -> Waiting[str]:
        """Reads all that stands between a call's opener and its arguments. "" if that is no head of a call."""

    def _call(self, state: ParseState) -> Waiting[bool]:
        reader, tags = state.reader, (*self.tags, FENCE)
        if not is_a_name(name := (yield from self._name(state)), state):
            return False
        yield from reader.whitespace()
        if (yield from reader.sees("{")):
            yield from state.stream_call(name, tags)
            return True
        is_empty = yield from reader.sees(self.inner_closer, FENCE)
        if not (arguments := "{}" if is_empty else as_arguments((yield from read_value(reader, tags)))):
            return False
        state.write_call(name, arguments)
        return True

    def _until_divider(self, state: ParseState) -> Waiting[str]:
        """The text ahead of the divider, or "" if none follows."""
        yield from state.reader.whitespace()
        text = yield from state.reader.run(NAME_CHARACTERS)
        yield from state.reader.whitespace()
        return text.strip() if (yield from state.reader.accept_even_if_cut(self.divider)) else ""


@dataclass(frozen=True, kw_only=True)
class DeepSeekCalls(SectionCalls):
    """V3.1 has the name before the divider. V3 and R1 have `function` there, then the name and a fenced block."""

    is_fenced: bool

    def around_arguments(self, name: str) -> list[Frame]:
        if self.is_fenced:
            head = [self.inner_opener, "function", self.divider, f"{name}\n{FENCE}json\n"]
            return [Frame(head, [f"\n{FENCE}", self.inner_closer])]
        return [Frame([self.inner_opener, name, self.divider], [self.inner_closer])]

    def _name(self, state: ParseState) -> Waiting[str]:
        reader = state.reader
        if (name := (yield from self._until_divider(state))) != "function":
            return name
        name = (yield from reader.run(NAME_CHARACTERS)).strip() or name  # a tool may be called "function"
        yield from reader.whitespace()
        yield from reader.accept_even_if_cut(FENCE + "json", FENCE)
        return name


@dataclass(frozen=True, kw_only=True)
class KimiCalls(SectionCalls):
    """A call's id holds its name: `functions.name:index`."""

    def around_arguments(self, name: str) -> list[Frame]:
        index = Free("[0-9]{1,5}", example="0")
        return [Frame([self.inner_opener, f"functions.{name}:", index, self.divider], [self.inner_closer])]

    def id_in_history(self, call_id: str, name: str, index: int) -> str:
        """The template prints the id alone, and the model imitates what it sees there."""
        return f"functions.{name}:{index}"

    def _name(self, state: ParseState) -> Waiting[str]:
        call_id = yield from self._until_divider(state)
        name, _, index = call_id.rpartition(":")
        return (name if index.isdigit() else call_id).removeprefix("functions.")


def _deepseek_tag(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


DEEPSEEK_V3 = DeepSeekCalls(
    name="deepseek_v3",
    opener=_deepseek_tag("tool calls begin"),
    inner_opener=_deepseek_tag("tool call begin"),
    divider=_deepseek_tag("tool sep"),
    inner_closer=_deepseek_tag("tool call end"),
    closer=_deepseek_tag("tool calls end"),
    separator="\n",
    is_fenced=True,
)
DEEPSEEK_V31 = replace(DEEPSEEK_V3, name="deepseek_v31", separator="", is_fenced=False)
KIMI_K2 = KimiCalls(
    name="kimi_k2",
    opener="<|tool_calls_section_begin|>",
    inner_opener="<|tool_call_begin|>",
    divider="<|tool_call_argument_begin|>",
    inner_closer="<|tool_call_end|>",
    closer="<|tool_calls_section_end|>",
    end_tokens=("<|im_end|>",),
)
