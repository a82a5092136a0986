"""The log's one line for each request. It has no error message and no query, which could quote a prompt or a key."""

import logging
import re
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from starlette.types import Scope

from headway.api.http.keys import ANYONE, Keys
from headway.api.http.schema import Body
from headway.api.settings import ApiSettings
from headway.engine.client import Observer, RequestState
from headway.engine.processing.outputs import RequestSummary
from headway.engine.processing.phases import Phase, PhaseClock

logger = logging.getLogger("headway.api.request_log")  # the name that JSON logs show

MAX_REQUEST_ID_CHARACTERS = 200
MAX_PATH_CHARACTERS = 200
MAX_SCANNED_CHARACTERS = 2000  # beyond the logged part, so that a key at its end is still seen whole
MIN_SECRET_CHARACTERS = 8  # a placeholder such as "x" or "none" occurs in paths by chance
HIDDEN = "[key]"
PARAM_STEP = re.compile(r"\[\d{1,10}\]|\.?[^.\[]+|.")
# A segment of a path, and then a word in one.
PLACES_FOR_A_KEY = (re.compile(r"[^/]+"), re.compile(r"[\w.~+-]+"))
TARGETS = {None: "", True: ", targets met", False: ", a target missed"}


def new_request_id() -> str:
    return f"req_{uuid.uuid4().hex}"


@dataclass
class RequestLogEntry(Observer):
    """One request's entry in the log. If the request reaches the engine, the entry observes it there."""

    method: str
    label: str | None  # the X-Request-Id that the client sent
    route: str | None = None
    key: str | None = None  # its name
    id: str | None = None
    priority: int | None = None
    status: int | None = None  # as sent
    is_complete: bool = False  # the whole response was sent
    summary: RequestSummary | None = None
    clock: PhaseClock | None = None
    error_status: int | None = None  # in a stream that had begun, it differs from `status`
    error_reason: str | None = None
    param: str | None = None  # the one that the error is about
    path: str | None = None  # of a 404
    trace: str | None = None
    began_s: float = field(default_factory=time.monotonic)
    spare_id: str = field(default_factory=new_request_id)

    @property
    def request_id(self) -> str:
        """The X-Request-Id of its response. Where it can be the reply's own id, the queue's routes take it too."""
        return self.label or self.id or self.spare_id

    def on_status(self, request: RequestState) -> None:
        self.clock = request.clock

    def on_reschedule(self, request: RequestState) -> None:
        self.priority = request.priority

    def on_delivered(self, request: RequestState) -> None:
        self.summary = request.summary

    def line(self) -> str:
        name = self.id or f"{self.method} {self.route or '(no route)'}"
        key = f" (key {self.key!a})" if self.key else ""
        request_id = f" (X-Request-Id {self.request_id[:MAX_REQUEST_ID_CHARACTERS]!a})"
        trace = f". Traceback: {self.trace}" if self.trace else ""
        ending = self._ending() + trace + self._phases()
        if self.label:
            return f"{name}{key}{request_id}: {ending}"
        return f"{name}{key}: {ending}{'' if self.id else request_id}"

    def fields(self) -> dict[str, Any]:
        facts: dict[str, Any] = {
            "id": self.id,
            "request_id": self.request_id[:MAX_REQUEST_ID_CHARACTERS],
            "key": self.key,
            "method": self.method,
            "route": self.route,
            "status": self.status,
            "outcome": self.error_reason or ("ok" if self.is_complete else "hung_up"),
            "priority": self.priority,
            "duration_ms": 1000 * (time.monotonic() - self.began_s),
        }
        facts |= vars(self.summary) if self.summary else {}
        facts |= self.clock.times(time.monotonic()).report() if self.clock else {}
        causes = {"param": self.param, "path": self.path, "traceback": self.trace}
        facts |= {name: cause for name, cause in causes.items() if cause}
        return {name: round(fact, 1) if isinstance(fact, float) else fact for name, fact in facts.items()}

    def _phases(self) -> str:
        if not self.clock:
            return ""
        times = self.clock.times(time.monotonic())
        return f"; {times.total:.0f} ms: " + ", ".join(f"{phase} {getattr(times, phase):.0f}" for phase in Phase)

    def _ending(self) -> str:
        if self.error_reason:
            param = f", parameter {self.param!a}" if self.param else ""
            path = f", path {self.path!a}" if self.path and self.path != self.route else ""
            moment = ", in mid-stream" if self.status == 200 else ""
            return f"{self.error_status} {self.error_reason}{param}{path}{moment}"
        if not self.is_complete:
            return "the client hung up"
        if not (summary := self.summary):
            return str(self.status)
        return (
            f"priority {summary.priority}, {summary.prompt_tokens} tokens in, {summary.completion_tokens} out "
            f"({', '.join(summary.finish_reasons)}), first after {summary.ttft_ms:.0f} ms, "
            f"{summary.preemptions} preemptions{TARGETS[summary.slo_met]}"
        )


def log_entry_of(scope: Scope) -> RequestLogEntry:
    entry: RequestLogEntry = scope["log_entry"]
    return entry


class RequestLog:
    """Writes a request's line when it has ended, if the settings ask for it."""

    def __init__(self, keys: Keys, settings: ApiSettings) -> None:
        self._keys = keys
        self._is_on = settings.logs_requests
        logger.setLevel(logging.INFO if settings.enable_log_requests else logging.NOTSET)  # for run-batch

    def write(self, entry: RequestLogEntry, path: str, secrets: Sequence[str] = (), *, is_wanted: bool = True) -> None:
        """A 500 is logged whatever the flags say, since the reply sends its reader to the log."""
        is_fault = entry.error_status == 500
        if is_fault or (is_wanted and self._is_on and logger.isEnabledFor(logging.INFO)):
            entry.param = entry.param and _loggable_param(entry.param)
            entry.path = _loggable_path(path, secrets, self._keys) if entry.error_status == 404 else None
            logger.log(
                logging.ERROR if is_fault else logging.INFO, "%s", entry.line(), extra={"fields": entry.fields()}
            )


def _loggable_param(param: str) -> str:
    """A parameter's path, cut before the first name that the client chose, such as a key of `logit_bias`."""
    fields = _field_names(Body)
    known, *steps = PARAM_STEP.findall(param)
    for step in steps:
        if not (re.fullmatch(r"\[\d+\]", step) or step.removeprefix(".") in fields):
            break
        known += step
    return str(known)


def _field_names(model: type[Body]) -> set[str]:
    """The fields of a body and its subclasses. Building the OpenAPI schema for them would stall the loop."""
    return {field.alias or name for name, field in model.model_fields.items()}.union(
        *map(_field_names, model.__subclasses__())
    )


def _loggable_path(path: str, secrets: Sequence[str], keys: Keys) -> str:
    """A base URL that was put together wrongly may hold a key, or a query whose ? was escaped."""

    def hide_if_key(match: re.Match[str]) -> str:
        key = keys.find(match[0])
        return HIDDEN if key and key is not ANYONE else match[0]

    for secret in secrets:
        if len(secret) >= MIN_SECRET_CHARACTERS:
            path = path.replace(secret, HIDDEN)
    path = path.partition("?")[0][:MAX_SCANNED_CHARACTERS]
    for place in PLACES_FOR_A_KEY:
        path = place.sub(hide_if_key, path)
    return path[:MAX_PATH_CHARACTERS]
