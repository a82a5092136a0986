"""The tools that a request offers, and the parts that an answer is made of."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool = False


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
