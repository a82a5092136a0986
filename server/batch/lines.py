"""What one line of the input asks for."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

from headway.api.generation.request import TIER_PRIORITIES
from headway.api.http.schema import int_if_whole

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
ID_PREFIX = "batch_req_headway_"
SCHEDULING_FIELDS = ("priority", "scheduling_params", "service_tier")
UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # as the error handler "surrogateescape" leaves it

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Problem:
    code: str
    message: str


@dataclass(frozen=True, slots=True)
class InputLine:
    """All that stays in memory of a line. It has either a route or a problem."""

    number: int
    id: str  # a digest of what it asks for, so that a result shows which version of the line it answers
    custom_id: str | None
    route: str = ""
    priority: int = 0
    problem: Problem | None = None


@dataclass(frozen=True)
class Defaults:
    """For lines that don't say."""

    priority: int | None = None
    model: str | None = None


class _BadLineError(Exception):
    """Its arguments are those of a `Problem`."""


class LineParser:
    """Checks only what surrounds the body. The body is for the server to judge."""

    def __init__(self, defaults: Defaults) -> None:
        self._defaults = defaults
        self._first_uses: dict[str, int] = {}

    def parse(self, number: int, text: str) -> tuple[InputLine, bytes]:
        """The line, and the body to send."""
        custom_id = None
        try:
            fields = _decode(text)
            custom_id = self._claim_id(fields.get("custom_id"), number)
            _check_encoding(text)
            route, body = _route_of(fields), _body_of(fields)
            asked = {name: value for name, value in body.items() if name not in SCHEDULING_FIELDS}
            line_id = _digest(custom_id, route, asked)
            priority = self._fill_in(body, fields.get("priority"))
            return InputLine(number, line_id, custom_id, route, priority), json.dumps(body).encode()
        except _BadLineError as error:
            problem = Problem(*error.args)
        except RecursionError:
            problem = Problem("invalid_json", "The JSON is nested too deeply.")
        return InputLine(number, _digest(number, text), custom_id, problem=problem), b""

    def _claim_id(self, custom_id: object, number: int) -> str:
        if custom_id is None:
            raise _BadLineError("missing_custom_id", "custom_id is missing.")
        if not isinstance(custom_id, str) or not custom_id or UNDECODED_BYTE.search(custom_id):
            message = f"custom_id must be a non-empty string in UTF-8, not {custom_id!r:.80}."
            raise _BadLineError("invalid_custom_id", message)
        if (first := self._first_uses.setdefault(custom_id, number)) != number:
            raise _BadLineError("duplicate_custom_id", f"custom_id {custom_id!r:.80} is a duplicate of line {first}'s.")
        return custom_id

    def _fill_in(self, body: Json, line_priority: object) -> int:
        """Gives the body its defaults, and returns the priority that it then has."""
        if self._defaults.model and not body.get("model"):
            body["model"] = self._defaults.model
        priority = int_if_whole(_priority_of(body))
        if priority is None:
            priority = self._defaults.priority if line_priority is None else int_if_whole(line_priority)
            if priority is not None:
                body["priority"] = priority
        return priority if isinstance(priority, int) else 0


def _decode(text: str) -> Json:
    try:
        fields = json.loads(text)
    except ValueError as error:
        _check_encoding(text)
        cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise _BadLineError("invalid_json", f"Not valid JSON ({cause}). Each request must be one line.") from None
    if not isinstance(fields, dict):
        raise _BadLineError("invalid_json", "Not a JSON object. Each request must be one, on a line of its own.")
    return fields


def _check_encoding(text: str) -> None:
    if byte := UNDECODED_BYTE.search(text):
        raise _BadLineError("invalid_encoding", f"Not valid UTF-8 at column {byte.end()}. Save the file as UTF-8.")


def _route_of(fields: Json) -> str:
    if str(method := fields.get("method") or "POST").upper() != "POST":
        raise _BadLineError("invalid_method", f"method must be POST, not {method!r:.80}.")
    if (url := fields.get("url")) not in ROUTES:
        found = "but it is missing" if url is None else f"not {url!r:.80}"
        raise _BadLineError("invalid_url", f"url must be one of {', '.join(ROUTES)}, {found}.")
    return ROUTES[ROUTES.index(url)]  # one string for all lines


def _body_of(fields: Json) -> Json:
    if not isinstance(body := fields.get("body"), dict):
        raise _BadLineError("invalid_body", "body is missing." if body is None else "body must be a JSON object.")
    if body.get("stream"):
        raise _BadLineError("invalid_body", "body.stream must be false or left out: a result is one whole reply.")
    return body


def _priority_of(body: Json) -> object:
    scheduling = body.get("scheduling_params")
    nested = scheduling.get("priority") if isinstance(scheduling, dict) else None
    claims = (body.get("priority"), nested, TIER_PRIORITIES.get(str(body.get("service_tier"))))
    return next((claim for claim in claims if claim is not None), None)


def _digest(*parts: object) -> str:
    return ID_PREFIX + hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]
