"""What a protocol must provide (`Adapter`), and the steps that all share. Nothing here needs an HTTP request."""

import asyncio
import logging
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self, TypedDict, TypeVar

from headway.api.chat.conversation import ChatProcessor, Conversation, OutputConstraint
from headway.api.chat.dialect import Dialect
from headway.api.generation.model_version import model_version
from headway.api.generation.paths import check_path
from headway.api.generation.quotas import Quotas
from headway.api.generation.request import ExtraFields, GenerationRequest, ScheduledRequest, claimed_priority
from headway.api.generation.usage import UsageMeter
from headway.api.http.errors import ErrorInfo
from headway.api.http.keys import ApiKey
from headway.api.http.request_log import RequestLogEntry
from headway.api.http.wire import END_OF_STREAM, KEEP_ALIVE, Json, encode_json, event
from headway.api.settings import ApiSettings
from headway.engine.client import EngineClient, RequestState
from headway.engine.processing.loras import Lora
from headway.engine.processing.outputs import RequestOutput, RequestSummary
from headway.engine.processing.sampling_defaults import read_operator_defaults, read_sampling_defaults
from headway.engine.processing.submission import Submission
from headway.engine.processing.tokenizer import Tokenizer
from headway.errors import InvalidRequestError
from headway.priority_executor import executor
from headway.sampling.params import SamplingParams
from headway.scheduling.admission.rules import RawHeaders
from headway.scheduling.sequence import Tenant
from headway.scheduling.targets import Targets
from headway.store.database import Store

logger = logging.getLogger(__name__)

MAX_REPLY_SIZE = 2**22  # for a reply that isn't streamed, which lies in memory whole
MAX_SIZE_ON_THE_LOOP = 1000  # writing out more tokens and alternatives would hold up every stream
CHARACTERS_PER_TOKEN = 4  # writing one out takes about as long as tokenizing so many

T = TypeVar("T")


