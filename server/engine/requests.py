"""Tokenizes and checks requests, so that nothing invalid reaches the core."""

import hashlib
import random
import secrets
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from headway.engine.config import EngineConfig, SchedulingPolicy
from headway.engine.messages import Add, Ready
from headway.engine.outputs import OutputBuilder
from headway.engine.tokenizer import Tokenizer
from headway.errors import InvalidRequestError
from headway.sampling.params import SamplingParams, check_integer
from headway.scheduling.sequence import Tenant
from headway.scheduling.targets import Targets

MAX_CHOICES = 1024
UNSALTED_SCOPE = b"unsalted"


@dataclass(frozen=True)
class Chat:
    """A prompt made of messages with a `role` and text `content`, rendered by the model's chat template."""

    messages: Sequence[Mapping[str, Any]]


Prompt = str | Sequence[int] | Chat


@dataclass(frozen=True, slots=True)
class Submission:
    """A request as it arrives. Each of its prompts gets `params.n` choices, which are sequences to the core."""

    prompts: Sequence[Prompt]
    params: SamplingParams
    priority: int
    targets: Targets
    tenant: Tenant = Tenant()
    name: str = ""  # the id in its reply
    label: str | None = None  # the client's X-Request-Id
    cache_salt: str | None = None
    arrival_s: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if not isinstance(self.cache_salt, str | None):
            raise InvalidRequestError(f"cache_salt must be a string, not {self.cache_salt!r:.80}.", "cache_salt")
        if self.choices > MAX_CHOICES:
            raise InvalidRequestError(
                f"A request may have at most {MAX_CHOICES} choices, but {len(self.prompts)} prompts with "
                f"n = {self.params.n} make {self.choices}.",
                "prompt",
            )

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.params.n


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


def seed_of_choice(seed: int, number: int) -> int:
    """The first keeps the seed, and so gives the answer of n = 1. Counting up would repeat the next seed's choices."""
    if number == 0:
        return seed
    return int.from_bytes(hashlib.blake2b(b"%d %d" % (seed % 2**64, number), digest_size=8).digest()) >> 1


class RequestFactory:
    """Safe to call from several threads."""

    def __init__(self, config: EngineConfig, model: Ready, tokenizer: Tokenizer) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._eos_token_ids = model.eos_token_ids | tokenizer.eos_token_ids
        self._seeds = random.Random(config.seed)
        self._is_caching = config.enable_prefix_caching

    def create(self, request_id: int, submission: Submission) -> list[OutputBuilder]:
        """One for each choice. The core knows a choice by the request's id plus the choice's index."""
        params = submission.params
        self._check_token_ids("logit_bias", params.logit_bias)
        self._check_token_ids("stop_token_ids", params.stop_token_ids)
        stop_token_ids = frozenset(params.stop_token_ids).union(() if params.ignore_eos else self._eos_token_ids)
        for_sampler = replace(params, stop=(), stop_token_ids=())  # the core never sees text
        context, shared_scope = self._model.max_model_len, self._shared_scope(submission.cache_salt)
        builders: list[OutputBuilder] = []
        for token_ids in self._tokenize_all(submission.prompts):
            request = Add(
                request_id=request_id,
                token_ids=token_ids,
                prompt_length=len(token_ids),
                max_length=min(context, len(token_ids) + (params.max_tokens or context)),
                stop_token_ids=stop_token_ids,
                params=for_sampler,
                seed=self._seeds.getrandbits(63) if params.seed is None else params.seed,
                priority=submission.priority,
                arrival_s=submission.arrival_s,
                targets=submission.targets,
                tenant=submission.tenant,
                # Even without caching, a prompt's choices share its KV.
                cache_scope=shared_scope or (secrets.token_bytes() if params.n > 1 else None),
            )
            for number in range(params.n):
                index, seed = len(builders), seed_of_choice(request.seed, number)
                choice = msgspec.structs.replace(request, request_id=request_id + index, seed=seed)
                builders.append(OutputBuilder(choice, index, params.stop, self._tokenizer))
        return builders

    def _shared_scope(self, salt: str | None) -> bytes | None:
        if not self._is_caching:
            return None
        return hashlib.sha256(salt.encode(errors="surrogatepass")).digest() if salt else UNSALTED_SCOPE

    def _tokenize_all(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        tokenized = []
        for place, prompt in enumerate(prompts):
            try:
                tokenized.append(self._tokenize(prompt))
            except InvalidRequestError as error:
                if len(prompts) == 1:
                    raise
                raise InvalidRequestError(f"{error} This is about prompt[{place}].", error.param, error.code) from None
        return tokenized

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
