"""Splits one choice's text into reasoning, content and tool calls while it is generated."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from headway.api.chat.parsing.calls import CallReader
from headway.api.chat.parsing.formats import CallFormat
from headway.api.chat.parsing.parts import Content, Part, Prose, Reasoning, Writer
from headway.api.chat.parsing.reader import Reader, Sink, Waiting
from headway.sampling.grammar import nested

# open: the output begins inside the reasoning. closed: there will be none. optional: the model may open it.
ReasoningState = Literal["open", "closed", "optional"]

ANY_TEXT = r"/(.|\n)*/"
CallMode = Literal["none", "auto", "forced"]


@dataclass(frozen=True)
class ReasoningTags:
    """The tags between which a model thinks aloud before it answers."""

    start: str
    end: str

    def state_after(self, prompt_ending: str, begun: str = "") -> ReasoningState:
        """A template may end the prompt with either tag. `begun` is the text of a message that is to be continued."""
        if begun:
            return "open" if begun.rfind(self.start) > begun.rfind(self.end) else "closed"
        ending = prompt_ending.rstrip()
        return "closed" if ending.endswith(self.end) else "open" if ending.endswith(self.start) else "optional"

    def ahead_of(self, answer: str, state: ReasoningState, control_tokens: Mapping[str, int]) -> str:
        """A grammar that leaves the reasoning free, and then holds the model to the grammar of the answer."""
        if state == "closed":
            return answer
        start, end = (
            f"<[{control_tokens[tag]}]>" if tag in control_tokens else json.dumps(tag) for tag in (self.start, self.end)
        )
        return "\n".join(
            [
                f"start: {'reasoning' if state == 'open' else f'({start} reasoning)?'} answer",
                r"reasoning: thought /\n{0,2}/",
                f"thought{'' if self.end in control_tokens else '[lazy]'}: {ANY_TEXT} {end}",
                f"answer: {nested(answer)}",
            ]
        )


class ReasoningPreamble:
    """Tells the stop strings' scanner where the answer begins: after the reasoning, its tags and their padding."""

    def __init__(self, tags: ReasoningTags, state: ReasoningState) -> None:
        self._reader = Reader()
        self._preamble: list[str] = []
        self._answer: list[str] = []
        self._steps = self._read(tags, state)

    def split(self, text: str, *, is_last: bool) -> tuple[str, str]:
        self._reader.add(text)
        if is_last:
            self._reader.close()
        next(self._steps, None)
        parts = "".join(self._preamble), "".join(self._answer)
        self._preamble.clear()
        self._answer.clear()
        return parts

    def _read(self, tags: ReasoningTags, state: ReasoningState) -> Waiting[None]:
        reader = self._reader
        indent = "" if state == "closed" else (yield from reader.whitespace())
        if state == "open" or (state == "optional" and (yield from reader.sees(tags.start, tags.end))):
            self._preamble.append(indent)
            yield from reader.copy_until((tags.end,), self._preamble.append)
            self._preamble.append((yield from reader.accept(tags.end)))
            self._preamble.append((yield from reader.whitespace()))
        else:
            self._answer.append(indent)
        yield from reader.copy_until((), self._answer.append)


class Parser:
    def __init__(
        self,
        call_format: CallFormat,
        tool_names: Collection[str],
        *,
        calls: CallMode = "auto",
        parallel: bool = True,
        reasoning: ReasoningTags | None = None,
        reasoning_state: ReasoningState = "closed",
        control_tokens: tuple[str, ...] = (),
    ) -> None:
        """`control_tokens` are in the text for the parser's sake alone, and are dropped wherever they mean nothing."""
        self._format = call_format
        self._control_tokens = control_tokens
        self._reader = Reader()
        self._writer = Writer(parallel=parallel)
        self._is_forced = calls == "forced"
        self._calls = CallReader(
            self._reader, self._writer, call_format, tool_names, control_tokens, is_forced=self._is_forced
        )
        self._steps = self._parse(reasoning, reasoning_state, has_tools=bool(tool_names) and calls != "none")

    @property
    def is_inside_call(self) -> bool:
        """Whether the text ended in the middle of a call. Ask after `finish`."""
        return self._calls.is_cut_off

    def feed(self, text: str) -> list[Part]:
        self._reader.add(text)
        return self._advance()

    def finish(self) -> list[Part]:
        self._reader.close()
        return self._advance()

    def _advance(self) -> list[Part]:
        next(self._steps, None)
        return self._writer.drain()

    def _parse(self, tags: ReasoningTags | None, state: ReasoningState, *, has_tools: bool) -> Waiting[None]:
        indent = ""
        if tags and state != "closed":
            indent = yield from self._reader.whitespace()
            # A model may repeat the tag that the template wrote, or close reasoning that it never opened.
            is_tagged = (yield from self._reader.accept(tags.start)) or (yield from self._reader.sees(tags.end))
            if is_tagged or state == "open":
                yield from self._reasoning(tags.end)
                indent = ""
        if has_tools:
            yield from self._content_and_calls(indent)
        else:
            yield from self._content_alone(indent)

    def _reasoning(self, end: str) -> Waiting[None]:
        reasoning = Prose(self._writer, Reasoning)
        yield from self._reader.whitespace()
        if (yield from self._copy_until(end, reasoning.add)):
            yield from self._reader.accept(end)
            yield from self._reader.whitespace()
        else:
            reasoning.end()

    def _content_alone(self, indent: str) -> Waiting[None]:
        """Holds nothing back. It need not wait for the rest of a control token, since a token arrives whole."""
        self._writer.write(Content(indent))
        yield from self._reader.copy_until((), lambda text: self._writer.write(Content(self._visible(text))))

    def _content_and_calls(self, indent: str) -> Waiting[None]:
        content = Prose(self._writer, Content)
        content.add(indent + (yield from self._reader.whitespace()))
        if self._format.is_bare and (yield from self._reader.sees("{", "[")):
            content.add(self._visible((yield from self._calls.read(content))))
        while (yield from self._copy_until_call(content.add)):
            content.add(self._visible((yield from self._calls.read(content))))
        content.end()

    def _copy_until_call(self, sink: Sink) -> Waiting[bool]:
        if self._is_forced and (yield from self._reader.sees_even_if_cut(self._format.opener)):
            return True
        return (yield from self._copy_until(self._format.opener, sink))

    def _copy_until(self, tag: str, sink: Sink) -> Waiting[bool]:
        """Hands on the text before the tag, less its control tokens. Says whether the tag came."""
        while (found := (yield from self._reader.copy_until((tag, *self._control_tokens), sink))) not in (tag, ""):
            yield from self._reader.accept(found)
        return bool(found)

    def _visible(self, text: str) -> str:
        for token in self._control_tokens:
            text = text.replace(token, "")
        return text
