"""Turns a choice's tokens into text as they come, and finds stop strings in that growing text."""

import bisect
import codecs
import os
from collections.abc import Collection, Iterable, Sequence
from typing import Protocol

from headway.engine.processing.tokenizer import Tokenizer
from headway.text import well_formed
from headway.turns import in_turns

CONTINUATION_BYTES = range(0x80, 0xC0)
MAX_DECOMPOSITION = 4  # how many characters Unicode's normal forms may merge into one
SURROGATES = range(0xD800, 0xE000)  # no text holds them, so they can stand for special tokens


class Detokenizer:
    """Decodes tokens one at a time. It holds back the start of a character until the rest of it arrives."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], *, skip_special: bool = True, markers: Collection[int] = ()
    ) -> None:
        """`markers` are special tokens that are never skipped, because a parser reads them."""
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        self._markers = markers
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self.length = 0  # of the text so far
        for token_id in prompt[-3:]:  # a prompt of token ids may end inside a character
            self.add(token_id)
        self.length = 0
        self.span = 0, 0  # the characters that the last token has a share in

    def add(self, token_id: int) -> str:
        is_skipped = self._skip_special and self._tokenizer.is_special(token_id) and token_id not in self._markers
        if not (token_bytes := b"" if is_skipped else self._tokenizer.token_bytes(token_id)):
            self.span = self.length, self.length
            return ""
        # A character that is broken off becomes U+FFFD, ahead of this token's own text.
        start = self.length + (self._is_inside_character and token_bytes[0] not in CONTINUATION_BYTES)
        text = self._utf8.decode(token_bytes)
        self.length += len(text)
        self.span = start, self.length + self._is_inside_character
        return text

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)

    @property
    def _is_inside_character(self) -> bool:
        return bool(self._utf8.getstate()[0])


def spans_in(text: str, token_ids: Sequence[int], tokenizer: Tokenizer) -> list[tuple[int, int]]:
    """Where each token starts and ends in the text that it came from.

    The tokens needn't spell that text. Tokenizers add BOS or a leading space, drop characters that their vocabulary
    lacks, and normalise others.
    """
    detokenizer = Detokenizer(tokenizer, (), skip_special=False)
    pieces = list(map(detokenizer.add, in_turns(token_ids)))
    dropped = set(text).difference(*pieces)
    spans, at, unplaced = [], 0, 0
    for token_id, piece in in_turns(zip(token_ids, pieces, strict=True)):
        while at < len(text) and text[at] in dropped:
            at += 1
        if not text.startswith(piece, at):
            piece = "" if tokenizer.is_special(token_id) and not unplaced else piece
            piece = piece[1:] if piece.startswith(" ") and text.startswith(piece[1:], at) else piece
        start = text.find(piece, at, at + MAX_DECOMPOSITION * unplaced + len(piece))
        if start < 0:
            start, unplaced = at, unplaced + len(piece)
        elif piece:
            at, unplaced = start + len(piece), 0
        spans.append((start, at))
    return spans


class Preamble(Protocol):
    """Finds the end of what a model writes ahead of its answer, such as reasoning. Stop strings don't apply to that."""

    def split(self, text: str, *, is_last: bool) -> tuple[str, str]:
        """More of the preamble, and more of the answer. What may yet be either is held back."""


class Stops:
    """A request's stop strings. They are sorted, so that a look-up costs about the same for any number of them."""

    def __init__(self, texts: Iterable[str], tokenizer: Tokenizer | None = None) -> None:
        """With a tokenizer, a stop that names special tokens also matches where they are left out of the text."""
        self._stand_ins: dict[int, str] = {}
        self._spellings: dict[int, str] = {}  # of the tokens, by their stand-ins' code points
        stops = set(map(well_formed, in_turns(texts)))
        if stops and tokenizer:
            initials = {text[0] for text, number in tokenizer.added_tokens.items() if tokenizer.is_special(number)}
            stops |= {
                self._with_stand_ins(stop, tokenizer) for stop in in_turns(stops) if not initials.isdisjoint(stop)
            }
        self._texts = sorted(stops)
        self.names_special_tokens = bool(self._stand_ins)

    def __bool__(self) -> bool:
        return bool(self._texts)

    def at_start_of(self, text: str, longer_than: int) -> str | None:
        """The shortest stop that begins the text, of those longer than so many characters."""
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
    """Looks for stop strings in one choice's text, and holds back text that may turn out to begin one."""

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
