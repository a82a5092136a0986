"""Finds stop strings in a text that is still growing."""

import bisect
import os
from collections.abc import Iterable
from typing import Protocol

from headway.engine.processing.tokenizer import Tokenizer
from headway.text import well_formed

SURROGATES = range(0xD800, 0xE000)  # no text holds them, so they can stand for special tokens


class Preamble(Protocol):
    """Finds the end of what a model writes ahead of its answer, such as reasoning. Stop strings don't apply to that."""

    def split(self, text: str, *, is_last: bool) -> tuple[str, str]:
        """More of the preamble, and more of the answer. What may yet be either is held back."""


class Stops:
    """Sorted, so that a look-up costs about the same for any number of them."""

    def __init__(self, texts: Iterable[str], tokenizer: Tokenizer | None = None) -> None:
        """With a tokenizer, a stop that names special tokens also matches where they are left out of the text."""
        self._stand_ins: dict[int, str] = {}
        self._spellings: dict[int, str] = {}  # of the tokens, by their stand-ins' code points
        stops = set(map(well_formed, texts))
        if stops and tokenizer:
            initials = {text[0] for text, number in tokenizer.added_tokens.items() if tokenizer.is_special(number)}
            stops |= {self._with_stand_ins(stop, tokenizer) for stop in stops if not initials.isdisjoint(stop)}
        self._texts = sorted(stops)
        self.names_special_tokens = bool(self._stand_ins)

    def __bool__(self) -> bool:
        return bool(self._texts)

    def at_start_of(self, text: str, longer_than: int) -> str | None:
        """The shortest one."""
        found = None
        while len(text) > longer_than and (place := bisect.bisect_right(self._texts, text)):
            # Any other stop that begins the text also begins this nearest one.
            nearest = self._texts[place - 1]
            if not nearest.startswith(text[: longer_than + 1]):
                break
            if text.startswith(nearest):
                found = nearest
            text = os.path.commonprefix([text, nearest[:-1]])  # noqa: RUF071 (these are no paths)
        return found

    def may_follow_from(self, text: str) -> bool:
        place = bisect.bisect_right(self._texts, text)
        return place < len(self._texts) and self._texts[place].startswith(text)

    def stand_in_for(self, token_id: int) -> str:
        """What to scan for a token that adds no text."""
        return self._stand_ins.get(token_id, "")

    def as_asked(self, stop: str) -> str:
        return stop.translate(self._spellings)

    def without_stand_ins(self, text: str) -> str:
        return text.encode(errors="ignore").decode() if self.names_special_tokens else text

    def _with_stand_ins(self, stop: str, tokenizer: Tokenizer) -> str:
        for token_id in filter(tokenizer.is_special, dict.fromkeys(tokenizer.encode(stop, add_special_tokens=False))):
            if token_id not in self._stand_ins and len(self._stand_ins) < len(SURROGATES):
                self._stand_ins[token_id] = chr(code := SURROGATES[len(self._stand_ins)])
                self._spellings[code] = tokenizer.piece(token_id)
            stop = stop.replace(tokenizer.piece(token_id), self._stand_ins.get(token_id, tokenizer.piece(token_id)))
        return stop


class StopScanner:
    """Holds back text that may turn out to begin a stop string."""

    def __init__(self, stops: Stops, *, keep_stop: bool = False, preamble: Preamble | None = None) -> None:
        self._stops = stops
        self._preamble = preamble
        self._keep_stop = keep_stop
        self._held = ""
        self.found: str | None = None

    def add(self, new: str, *, may_stop: bool = True, is_last: bool = False) -> str:
        """The text that is now safe to release. Once `found`, nothing more should be added."""
        if not self._stops:
            return new
        before, answer = self._preamble.split(new, is_last=is_last) if self._preamble else ("", new)
        released = before + self._scan(answer, may_stop)
        return self._stops.without_stand_ins(released) + (self.flush() if is_last else "")

    def flush(self) -> str:
        return self._stops.without_stand_ins(self._held)

    def _scan(self, new: str, may_stop: bool) -> str:
        text, old, self._held = self._held + new, len(self._held), ""
        for start in range(len(text)) if may_stop else ():
            for rest, seen in zip(self._readings(text[start:]), self._readings(text[start:old]), strict=True):
                if stop := self._stops.at_start_of(rest, longer_than=len(seen)):
                    self.found = self._stops.as_asked(stop)
                    return text[:start] + stop * self._keep_stop
        for start in range(len(text)):
            if any(rest and self._stops.may_follow_from(rest) for rest in self._readings(text[start:])):
                self._held = text[start:]
                return text[:start]
        return text

    def _readings(self, text: str) -> tuple[str, ...]:
        """A stop that names no special token matches across those that the text leaves out."""
        return (text, self._stops.without_stand_ins(text)) if self._stops.names_special_tokens else (text,)
