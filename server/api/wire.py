"""JSON and server-sent events as bytes."""

import json
from typing import Any

from fastapi import Response

END_OF_STREAM = b"data: [DONE]\n\n"
KEEP_ALIVE = b": keep-alive\n\n"

# ASCII only: some clients split a stream at any Unicode line break, and an error may quote half a surrogate pair.
_encoder = json.JSONEncoder(ensure_ascii=True, allow_nan=False, separators=(",", ":"))


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return _encoder.encode(content).encode()


def event(content: dict[str, Any]) -> bytes:
    return f"data: {_encoder.encode(content)}\n\n".encode()
