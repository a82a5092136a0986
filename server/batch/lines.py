"""The lines of OpenAI's batch format: parsing a request's, and writing and recognising a result's."""

import hashlib
import json
import random
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from headway.api.generation.paths import GENERATING_PATHS
from headway.api.generation.request import TIER_PRIORITIES
from headway.api.http.bodies import MAX_BODY_BYTES
from headway.api.http.schema import int_if_whole
from headway.api.openai.stored import ENDPOINTS
from headway.engine.processing.input_processor import RANDOM_SEED

MAX_LINE_CHARACTERS = MAX_BODY_BYTES + 2**20
ID_PREFIX = "batch_req_headway_"
SCHEDULING_FIELDS = ("priority", "scheduling_params", "service_tier")
UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # as the error handler "surrogateescape" leaves it

Json = dict[str, Any]
BEGINNING = b'{"id":"batch_req_'
UNICODE_LINE_BREAK = re.compile("[\x85\u2028\u2029]")


@dataclass(frozen=True, slots=True)
class Problem:
    """Why a line failed: the `error` of its result."""

    code: str
    message: str


@dataclass(frozen=True, slots=True)
class InputLine:
    """What stays in memory of a request's line. It has either a route or a problem."""

    number: int
    id: str  # a digest of what it asks for, so that a result shows which version of the line it answers
    custom_id: str | None
    route: str = ""
    priority: int = 0
    problem: Problem | None = None


@dataclass(frozen=True)
class Defaults:
    """The priority, the model and the seeds for lines that name none."""

    priority: int | None = None
    model: str | None = None
    seeds: random.Random | None = None


class ParsedLine(NamedTuple):
    line: InputLine
    body: bytes  # to send
    fields: Json  # of that body
    has_priority: bool = False


class _BadLineError(Exception):
    """Raised for a line that can't be sent, with the arguments of its `Problem`."""


class LineParser:
    """Parses request lines. It checks only what surrounds the body, which is for the server to judge."""

    def __init__(self, defaults: Defaults) -> None:
        self._defaults = defaults
        self._first_uses: dict[bytes, int] = {}  # by a digest, since ids may be long

    def parse(self, number: int, text: str) -> ParsedLine:
        custom_id = None
        try:
            fields = _decode(text)
            custom_id = self._claim_id(fields.get("custom_id"), number)
            _check_encoding(text)
            route, body = _route_of(fields), _body_of(fields)
            asked = {name: value for name, value in body.items() if name not in SCHEDULING_FIELDS}
            line_id = _digest(custom_id, route, asked)
            priority = self._fill_in(route, body, fields.get("priority"))
            line = InputLine(number, line_id, custom_id, route, priority or 0)
            return ParsedLine(line, _encode(body), body, priority is not None)
        except _BadLineError as error:
            problem = Problem(*error.args)
        except RecursionError:
            problem = Problem("invalid_json", "The JSON is nested too deeply.")
        return ParsedLine(InputLine(number, _digest(number, text), custom_id, problem=problem), b"", {})

    def _claim_id(self, custom_id: object, number: int) -> str:
        if custom_id is None:
            raise _BadLineError("missing_custom_id", "custom_id is missing.")
        if not isinstance(custom_id, str) or not custom_id or UNDECODED_BYTE.search(custom_id):
            message = f"custom_id must be a non-empty string in UTF-8, not {custom_id!r:.80}."
            raise _BadLineError("invalid_custom_id", message)
        digest = hashlib.blake2b(custom_id.encode(errors="surrogatepass"), digest_size=12).digest()
        if (first := self._first_uses.setdefault(digest, number)) != number:
            raise _BadLineError("duplicate_custom_id", f"custom_id {custom_id!r:.80} is a duplicate of line {first}'s.")
        return custom_id

    def _fill_in(self, route: str, body: Json, line_priority: object) -> int | None:
        """Gives the body its defaults, and returns the priority that it then has, if that is a valid one."""
        if self._defaults.seeds and route in GENERATING_PATHS and body.get("seed") in (None, RANDOM_SEED):
            body["seed"] = self._defaults.seeds.getrandbits(63)
        if self._defaults.model and not body.get("model"):
            body["model"] = self._defaults.model
        priority = int_if_whole(_priority_of(body))
        if priority is None:
            priority = self._defaults.priority if line_priority is None else int_if_whole(line_priority)
            if priority is not None:
                body["priority"] = priority
        return priority if type(priority) is int and -(2**31) <= priority < 2**31 else None


