"""Errors in Anthropic's shape, and the middleware that says which requests get them."""

import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headway.api.http.errors import ErrorInfo, set_error_shape
from headway.api.http.middleware import LABEL_HEADER, route_path
from headway.api.http.wire import Json
from headway.engine.processing.input_processor import TOO_LONG

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
LENGTHS = re.compile(r"context length is (?P<context>\d+) tokens.* the prompt has (?P<prompt>\d+) tokens")


def error_body(failure: ErrorInfo) -> Json:
    """`param` and `code` are as on the other routes."""
    kind = ERROR_TYPES.get(failure.status, "invalid_request_error")
    message = _too_long(failure.message) if failure.code == TOO_LONG else failure.message
    return {"type": "error", "error": {"type": kind, "message": message, "param": failure.param, "code": failure.code}}


def _too_long(message: str) -> str:
    """Claude Code compacts its conversation on these very words, and reads from the numbers how much has to go."""
    if lengths := LENGTHS.search(message):
        return f"prompt is too long: {lengths['prompt']} tokens > {int(lengths['context']) - 1} maximum"
    return f"prompt is too long: {message}"


class AnswerAsAnthropic:
    """Middleware that gives the requests of Anthropic's clients its error shape, and its header for a request's id."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not _is_anthropics(scope):
            return await self._app(scope, receive, send)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["Request-Id"] = headers[LABEL_HEADER]
            await send(message)

        set_error_shape(scope, error_body)
        await self._app(scope, receive, send_with_id)


def _is_anthropics(scope: Scope) -> bool:
    """Both providers have /v1/models, so there only a header tells their clients apart."""
    path = f"{route_path(scope)}/"
    is_shared = path.startswith("/v1/models/")
    return "anthropic-version" in Headers(scope=scope) if is_shared else path.startswith("/v1/messages/")
