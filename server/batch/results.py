"""The lines of the output, in OpenAI's batch format."""

import json
import re
from dataclasses import dataclass

from headway.batch.lines import ID_PREFIX, InputLine, Json, Problem

BEGINNING = b'{"id":"batch_req_'
UNICODE_LINE_BREAK = re.compile("[\x85\u2028\u2029]")


@dataclass(frozen=True)
class Result:
    line: InputLine
    status: int | None = None  # None if no server answered
    body: Json | None = None
    problem: Problem | None = None
    is_servers_fault: bool = False

    @property
    def was_cancelled(self) -> bool:
        """By someone at the server's /scheduler/requests."""
        return bool(self.problem and self.problem.code == "request_cancelled")

    def encode(self) -> bytes:
        line, problem = self.line, self.problem
        fields = {
            "id": line.id,
            "custom_id": line.custom_id,
            "response": self.status and {"status_code": self.status, "request_id": line.id, "body": self.body},
            "error": problem and {"code": problem.code, "message": problem.message, "line": line.number},
        }
        text = json.dumps(fields, ensure_ascii=False, separators=(",", ":"))
        # Some readers split at any Unicode line break, and UTF-8 can't hold half a surrogate pair.
        text = UNICODE_LINE_BREAK.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
        return text.encode(errors="backslashreplace") + b"\n"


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
    """None if the text is no result. Raises `ValueError` if it isn't even JSON."""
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
