"""What a protocol must provide, and the steps that are the same for all. Nothing here needs an HTTP request."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self, TypeVar

from headway.api.generation.model import ServedModel
from headway.api.generation.request import GenerationRequest, claimed_priority
from headway.api.http.errors import ErrorInfo
from headway.api.http.keys import ApiKey
from headway.api.http.request_log import RequestLogEntry
from headway.api.http.wire import Json, encode_json, event
from headway.engine.client import RequestState
from headway.engine.processing.outputs import RequestOutput, RequestSummary
from headway.engine.processing.submission import Submission
from headway.errors import InvalidRequestError

MAX_REPLY_SIZE = 2**22  # for a reply that isn't streamed, which lies in memory whole
MAX_SIZE_ON_THE_LOOP = 4000  # writing out more tokens and alternatives would hold up every stream

T = TypeVar("T")


@dataclass(frozen=True)
class Caller:
    """All that is known of a request besides its body."""

    key: ApiKey
    label: str | None = None  # its X-Request-Id
    priority_header: str | None = None
    arrival_s: float = field(default_factory=time.monotonic)


class Adapter(ABC):
    """One request in one protocol. It turns the body into a `submission`, and outputs into events or a whole reply.

    A subclass's constructor gets a submission that has all but its prompts, adds those, and calls this one.
    """

    path: ClassVar[str]
    operation: ClassVar[str]  # its name in /openapi.json
    body_type: ClassVar[type[GenerationRequest]]
    id_prefix: ClassVar[str]

    def __init__(self, body: GenerationRequest, model: ServedModel, submission: Submission) -> None:
        self.id = new_id(self.id_prefix)
        self.created = int(time.time())
        submission = within_limit(submission, model.engine.info.max_model_len, is_asked=body.names_max_tokens)
        self.submission = replace(submission, name=self.id)
        self._model = model

    @classmethod
    def from_body(cls, body: GenerationRequest, model: ServedModel, caller: Caller, entry: RequestLogEntry) -> Self:
        """Raises `HeadwayError` to refuse the request. `entry` gets its priority and id as soon as they are known."""
        model.check_name(body.model)
        model.extra_fields.check(body)
        config, key = model.engine.config, caller.key
        claim = claimed_priority(body, caller.priority_header, config.scheduling_policy)
        entry.priority = key.priority_for(claim, config.scheduling_policy)
        without_prompts = Submission(
            (),
            model.capped(body.to_sampling_params(model.sampling_defaults)),
            entry.priority,
            config.targets_for(body.to_scheduling_params().over(key.scheduling), streamed=bool(body.stream)),
            key.tenant,
            label=caller.label,
            cache_owner=key.cache_owner,
            cache_salt=body.cache_salt,
            add_special_tokens=body.add_special_tokens,
            spells_top=False,
            arrival_s=caller.arrival_s,
        )
        adapter = cls(body, model, without_prompts)
        entry.id = adapter.id
        return adapter

    async def whole_reply(self, request: RequestState) -> bytes:
        """Reads all the outputs of the submitted request, and returns its reply as JSON."""
        size = 0
        async for output in request:
            size += size_of(output)
            self.add(output)
        summary = request.summary
        assert summary
        return await work_on_reply(size, lambda: encode_json(self.whole(summary)))

    @abstractmethod
    def add(self, output: RequestOutput) -> None:
        """Takes in the next output of a reply that isn't streamed."""

    @abstractmethod
    def whole(self, summary: RequestSummary) -> Json:
        """The reply of all the outputs that were added."""

    @abstractmethod
    def events(self, output: RequestOutput, summary: RequestSummary | None) -> list[Json]:
        """The events for the next output of a stream. The summary comes with the request's last output."""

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


async def work_on_reply(size: int, work: Callable[[], T]) -> T:
    return work() if size <= MAX_SIZE_ON_THE_LOOP else await asyncio.to_thread(work)


def size_of(output: RequestOutput) -> int:
    """A reply's size is the number of tokens in it, alternatives included."""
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
