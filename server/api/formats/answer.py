"""One choice's outputs, read as reasoning, content and tool calls."""

from typing import Literal

from headway.api.conversation import Turn
from headway.api.formats.alignment import LogprobQueue
from headway.api.parsing.parts import CallStart, Part
from headway.engine.processing.outputs import RequestOutput


class Answer:
    def __init__(self, turn: Turn, first: RequestOutput) -> None:
        self._parser = turn.parser_after(first.prompt_token_ids)
        self.finish_reason: Literal["stop", "length", "tool_calls"] | None = None
        self.logprobs = LogprobQueue()
        self._has_calls = False

    def read(self, output: RequestOutput) -> list[Part]:
        self.logprobs.add(output)
        parts = self._parser.feed(output.text)
        if output.finish_reason:
            parts += self._parser.finish()
        self._has_calls |= any(isinstance(part, CallStart) for part in parts)
        if output.finish_reason == "stop" and self._parser.is_inside_call:
            self.finish_reason = "length"  # however it was cut off, a client must not run it
        elif output.finish_reason == "stop" and self._has_calls:
            self.finish_reason = "tool_calls"
        else:
            self.finish_reason = output.finish_reason
        return parts


def text_of(part: Part) -> str:
    return part.name if isinstance(part, CallStart) else part.text
