"""Splits one choice's text into reasoning, content and tool calls while it is generated."""

from collections.abc import Callable, Sequence
from typing import Literal

from headway.api.chat.parsing.json_values import copy_value
from headway.api.chat.parsing.parts import Part, Tool, Writer
from headway.api.chat.parsing.reader import Reader, Sink, Waiting

CallMode = Literal["none", "auto", "forced"]
MAX_LOOKS_TO_THE_END = 8  # after each, the rest of the text is read again


class ParseState:
    """What a format reads one answer with: its text, the parts so far, and what the request allows."""

    def __init__(
        self,
        tools: Sequence[Tool],
        *,
        calls: CallMode = "auto",
        parallel: bool = True,
        control_tokens: tuple[str, ...] = (),
    ) -> None:
        """`control_tokens` are in the text for the parser's sake alone, and are dropped wherever they mean nothing."""
        self.reader = Reader()
        self.writer = Writer(parallel=parallel)
        self.tools = {} if calls == "none" else {tool.name: tool for tool in tools}
        self.is_forced = calls == "forced"
        self.control_tokens = control_tokens
        self.is_inside_call = False
        # Some tags mean what only the rest of the text can tell. A limit on looking keeps the time linear.
        self.looks_to_the_end = MAX_LOOKS_TO_THE_END

    def visible(self, text: str) -> str:
        for token in self.control_tokens:
            text = text.replace(token, "")
        return text

    def copy_visible_until(self, tags: tuple[str, ...], sink: Sink) -> Waiting[str]:
        """Like the reader's `copy_until`, but leaves out control tokens."""
        while (found := (yield from self.reader.copy_until(tags + self.control_tokens, sink))) not in (*tags, ""):
            yield from self.reader.accept(found)
        return found

    def write_call(self, name: str, arguments: str) -> None:
        self.writer.start_call(name)
        self.writer.add_arguments(arguments)

    def stream_call(self, name: str, tags: tuple[str, ...]) -> Waiting[None]:
        """Writes a call whose JSON arguments come next. If they are malformed, one of the tags ends them."""
        self.writer.start_call(name)
        yield from self.end_call(is_whole=(yield from copy_value(self.reader, tags, self.writer.add_arguments)))

    def end_call(self, *, is_whole: bool) -> Waiting[None]:
        if self.writer.is_call_wanted and not is_whole:
            self.is_inside_call = yield from self.reader.is_at_end()

    def give_up_call(self, *, has_begun: bool) -> Waiting[str]:
        """The content that is left of an opener and what followed it, which were read since `forget` and gave no call.

        `has_begun` says that this was more than a bare tag, or a tag and prose, with which an answer may well end.
        """
        if (yield from self.reader.is_at_end()):
            self.is_inside_call = self.writer.takes_another_call and (self.is_forced or has_begun)
            if self.is_forced or not self.writer.takes_another_call:
                return ""  # the grammar's own words, or a call that nobody wants
        return self.visible(self.reader.recall())


class Parser:
    """Runs a format's reading of an answer, as far as the text that it was fed allows."""

    def __init__(self, state: ParseState, read: Callable[[ParseState], Waiting[None]]) -> None:
        self._state = state
        self._steps = read(state)

    @property
    def is_inside_call(self) -> bool:
        """Whether the text ended in the middle of a call. Ask after `finish`."""
        return self._state.is_inside_call

    def feed(self, text: str) -> list[Part]:
        self._state.reader.add(text)
        return self._advance()

    def finish(self) -> list[Part]:
        self._state.reader.close()
        return self._advance()

    def _advance(self) -> list[Part]:
        next(self._steps, None)
        return self._state.writer.drain()
