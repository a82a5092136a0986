"""Reads one choice's outputs as the parts of an answer, and keeps their logprobs in step with the text."""

import bisect
from dataclasses import replace
from operator import attrgetter
from typing import Literal, NamedTuple

from headway.api.chat.conversation import ChatProcessor
from headway.api.chat.parsing.parts import CallStart, Part, Reasoning
from headway.engine.processing.outputs import Logprob, RequestOutput


class TokenAligner:
    """Regroups one choice's outputs, so that each has the text of its own logprobs, and no other."""

    def __init__(self) -> None:
        self._held_tokens: tuple[Logprob, ...] = ()
        self._held_text = ""
        self._start = 0  # of the held text, in the whole

    def align(self, output: RequestOutput) -> RequestOutput:
        if not output.logprobs:
            return output
        tokens, text = self._held_tokens + output.logprobs, self._held_text + output.text
        count, end = len(tokens), self._start + len(text)
        while count and tokens[count - 1].text_end > end and not output.finish_reason:
            count -= 1
            end = min(end, tokens[count].text_offset)
        length, self._start = end - self._start, end
        self._held_tokens, self._held_text = tokens[count:], text[length:]
        return replace(output, text=text[:length], logprobs=tokens[:count])


class PlacedLogprobs(NamedTuple):
    """The logprobs that go out with one part of an answer."""

    markup: list[Logprob]  # the tags and padding ahead of a part
    own: list[Logprob]


class LogprobQueue:
    """The logprobs of the text that a parser has read but not yet handed on.

    A token that adds no text never comes out, and nor does one that a stop string has cut off.
    """

    def __init__(self) -> None:
        self._tokens: list[Logprob] = []
        self._text = ""
        self._start = 0  # of that text, in the whole

    def add(self, output: RequestOutput) -> None:
        self._tokens += (token for token in output.logprobs if token.text_end > token.text_offset)
        self._text += output.text

    def take(self, part: str = "") -> PlacedLogprobs:
        """Removes the tokens up to the end of that text, which the parser has just handed on. By default, all."""
        at = self._text.rfind(part)  # not found if the parser took a control token out of it
        start, end = (at, at + len(part)) if at >= 0 else (0, len(self._text))
        count = bisect.bisect_left(self._tokens, self._start + end, key=attrgetter("text_offset"))
        ahead = bisect.bisect_right(self._tokens, self._start + start, hi=count, key=attrgetter("text_end"))
        placed = PlacedLogprobs(self._tokens[:ahead], self._tokens[ahead:count])
        self._tokens, self._text, self._start = self._tokens[count:], self._text[end:], self._start + end
        return placed


class AnswerReader:
    """Turns one choice's outputs into reasoning, content and tool calls, and says why the choice ended."""

    def __init__(self, chat: ChatProcessor, first: RequestOutput) -> None:
        self._parser = chat.parser_after(first.prompt_token_ids)
        self.finish_reason: Literal["stop", "length", "tool_calls"] | None = None
        self.logprobs = LogprobQueue()
        self.reasoning_tokens = 0
        self._unplaced_tokens = 0  # whose text the parser still holds
        self._has_calls = False
        self._calling_choices = chat.calling_choices

    def read(self, output: RequestOutput) -> list[Part]:
        self.logprobs.add(output)
        parts = self._parser.feed(output.text)
        if output.finish_reason:
            parts += self._parser.finish()
        self._unplaced_tokens += len(output.token_ids)
        if parts:
            self.reasoning_tokens += self._unplaced_tokens if isinstance(parts[0], Reasoning) else 0
            self._unplaced_tokens = 0
        self._has_calls |= any(isinstance(part, CallStart) for part in parts)
        if output.finish_reason == "stop" and self._parser.is_inside_call:
            self.finish_reason = "length"  # however it was cut off, a client must not run it
        elif output.finish_reason == "stop" and self._has_calls:
            self.finish_reason = "tool_calls"
            self._calling_choices.add(output.index)
        else:
            self.finish_reason = output.finish_reason
        return parts


def part_text(part: Part) -> str:
    return part.name if isinstance(part, CallStart) else part.text
