"""Every failure, in OpenAI's shape."""

from dataclasses import dataclass, field
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from headway.api.wire import JsonResponse
from headway.errors import (
    EngineUnavailableError,
    HeadwayError,
    InvalidRequestError,
    OverloadedError,
    RequestCancelledError,
    RequestFailedError,
)

RETRY_AFTER_S = 5
ERROR_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


@dataclass
class Failure:
    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: dict[str, str] = field(default_factory=dict)

    def body(self) -> dict[str, Any]:
        kind = ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return JsonResponse(self.body(), self.status, self.headers)


def describe(error: Exception) -> Failure:
    match error:
        case InvalidRequestError():
            status = 404 if error.code in ("model_not_found", "request_not_found") else 400
            return Failure(status, str(error), error.param, error.code)
        case OverloadedError():
            # Under overload, an idle connection may hold the file that another request is waiting for.
            headers = {"Retry-After": str(error.retry_after_s), "Connection": "close"}
            return Failure(429, str(error), code=error.code, headers=headers)
        case RequestCancelledError():
            return Failure(410, str(error), code="request_cancelled")  # OpenAI's client would retry a 409
        case RequestFailedError():
            return Failure(500, str(error), code=error.code, headers={"X-Should-Retry": "false"})  # for OpenAI's client
        case EngineUnavailableError():
            return Failure(503, str(error), code="engine_unavailable", headers={"Retry-After": str(RETRY_AFTER_S)})
        case RequestValidationError():
            return _describe_invalid_body(error.errors()[0])
        case RecursionError() | HTTPException(status_code=400, __cause__=RecursionError()):
            return Failure(400, "The body's JSON is nested too deeply.")
        case HTTPException(status_code=400, __cause__=ValueError() as cause):
            return Failure(400, f"The body is not valid JSON: {cause}.")
        case HTTPException():
            return Failure(error.status_code, f"{error.detail}.", headers=dict(error.headers or {}))
    return Failure(500, "Internal error. The server's log has the details.")


def install_error_handlers(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        failure = describe(error)
        if failure.status in (404, 405) and isinstance(error, HTTPException):
            failure.message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
        return failure.response()

    for kind in (HeadwayError, RequestValidationError, HTTPException, RecursionError, Exception):
        app.add_exception_handler(kind, respond)


def _describe_invalid_body(problem: dict[str, Any]) -> Failure:
    path = problem["loc"][1:]
    if problem["type"] == "json_invalid":
        return Failure(400, f"The body is not valid JSON: {problem['ctx']['error']} at character {path[0]}.")
    if not path:
        bad_key = problem["type"] == "string_unicode"
        return Failure(400, "A key in the body is not valid Unicode." if bad_key else "The body must be a JSON object.")
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in path).removeprefix(".")
    is_not_an_object = problem["type"] in ("model_type", "model_attributes_type", "dict_type")
    reason = "must be a JSON object" if is_not_an_object else problem["msg"].removeprefix("Value error, ")
    return Failure(400, f"{param}: {reason}.", param)
