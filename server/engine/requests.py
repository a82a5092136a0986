"""Tokenizes and checks requests, so that nothing invalid reaches the core."""

import random
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from headway.engine.config import EngineConfig, SchedulingPolicy
from headway.engine.messages import Add, Ready
from headway.engine.outputs import OutputBuilder
from headway.engine.tokenizer import Tokenizer
from headway.errors import InvalidRequestError
from headway.sampling.params import SamplingParams, check_integer
from headway.scheduling.sequence import Tenant
from headway.scheduling.targets import Targets


@dataclass(frozen=True)
class Chat:
    """A prompt made of messages with a `role` and text `content`, rendered by the model's chat template."""

    messages: Sequence[Mapping[str, Any]]


Prompt = str | Sequence[int] | Chat


@dataclass(frozen=True, slots=True)
class Submission:
    """A request as it arrives."""

    prompt: Prompt
    params: SamplingParams
    priority: int
    targets: Targets
    tenant: Tenant = Tenant()
    name: str = ""  # the id in its reply
    label: str | None = None  # the client's X-Request-Id
    arrival_s: float = field(default_factory=time.monotonic)


def prompt_size(prompt: Prompt) -> int:
    """Roughly how much work it is to tokenize, in characters."""
    if isinstance(prompt, Chat):
        return len(str(prompt.messages))
    return len(prompt) if isinstance(prompt, Sequence) else 0


def check_priority(priority: int, policy: SchedulingPolicy) -> None:
    check_integer("priority", priority, -(2**31), 2**31 - 1)
    if priority != 0 and policy == "fcfs":
        raise InvalidRequestError(
            f"priority must be 0, not {priority}: the server runs with --scheduling-policy fcfs.", "priority"
        )


class RequestFactory:
    """Safe to call from several threads."""

    def __init__(self, config: EngineConfig, model: Ready, tokenizer: Tokenizer) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._eos_token_ids = model.eos_token_ids | tokenizer.eos_token_ids
        self._seeds = random.Random(config.seed)

    def create(self, request_id: int, submission: Submission) -> OutputBuilder:
        params = submission.params
        self._check_token_ids("logit_bias", params.logit_bias)
        self._check_token_ids("stop_token_ids", params.stop_token_ids)
        token_ids = self._tokenize(submission.prompt)
        context = self._model.max_model_len
        request = Add(
            request_id=request_id,
            token_ids=token_ids,
            prompt_length=len(token_ids),
            max_length=min(context, len(token_ids) + (params.max_tokens or context)),
            stop_token_ids=frozenset(params.stop_token_ids).union(() if params.ignore_eos else self._eos_token_ids),
            params=replace(params, stop=()) if params.stop else params,  # the core never sees text
            seed=self._seeds.getrandbits(63) if params.seed is None else params.seed,
            priority=submission.priority,
            arrival_s=submission.arrival_s,
            targets=submission.targets,
            tenant=submission.tenant,
        )
        return OutputBuilder(request, params.stop, self._tokenizer)

    def _tokenize(self, prompt: Prompt) -> list[int]:
        param = "messages" if isinstance(prompt, Chat) else "prompt"
        if isinstance(prompt, Chat):
            # A template writes its own BOS.
            token_ids = self._encode(self._tokenizer.render_chat(prompt.messages), param, add_special_tokens=False)
        elif isinstance(prompt, str):
            token_ids = self._encode(prompt, param, add_special_tokens=True) if prompt else []
        elif isinstance(prompt, Sequence) and not isinstance(prompt, str | bytes):
            token_ids = list(prompt)
        else:
            raise InvalidRequestError(f"A prompt is text, a list of token ids or a Chat, not {prompt!r:.80}.", param)
        if not token_ids:
            raise InvalidRequestError("The prompt is empty: it has no tokens.", param)
        if len(token_ids) >= self._model.max_model_len:
            raise self._too_long(f"{len(token_ids)} tokens", param)
        self._check_token_ids(param, token_ids)
        return token_ids

    def _encode(self, text: str, param: str, *, add_special_tokens: bool) -> list[int]:
        if len(text) > self._model.max_model_len * self._tokenizer.longest_token:
            raise self._too_long(f"{len(text)} characters", param)  # tokenizing it could take minutes
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _too_long(self, size: str, param: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"This model's maximum context length is {self._model.max_model_len} tokens, for the prompt and at least "
            f"one token of output. However, the prompt has {size}.",
            param,
            "context_length_exceeded",
        )

    def _check_token_ids(self, param: str, token_ids: Collection[int]) -> None:
        vocab_size = self._model.vocab_size
        for token_id in token_ids:
            if type(token_id) is not int or not 0 <= token_id < vocab_size:
                raise InvalidRequestError(
                    f"{param} holds {token_id!r:.40}, but this model's token ids are ints from 0 to {vocab_size - 1}.",
                    param,
                )
