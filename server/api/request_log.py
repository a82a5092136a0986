"""The one place where every request ends: it gets its line in the log, and a refusal is counted."""

import logging
from http import HTTPMethod

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headway.api.errors import internal_error
from headway.api.keys import Keys
from headway.api.middleware import OPEN_PATHS, label_of
from headway.api.record import Record
from headway.api.redaction import loggable_param, loggable_path
from headway.api.root_path import route_path
from headway.api.settings import ApiSettings
from headway.engine.client import EngineClient

logger = logging.getLogger(__name__)

GENERATION_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
POLLED_PATHS = (*OPEN_PATHS, "/load", "/scheduler/timeline")


class LogRequests:
    """Also answers for a fault of ours, which uvicorn would log with its message."""

    def __init__(self, app: ASGIApp, engine: EngineClient, keys: Keys, settings: ApiSettings) -> None:
        self._app = app
        self._engine = engine
        self._keys = keys
        self._settings = settings
        logger.setLevel(logging.INFO if settings.enable_log_requests else logging.NOTSET)  # for run-batch

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "OTHER"
        record = scope["record"] = Record(method, label_of(Request(scope)))

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
            elif not message.get("more_body"):  # before it is sent, so that whoever has the reply finds the line
                record.is_complete = True
                self._conclude(record, scope)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        except ClientDisconnect:
            pass
        except Exception as error:
            record.note_fault(error)
            response = internal_error().response(scope)
            if record.status is None:
                await response(scope, receive, send_and_note)
        finally:
            if not record.is_complete:
                self._conclude(record, scope)

    def _conclude(self, record: Record, scope: Scope) -> None:
        record.route = _route_of(scope)
        generates = record.method == "POST" and record.route in GENERATION_PATHS
        if generates and record.error_reason and record.error_status != 429:  # the engine counts those
            self._engine.count_refusal(record.priority, record.error_reason)
        if record.error_status == 500:  # whatever the flags say, since the reply sends its reader to the log
            self._log(logging.ERROR, record, scope)
        elif self._is_wanted(record, scope) and logger.isEnabledFor(logging.INFO):
            self._log(logging.INFO, record, scope)

    def _is_wanted(self, record: Record, scope: Scope) -> bool:
        is_poll = (record.method == "GET" and record.route in POLLED_PATHS) or record.route == "/ping"
        if is_poll and record.status in (200, 304, 307, 503):
            return False
        unwanted = self._settings.disable_access_log_for_endpoints
        return self._settings.logs_requests and route_path(scope) not in unwanted and scope["path"] not in unwanted

    def _log(self, level: int, record: Record, scope: Scope) -> None:
        record.param = record.param and loggable_param(record.param)
        record.path = loggable_path(scope, self._keys) if record.error_status == 404 else None
        logger.log(level, "%s", record.line(), extra={"fields": record.fields()})


def _route_of(scope: Scope) -> str | None:
    """As we spell it. A request without a key never reaches the router."""
    if route := scope.get("route"):
        return str(route.path)
    path = route_path(scope)
    is_ours = path in (*GENERATION_PATHS, *POLLED_PATHS, scope["app"].openapi_url)
    return path if is_ours or path in scope["app"].openapi()["paths"] else None
