"""Splits one choice's text into reasoning, content and tool calls while it is generated."""

from collections.abc import Collection
from typing import Literal

from headway.api.chat.parsing.calls import CallReader
from headway.api.chat.parsing.formats import CallFormat
from headway.api.chat.parsing.parts import Content, Part, Prose, Reasoning, Writer
from headway.api.chat.parsing.reader import Reader, Sink, Waiting
from headway.api.chat.parsing.reasoning import ReasoningState, ReasoningTags

CallMode = Literal["none", "auto", "forced"]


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
        """After `finish`: whether the text ended in the middle of a call."""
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