def _decode(text: str) -> Json:
    if len(text) > MAX_LINE_CHARACTERS:
        raise _BadLineError("line_too_long", f"A line may have {MAX_LINE_CHARACTERS:,} characters, and one request.")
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
    if not text.isascii() and (byte := UNDECODED_BYTE.search(text)):
        raise _BadLineError("invalid_encoding", f"Not valid UTF-8 at column {byte.end()}. Save the file as UTF-8.")


def _route_of(fields: Json) -> str:
    if str(method := fields.get("method") or "POST").upper() != "POST":
        raise _BadLineError("invalid_method", f"method must be POST, not {method!r:.80}.")
    if (url := fields.get("url")) not in ENDPOINTS:
        found = "but it is missing" if url is None else f"not {url!r:.80}"
        raise _BadLineError("invalid_url", f"url must be one of {', '.join(ENDPOINTS)}, {found}.")
    return ENDPOINTS[ENDPOINTS.index(url)]  # one string for all lines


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


def _encode(content: Json) -> bytes:
    text = json.dumps(content, ensure_ascii=False, separators=(",", ":"))
    # Some readers split at any Unicode line break, and UTF-8 can't hold half a surrogate pair.
    if not text.isascii():
        text = UNICODE_LINE_BREAK.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return text.encode(errors="backslashreplace")


def _digest(*parts: object) -> str:
    return ID_PREFIX + hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class Result:
    line: InputLine
    status: int | None = None  # None if no server answered
    body: Json | bytes | None = None  # as bytes, it is JSON on one line already
    problem: Problem | None = None
    is_servers_fault: bool = False

    @property
    def was_cancelled(self) -> bool:
        """Whether someone cancelled it at the server's /scheduler/requests."""
        return bool(self.problem and self.problem.code == "request_cancelled")

    def encode(self, request_id: str | None = None) -> bytes:
        """`request_id` is the X-Request-Id that the line was sent with, if that wasn't its own id."""
        line, problem, is_encoded = self.line, self.problem, isinstance(self.body, bytes)
        response = {
            "status_code": self.status,
            "request_id": request_id or line.id,
            "body": None if is_encoded else self.body,
        }
        fields = {
            "id": line.id,
            "custom_id": line.custom_id,
            "response": self.status and response,
            "error": problem and {"code": problem.code, "message": problem.message, "line": line.number},
        }
        if not isinstance(self.body, bytes):
            return _encode(fields) + b"\n"
        before, _, after = _encode(fields).partition(b'"body":null')  # inside a string, its quotes would be escaped
        return b"".join([before, b'"body":', self.body, after, b"\n"])


@dataclass(eq=False, slots=True)
class SavedResult:
    """A result that is in the output file."""

    line_id: str | None  # None if another program wrote it
    custom_id: str | None
    succeeded: bool
    offset: int

    def answers(self, line: InputLine) -> bool:
        return self.succeeded and not line.problem and self.line_id in (line.id, None)


def recognise(text: bytes, offset: int) -> SavedResult | None:
    """Reads a saved result. Returns None for other JSON, and raises `ValueError` for text that isn't JSON."""
    match fields := json.loads(text):
        case {"custom_id": str() | None as custom_id, "response": {"status_code": int(status)}}:
            succeeded = status == 200 and not fields.get("error")
        case {"custom_id": str() | None as custom_id, "response": None, "error": dict() | str()}:
            succeeded = False
        case _:
            return None
    line_id = str(fields.get("id"))
    return SavedResult(line_id if line_id.startswith(ID_PREFIX) else None, custom_id, succeeded, offset)


def begins_like_a_result(text: bytes) -> bool:
    return BEGINNING.startswith(b"".join(text[:100].split())[: len(BEGINNING)])
