"""JSON and server-sent events as bytes."""

import json
from collections.abc import Callable
from typing import Any

import msgspec
from fastapi import Response

from headway.turns import give_way, slices

Json = dict[str, Any]
# A value that is made while it is encoded. Many of them never lie in memory together, and a thread that encodes them
# gives way in between.
Deferred = Callable[[], Json]

END_OF_STREAM = b"data: [DONE]\n\n"
KEEP_ALIVE = b": keep-alive\n\n"
ITEMS_IN_A_SLICE = 10_000


def _made(value: Deferred) -> Json:
    give_way()
    return value()


# ASCII only: some clients split a stream at any Unicode line break, and an error may quote half a surrogate pair.
_ascii_encoder = json.JSONEncoder(ensure_ascii=True, allow_nan=False, separators=(",", ":"), default=_made)


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode_json(content)


class LongListsResponse(JsonResponse):
    """Writes an object's lists in slices, so that a thread which builds it gives way in between."""

    def render(self, content: Json) -> bytes:
        members = (b"%b:%b" % (encode_json(name), _encode_in_slices(value)) for name, value in content.items())
        return b"{%b}" % b",".join(members)


def event(content: Json, name: str = "") -> bytes:
    data = b"data: %b\n\n" % encode_json(content)
    return b"event: %b\n%b" % (name.encode(), data) if name else data


def _encode_in_slices(value: Any) -> bytes:
    if not isinstance(value, list):
        return encode_json(value)
    return b"[%b]" % b",".join(encode_json(items)[1:-1] for items in slices(value, ITEMS_IN_A_SLICE))


def encode_json(content: Any) -> bytes:
    """msgspec is several times quicker, but can't escape."""
    try:
        if (encoded := msgspec.json.encode(content, enc_hook=_made)).isascii():
            return encoded
    except UnicodeEncodeError:
        pass
    return _ascii_encoder.encode(content).encode()
