"""What the log says of one request. Error messages, paths and queries can quote a prompt or a key, so it has none."""

import time
from dataclasses import asdict, dataclass, field
from typing import Any

from starlette.types import Scope

from headway.api.summary import Summary
from headway.errors import whereabouts

LONGEST_LABEL = 200
TARGETS = {None: "", True: ", targets met", False: ", a target missed"}


@dataclass
class Record:
    """Filled in by whoever learns a fact, and written once."""

    method: str
    label: str | None
    route: str | None = None
    key: str | None = None  # its name
    id: str | None = None
    priority: int | None = None
    status: int | None = None  # as sent
    is_complete: bool = False  # the whole response was sent
    summary: Summary | None = None
    error_status: int | None = None  # in a stream that had begun, it differs from `status`
    error_reason: str | None = None
    trace: str | None = None
    began_s: float = field(default_factory=time.monotonic)

    def note_fault(self, error: BaseException) -> None:
        self.trace = whereabouts(error)

    def line(self) -> str:
        name = self.id or f"{self.method} {self.route or '(no route)'}"
        key = f" (key {self.key!a})" if self.key else ""
        label = "" if self.label is None else f" (X-Request-Id {self.label[:LONGEST_LABEL]!a})"
        trace = f". Traceback: {self.trace}" if self.trace else ""
        return f"{name}{key}{label}: {self._ending()}{trace}"

    def fields(self) -> dict[str, Any]:
        facts = {
            "id": self.id,
            "request_id": self.label and self.label[:LONGEST_LABEL],
            "key": self.key,
            "method": self.method,
            "route": self.route,
            "status": self.status,
            "outcome": self.error_reason or ("ok" if self.is_complete else "hung_up"),
            "priority": self.priority,
            "duration_ms": 1000 * (time.monotonic() - self.began_s),
        }
        facts |= asdict(self.summary) if self.summary else {}
        facts |= {"traceback": self.trace} if self.trace else {}
        return {name: round(fact, 1) if isinstance(fact, float) else fact for name, fact in facts.items()}

    def _ending(self) -> str:
        if self.error_reason:
            return f"{self.error_status} {self.error_reason}{', in mid-stream' if self.status == 200 else ''}"
        if not self.is_complete:
            return "the client hung up"
        if not (summary := self.summary):
            return str(self.status)
        return (
            f"priority {summary.priority}, {summary.prompt_tokens} tokens in, {summary.completion_tokens} out "
            f"({', '.join(summary.finish_reasons)}), first after {summary.ttft_ms:.0f} ms, "
            f"{summary.preemptions} preemptions{TARGETS[summary.slo_met]}"
        )


def record_of(scope: Scope) -> Record:
    record: Record = scope["record"]
    return record