class ServedModel:
    """The model as requests see it. What needs its files raises `EngineUnavailableError` until they are loaded."""

    def __init__(self, engine: EngineClient, settings: ApiSettings, store: Store | None = None) -> None:
        self.engine = engine
        self.settings = settings
        self.store = store or Store()
        self.usage = UsageMeter(self.store)
        self.quotas = Quotas()
        self.name = engine.config.model_name
        self.names = engine.config.model_names
        self.priority_rules = engine.config.priority_rules
        self.extra_fields = ExtraFields()
        self._version: str | None = None
        self._operator_defaults = read_operator_defaults(
            settings.generation_config, settings.override_generation_config
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.engine.inputs.tokenizer

    @cached_property
    def dialect(self) -> Dialect:
        tokenizer, parsers = self.tokenizer, (self.settings.tool_call_parser, self.settings.reasoning_parser)
        special = {text for text, token_id in tokenizer.added_tokens.items() if tokenizer.is_special(token_id)}
        return Dialect.detect(
            tokenizer.chat_template, tokenizer.added_tokens, *parsers, tokenizer.default_chat_template, special
        )

    @cached_property
    def sampling_defaults(self) -> dict[str, Any]:
        folder = Path(self.engine.info.folder)
        own = read_sampling_defaults(folder) if self.settings.generation_config == "auto" else {}
        return {name: value for name, value in (own | self._operator_defaults).items() if value is not None}

    async def version(self) -> str:
        """Its revision and quantisation, which a stored batch is bound to."""
        if not self._version:
            self._version = await asyncio.to_thread(model_version, self.engine.config, Path(self.engine.info.folder))
        return self._version

    def priority_for(self, key: ApiKey, claim: int | None) -> int:
        """The priority that a request of that key gets now, within the key's `best_priority` and its quota."""
        policy = self.engine.config.scheduling_policy
        priority = key.priority_for(claim, policy)
        return self.quotas.demoted(key, priority) if policy == "priority" else priority

    def submit(self, submission: Submission, entry: RequestLogEntry) -> AbstractContextManager[RequestState]:
        """Submits a client's request, and counts its tokens for its key."""
        return self.engine.submit(submission, entry, self.quotas, self.usage)

    def check_path(self, path: str) -> None:
        check_path(path, self.engine.info.pooling)

    def adapter_names(self) -> list[str]:
        return [lora.name for lora in self.engine.inputs.loras]

    def chat_processor(self, conversation: Conversation, constraint: OutputConstraint | None = None) -> ChatProcessor:
        if conversation.tools and conversation.tool_mode == "auto" and not self.settings.enable_auto_tool_choice:
            raise InvalidRequestError(
                "tool_choice can't be 'auto': the server runs with --no-enable-auto-tool-choice.", "tool_choice"
            )
        return ChatProcessor(conversation, self.dialect, self.tokenizer, constraint)

    def capped(self, params: SamplingParams) -> SamplingParams:
        """Applies the operator's `max_new_tokens` as a limit, as vLLM does. The checkpoint's is only a default."""
        limit = self._operator_defaults.get("max_tokens")
        if limit is None or (params.max_tokens is not None and params.max_tokens <= limit):
            return params
        return replace(params, max_tokens=limit, min_tokens=min(params.min_tokens, limit))

    def log_what_was_found(self) -> None:
        if self.engine.info.pooling:
            return
        if self.tokenizer.chat_template:
            logger.info("Chat: %s", self.dialect.description)
        if defaults := ", ".join(f"{name} {value}" for name, value in self.sampling_defaults.items()):
            source = "the generation config that the flags set" if self._operator_defaults else "generation_config.json"
            logger.info("Defaults from %s: %s", source, defaults)

    def resolve(self, name: str | None) -> Lora | None:
        """Returns the adapter that a request's `model` names, or None for the base model. Refuses any other."""
        if not name or name in self.names:
            return None
        has_loras = self.engine.config.enable_lora
        if has_loras and (lora := self.engine.inputs.loras.get(name)):
            return lora
        known = ", ".join(map(repr, self.names)) + ", and the adapters that /v1/models lists" * has_loras
        message = f"The model {name!r:.200} does not exist. This server has {known}."
        raise InvalidRequestError(message, "model", "model_not_found")


@dataclass(frozen=True)
class Caller:
    """All that is known of a request besides its body."""

    key: ApiKey
    label: str | None = None  # its X-Request-Id
    priority_header: str | None = None
    arrival_s: float = field(default_factory=time.monotonic)
    trace_headers: Mapping[str, str] = field(default_factory=dict)
    headers: RawHeaders = field(default=(), repr=False)  # for the priority rules


class Terms(TypedDict):
    """The part of a `Submission` that says whose it is and when it runs, whatever it asks for."""

    priority: int
    targets: Targets
    tenant: Tenant
    label: str | None
    trace_headers: Mapping[str, str]
    cache_owner: str
    cache_salt: str | None
    lora: Lora | None
    arrival_s: float


def terms_for(
    path: str, body: ScheduledRequest, model: ServedModel, caller: Caller, entry: RequestLogEntry, *, streamed: bool
) -> Terms:
    """Applies the key, its quota and the priority rules. `entry` gets the priority as soon as that is known."""
    lora = model.resolve(body.model)
    model.check_path(path)
    model.extra_fields.check(body)
    config, key = model.engine.config, caller.key
    claim = claimed_priority(body, caller.priority_header, config.scheduling_policy)
    if claim is None:
        claim = model.priority_rules.priority_for(body.model or model.name, caller.headers)
    entry.priority = model.priority_for(key, claim)
    model.quotas.check(key)
    return Terms(
        priority=entry.priority,
        targets=config.targets_for(body.to_scheduling_params().over(key.scheduling), streamed=streamed),
        tenant=key.tenant,
        label=caller.label,
        trace_headers=caller.trace_headers,
        cache_owner=key.cache_owner,
        cache_salt=body.cache_salt,
        lora=lora,
        arrival_s=caller.arrival_s,
    )


class BaseAdapter(ABC):
    """One request to a route that runs the model. It turns the body into a `submission`, and outputs into a reply."""

    path: ClassVar[str]
    other_paths: ClassVar[tuple[str, ...]] = ()
    operation: ClassVar[str]  # its name in /openapi.json
    body_type: ClassVar[type[ScheduledRequest]]
    id_prefix: ClassVar[str]

    id: str
    submission: Submission
    model_name: str

    @classmethod
    @abstractmethod
    def from_body(cls, body: Any, model: ServedModel, caller: Caller, entry: RequestLogEntry) -> Self:
        """Raises `HeadwayError` to refuse the request. `entry` gets its priority and id as soon as they are known."""

    @abstractmethod
    async def whole_reply(self, request: RequestState) -> bytes:
        """Reads all the outputs of the submitted request, and returns its reply as JSON."""


class Adapter(BaseAdapter):
    """One request in one protocol that generates. Its outputs become events, or a whole reply.

    A subclass's constructor gets a submission that has all but its prompts, adds those, and calls this one.
    """

    body_type: ClassVar[type[GenerationRequest]]
    keep_alive: ClassVar[bytes] = KEEP_ALIVE  # for a stream that has had nothing to say for a while
    end_of_stream: ClassVar[bytes] = END_OF_STREAM  # after its last event

    def __init__(self, body: GenerationRequest, model: ServedModel, submission: Submission) -> None:
        self.id = new_id(self.id_prefix)
        self.created = int(time.time())
        submission = within_limit(submission, model.engine.info.max_model_len, is_asked=body.names_max_tokens)
        self.submission = replace(submission, name=self.id)
        self.model_name = submission.lora.name if submission.lora else model.name
        self._model = model

    @classmethod
    def from_body(cls, body: GenerationRequest, model: ServedModel, caller: Caller, entry: RequestLogEntry) -> Self:
        terms = terms_for(cls.path, body, model, caller, entry, streamed=bool(body.stream))
        params = model.capped(body.to_sampling_params(model.sampling_defaults))
        without_prompts = Submission((), params, add_special_tokens=body.add_special_tokens, spells_top=False, **terms)
        adapter = cls(body, model, without_prompts)
        entry.id = adapter.id
        return adapter

    async def whole_reply(self, request: RequestState) -> bytes:
        size = 0
        async for output in request:
            size += size_of(output)
            self.add(output)
        summary = request.summary
        assert summary
        return await work_on_reply(request, size, lambda: encode_json(self.whole(summary)))

    @abstractmethod
    def add(self, output: RequestOutput) -> None:
        """Takes in the next output of a reply that isn't streamed."""

    @abstractmethod
    def whole(self, summary: RequestSummary) -> Json:
        """The reply of all the outputs that were added."""

    @abstractmethod
    def events(self, output: RequestOutput, summary: RequestSummary | None) -> list[Json]:
        """The events for the next output of a stream. The summary comes with the request's last output."""

    async def ending(self, request: RequestState) -> bytes:
        """The last bytes of a stream that has succeeded. Unlike `events`, it may wait for something."""
        return self.end_of_stream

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
        **summary.phases_ms.report(),
    }


async def work_on_reply(request: RequestState, size: int, work: Callable[[], T]) -> T:
    return work() if size <= MAX_SIZE_ON_THE_LOOP else await executor().run(request, work, size * CHARACTERS_PER_TOKEN)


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
