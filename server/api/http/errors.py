"""Turns every exception into a status code and an error body, by default in OpenAI's shape."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Scope

from headway.api.http.bodies import refusal_for
from headway.api.http.request_log import RequestLogEntry, log_entry_of
from headway.api.http.wire import JsonResponse
from headway.errors import (
    INTERNAL_ERROR,
    EngineUnavailableError,
    HeadwayError,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    RequestCancelledError,
    RequestFailedError,
    StoreError,
    StoreFullError,
    whereabouts,
)

EXPECTED_ERRORS = (HeadwayError, RequestValidationError, HTTPException, RecursionError)  # any other is a bug
RETRY_AFTER_S = 5
ERROR_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error", 507: "server_error"}
# For the log and the metrics, where an error has no code.
REASONS = {403: "forbidden", 404: "not_found", 408: "upload_timeout", 413: "body_too_large", 500: "internal_error"}

ErrorShape = Callable[["ErrorInfo"], dict[str, Any]]


@dataclass
class ErrorInfo:
    """An error as the client gets it."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: dict[str, str] = field(default_factory=dict)

    def body(self) -> dict[str, Any]:
        kind = ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def note_in(self, entry: RequestLogEntry) -> None:
        entry.error_status, entry.error_reason = self.status, self.code or REASONS.get(self.status, "invalid_request")
        entry.param = self.param

    def response(self, entry: RequestLogEntry, shape: ErrorShape = body) -> Response:
        self.note_in(entry)
        return JsonResponse(shape(self), self.status, self.headers)

    def response_to(self, scope: Scope) -> Response:
        """In the shape that this request's client expects."""
        return self.response(log_entry_of(scope), scope.get("error_shape", ErrorInfo.body))


def set_error_shape(scope: Scope, shape: ErrorShape) -> None:
    """Gives this request's error another protocol's body, whoever answers with it."""
    scope["error_shape"] = shape


def describe_fault(error: Exception, entry: RequestLogEntry) -> ErrorInfo:
    """The error for a bug of ours. Only the log says where the bug is."""
    entry.trace = whereabouts(error)
    return ErrorInfo(500, INTERNAL_ERROR)


def describe(error: Exception) -> ErrorInfo:
    match error:
        case NotFoundError():
            return ErrorInfo(404, str(error), error.param, error.code)
        case InvalidRequestError():
            status = 404 if error.code in ("model_not_found", "request_not_found") else 400
            return ErrorInfo(status, str(error), error.param, error.code)
        case OverloadedError():
            # Under overload, an idle connection may hold the file that another request is waiting for.
            headers = {"Retry-After": str(error.retry_after_s), "Connection": "close"}
            return ErrorInfo(429, str(error), code=error.code, headers=headers)
        case RequestCancelledError():
            return ErrorInfo(410, str(error), code="request_cancelled")  # OpenAI's client would retry a 409
        case RequestFailedError():
            return ErrorInfo(
                500, str(error), code=error.code, headers={"X-Should-Retry": "false"}
            )  # for OpenAI's client
        case EngineUnavailableError():
            return ErrorInfo(503, str(error), code="engine_unavailable", headers={"Retry-After": str(RETRY_AFTER_S)})
        case StoreFullError():
            return ErrorInfo(507, str(error), code="store_full", headers={"X-Should-Retry": "false"})
        case StoreError():
            return ErrorInfo(503, str(error), code="store_unavailable", headers={"Retry-After": str(RETRY_AFTER_S)})
        case RequestValidationError():
            problem = error.errors()[0]
            return describe(refusal_for(problem["loc"][1:], problem["type"], problem["msg"]))
        case RecursionError():  # from JSON inside a string, such as a call's arguments
            return ErrorInfo(400, "The body's JSON is nested too deeply.")
        case HTTPException():
            return ErrorInfo(error.status_code, f"{error.detail}.", headers=dict(error.headers or {}))
    return ErrorInfo(500, INTERNAL_ERROR)


def install_error_handlers(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        failure = describe(error)
        if failure.status in (404, 405) and isinstance(error, HTTPException):
            failure.message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
        return failure.response_to(request.scope)

    for kind in EXPECTED_ERRORS:
        app.add_exception_handler(kind, respond)
