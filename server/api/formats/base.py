"""What `Reply` needs of a format."""

import time
import uuid
from abc import ABC, abstractmethod

from headway.api.errors import Failure
from headway.api.wire import Json, event
from headway.engine.processing.outputs import RequestOutput, RequestSummary


class ReplyFormat(ABC):
    """One request's reply."""

    def __init__(self, id_prefix: str) -> None:
        self.id = new_id(id_prefix)
        self.created = int(time.time())

    @abstractmethod
    def add(self, output: RequestOutput) -> None:
        """Takes in the next output of a reply that isn't streamed."""

    @abstractmethod
    def whole(self, summary: RequestSummary) -> Json:
        """The reply of all the outputs that were added."""

    @abstractmethod
    def events(self, output: RequestOutput, summary: RequestSummary | None) -> list[Json]:
        """The summary comes with the request's last output."""

    def error_event(self, failure: Failure) -> Json:
        return failure.body()

    def encode(self, content: Json) -> bytes:
        return event(content)


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def scheduling_of(summary: RequestSummary) -> Json:
    return {
        "priority": summary.priority,
        "queue_ms": round(summary.queue_ms, 1),
        "ttft_ms": round(summary.ttft_ms, 1),
        "preemptions": summary.preemptions,
        "slo_met": summary.slo_met,
    }
