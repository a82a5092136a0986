"""Turns a request's tokens into text, as they come."""

import codecs
from collections.abc import Sequence

from headway.engine.tokenizer import Tokenizer


class Detokenizer:
    """Holds back the start of a character until the rest of it arrives."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        for token_id in prompt[-3:]:  # a prompt of token ids may end inside a character
            self.add(token_id)

    def add(self, token_id: int) -> str:
        if self._tokenizer.is_special(token_id):
            return ""
        return self._utf8.decode(self._tokenizer.token_bytes(token_id))

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


class StopScanner:
    """Holds back text that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def add(self, text: str) -> str:
        """The text that is now safe to release. Once `found`, nothing more should be added."""
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.found = True
            return text[: min(starts)]
        for start in range(len(text)):
            tail = text[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                self._held = tail
                return text[:start]
        return text

    def flush(self) -> str:
        return self._held
