"""Lets a parser read text that arrives in pieces as if it were all there.

A parser is a generator, which yields when it needs more text. No method of `Reader` decides anything on the end of
a piece, so what a parser finds can't depend on how the text was cut. Text is read again only after a `rewind`.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Waiting = Generator[None, None, T]
Sink = Callable[[str], None]

WHITESPACE = re.compile(r"\s*")


def discard(text: str) -> None:
    """The sink for text that is only looked through."""


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._is_closed = False
        self._taken: list[str] = []

    def add(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    def close(self) -> None:
        """There is no more text, so no method will wait again."""
        self._is_closed = True

    def take(self, count: int) -> str:
        """Consumes characters that have arrived."""
        text = self._text[self._position : self._position + count]
        self._position += len(text)
        self._taken.append(text)
        return text

    def mark(self) -> int:
        """The present place, which is good until `forget`."""
        return len(self._taken)

    def recall(self, mark: int = 0) -> str:
        """All that was consumed since the mark, or since `forget`."""
        return "".join(self._taken[mark:])

    def rewind(self, mark: int = 0) -> None:
        text = self.recall(mark)
        del self._taken[mark:]
        if len(text) <= self._position:
            self._position -= len(text)
        else:
            self._text, self._position = text + self._text[self._position :], 0

    def forget(self) -> None:
        self._taken.clear()

    def peek(self) -> Waiting[str]:
        """The next character, or "" at the end."""
        while self._position == len(self._text) and not self._is_closed:
            yield
        return self._text[self._position : self._position + 1]

    def sees(self, *tags: str) -> Waiting[str]:
        """The tag that comes next, or "" if none does."""
        for tag in tags:
            while self._is_partway_into(tag) and not self._is_closed:
                yield
            if self._text.startswith(tag, self._position):
                return tag
        return ""

    def accept(self, *tags: str) -> Waiting[str]:
        """Like `sees`, and consumes the tag."""
        tag = yield from self.sees(*tags)
        return self.take(len(tag))

    def sees_even_if_cut(self, *tags: str) -> Waiting[str]:
        """The tag that comes next, or of which some comes next, and then the end."""
        if not (yield from self.peek()):
            return ""
        return (yield from self.sees(*tags)) or next(filter(self._is_partway_into, tags), "")

    def accept_even_if_cut(self, *tags: str) -> Waiting[str]:
        tag = yield from self.sees_even_if_cut(*tags)
        return self.take(len(tag))

    def is_at_end(self) -> Waiting[bool]:
        return not (yield from self.peek())

    def copy_run(self, characters: re.Pattern[str], sink: Sink) -> Waiting[None]:
        """Hands on a run of characters as it arrives. The pattern is a character class with a star."""
        while (yield from self.peek()):
            match = characters.match(self._text, self._position)
            if not match or not match[0]:
                return
            sink(self.take(len(match[0])))

    def run(self, characters: re.Pattern[str]) -> Waiting[str]:
        pieces: list[str] = []
        yield from self.copy_run(characters, pieces.append)
        return "".join(pieces)

    def whitespace(self) -> Waiting[str]:
        return self.run(WHITESPACE)

    def copy_until(self, tags: tuple[str, ...], sink: Sink) -> Waiting[str]:
        """Hands on the text before the next tag. Returns that tag without consuming it, or "" at the end."""
        initials = re.escape("".join(tag[0] for tag in tags))
        plain = re.compile(f"[^{initials}]*" if tags else "(?s).*")
        while True:
            yield from self.copy_run(plain, sink)
            if (tag := (yield from self.sees(*tags))) or not (yield from self.peek()):
                return tag
            sink(self.take(1))

    def _is_partway_into(self, tag: str) -> bool:
        return len(self._text) - self._position < len(tag) and tag.startswith(self._text[self._position :])
