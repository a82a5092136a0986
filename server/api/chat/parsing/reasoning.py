"""The tags between which a model thinks aloud before it answers."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from headway.api.chat.parsing.reader import Reader, Waiting
from headway.sampling.grammar import nested

# open: the output begins inside the reasoning. closed: there will be none. optional: the model may open it.
ReasoningState = Literal["open", "closed", "optional"]

ANY_TEXT = r"/(.|\n)*/"


@dataclass(frozen=True)
class ReasoningTags:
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
