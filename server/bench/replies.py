"""Reads what an OpenAI-compatible server sends back: streams and errors."""

import json
from collections.abc import AsyncIterable, Callable
from typing import Any

import msgspec

MAX_MESSAGE_CHARS = 300


class BadStreamError(Exception):
    """A stream didn't deliver the whole reply."""


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def has_token(self) -> bool:
        delta = self.delta or _Delta()
        return bool(self.text or delta.content or delta.reasoning or delta.reasoning_content)


class _Usage(msgspec.Struct):
    completion_tokens: int | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


async def read_stream(lines: AsyncIterable[bytes], tokens_wanted: int, on_token: Callable[[], None]) -> None:
    """Calls `on_token` as each event with text arrives, and raises unless the reply is whole."""
    tokens_seen, tokens_reported, is_finished = 0, None, False
    async for line in lines:
        field, _, data = line.partition(b":")
        if field != b"data" or not data.strip():
            continue
        if data.strip() == b"[DONE]":
            is_finished = True
            break
        event = _parse_event(data)
        choices = event.choices or []
        if any(choice.has_token for choice in choices):
            on_token()
            tokens_seen += 1
        is_finished |= any(choice.finish_reason for choice in choices)
        if event.usage and event.usage.completion_tokens is not None:
            tokens_reported = event.usage.completion_tokens

    if not is_finished:
        raise BadStreamError("the stream was cut off")
    if not tokens_seen:
        raise BadStreamError("the stream held no text")
    if (tokens_seen if tokens_reported is None else tokens_reported) < tokens_wanted:
        raise BadStreamError(f"the reply had fewer than the {tokens_wanted} tokens asked for")


def _parse_event(data: bytes) -> _Event:
    try:
        event = msgspec.json.decode(data, type=_Event)
    except ValueError:
        raise BadStreamError("the stream held a malformed event") from None
    if event.error:
        raise BadStreamError(f"error in the stream: {error_message(data)}")
    return event


def error_message(body: bytes) -> str:
    """The server's own words, as one line that is safe to print."""
    text = body.decode(errors="replace")
    try:
        found = json.loads(text)
    except ValueError:
        found = text
    for key in ("error", "message", "detail"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    printable = "".join(char if char.isprintable() else " " for char in str(found))
    return " ".join(printable.split())[:MAX_MESSAGE_CHARS] or "(no message)"
