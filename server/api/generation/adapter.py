"""What `GenerationResponse` needs of a format."""

import time
import uuid
from abc import ABC, abstractmethod
from dataclasses import replace

from headway.api.http.errors import ErrorInfo
from headway.api.http.wire import Json, event
from headway.engine.processing.outputs import RequestOutput, RequestSummary
from headway.engine.processing.submission import Submission
from headway.errors import InvalidRequestError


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

    def error_event(self, failure: ErrorInfo) -> Json:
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


MAX_REPLY_SIZE = 2**22  # for a reply that isn't streamed, which lies in memory whole


def size_of(output: RequestOutput) -> int:
    scored = (*output.prompt_logprobs, *output.logprobs)
    return len(output.prompt_logprobs) + len(output.token_ids) + sum(len(token.top_logprobs) for token in scored)


def within_limit(submission: Submission, context: int, *, is_asked: bool) -> Submission:
    """Refuses too large a reply if the request itself asked for its `max_tokens`. A default is cut to the limit."""
    params = submission.params
    width = submission.choices * (1 + (params.logprobs or 0))
    longest = MAX_REPLY_SIZE // width
    if submission.targets.streamed or context <= longest:
        return submission
    if (asked := (params.max_tokens or 0) if is_asked else params.min_tokens) > longest:
        raise InvalidRequestError(
            f"A reply that isn't streamed may hold at most {MAX_REPLY_SIZE} tokens, alternatives included, but "
            f"{submission.choices} choices of {min(asked, context)} tokens with {params.logprobs or 0} alternatives "
            f"make {width * min(asked, context)}. Stream it, or ask for at most {longest} tokens in each choice.",
            "max_tokens" if is_asked else "min_tokens",
        )
    max_tokens = longest if params.max_tokens is None else min(params.max_tokens, longest)
    return replace(submission, params=replace(params, max_tokens=max_tokens))
