"""The tools that a request offers, the parts that an answer is made of, and how a parser collects those."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool = False
    enforced: Callable[[], dict[str, Any]] | None = None  # makes a narrower schema, which only grammars use


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    name: str


@dataclass(frozen=True)
class CallArguments:
    """A piece of the JSON arguments of the latest `CallStart`."""

    text: str


Part = Reasoning | Content | CallStart | CallArguments


def joined(parts: list[Part]) -> list[Part]:
    """The same parts, with neighbouring texts of one kind as one."""
    result: list[Part] = []
    for kind, group in groupby(parts, type):
        if kind is CallStart:
            result.extend(group)
        else:
            result.append(kind("".join(map(attrgetter("text"), group))))
    return result


class Writer:
    def __init__(self, *, parallel: bool) -> None:
        self._parallel = parallel
        self._parts: list[Part] = []
        self.has_call = False
        self.is_call_wanted = True  # the latest

    @property
    def takes_another_call(self) -> bool:
        return self._parallel or not self.has_call

    def start_call(self, name: str) -> None:
        self.is_call_wanted = self.takes_another_call
        self.has_call = True
        if self.is_call_wanted:
            self._parts.append(CallStart(name))

    def add_arguments(self, text: str) -> None:
        if self.is_call_wanted:
            self.write(CallArguments(text))

    def write(self, part: Reasoning | Content | CallArguments) -> None:
        if part.text:
            self._parts.append(part)

    def drain(self) -> list[Part]:
        """The parts since the last time."""
        parts, self._parts = joined(self._parts), []
        return parts


class Prose:
    """Writes content or reasoning, and holds whitespace back until it is known not to be the padding of a tag."""

    def __init__(self, writer: Writer, kind: type[Content | Reasoning], *, has_padding: bool = True) -> None:
        self._writer = writer
        self._has_padding = has_padding
        self._kind = kind
        self._held: list[str] = []
        self._has_text = False
        self._ends_in_call = False

    def add(self, text: str) -> None:
        body = text.rstrip() if self._has_padding else text
        if body:
            self._writer.write(self._kind("".join(self._held) + body))
            self._held.clear()
            self._has_text, self._ends_in_call = True, False
        if trailing := text[len(body) :]:
            self._held.append(trailing)

    def skip_call(self, padding: str) -> None:
        """Passes over a call, keeping only enough whitespace to part the text before it from any text after."""
        whitespace_after = padding[len(padding.rstrip()) :]  # stray brackets may come before it
        if not self._has_text:
            self._held.clear()
        elif whitespace_after and not self._held:
            self._held.append(whitespace_after)
        self._ends_in_call = True

    def end(self) -> None:
        if not self._ends_in_call:
            self._writer.write(self._kind("".join(self._held)))
