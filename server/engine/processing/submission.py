"""A request as it arrives, before any tokenizing."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from headway.engine.config import SchedulingPolicy
from headway.engine.images.sources import ImageInput, images_in
from headway.engine.processing.chat_template import Chat
from headway.engine.processing.detokenizer import Preamble
from headway.engine.processing.loras import Lora
from headway.errors import InvalidRequestError
from headway.priority_executor import INLINE_SIZE
from headway.sampling.grammar import Grammar
from headway.sampling.params import SamplingParams, check_integer
from headway.scheduling.sequence import Tenant
from headway.scheduling.targets import Targets
from headway.sizes import json_size

MAX_CHOICES = 1024
MAX_LISTED_TOKENS = 2**22  # each choice takes its own copy to the engine
CHARACTERS_PER_CHOICE = 50  # setting one up takes about as long as tokenizing so many
IMAGE_BYTES_PER_CHARACTER = 32  # checking so many takes about as long as tokenizing one
TRACE_HEADERS = ("traceparent", "tracestate")  # those of W3C's Trace Context

Prompt = str | Sequence[int] | Chat


class Abridgements(NamedTuple):
    """Ever shorter versions of a chat, for one that is too long."""

    steps: int
    chat_after: Callable[[int], Chat]  # so many steps: from 0 for the whole chat up to `steps`


@dataclass(frozen=True, slots=True)
class Submission:
    """A request for an engine. Each of its prompts gets `params.n` choices, which are sequences to the core."""

    prompts: Sequence[Prompt]
    params: SamplingParams
    priority: int  # at its arrival. `RequestState` has the one that applies now
    targets: Targets
    tenant: Tenant = Tenant()
    name: str = ""  # the id in its reply
    label: str | None = None  # the client's X-Request-Id
    trace_headers: Mapping[str, str] = field(default_factory=dict)
    cache_owner: str = ""  # requests share cached prefixes only if this and their salts are equal
    cache_salt: str | None = None
    lora: Lora | None = None
    add_special_tokens: bool | None = None  # None adds them to text, but not to a chat, whose template writes its own
    echo: bool = False  # the first outputs have the prompt's text
    spells_top: bool = True  # if not, `Logprob.top` stays empty, and `top_logprobs` alone has the alternatives
    markers: frozenset[int] = frozenset()  # special tokens that stay in the text, for a parser
    end_token_ids: frozenset[int] = frozenset()  # they end a chat's answer, as the model's own EOS tokens do
    abridgements: Abridgements | None = None  # of its one prompt
    preamble_after: Callable[[Sequence[int]], Preamble] | None = None  # a new one for each choice of a prompt's tokens
    # Gives the grammar that follows a prompt's tokens, in place of `params.structured_outputs`.
    grammar_after: Callable[[Sequence[int]], Grammar] | None = None
    grammar_param: str = "structured_outputs"  # the field to blame for a bad grammar
    # If it offers tools: the choices that have ended in calls. Whoever parses the answers adds them, before leaving.
    calling_choices: Collection[int] | None = None
    arrival_s: float = field(default_factory=time.monotonic)

    choices_in_a_message: ClassVar[int] = MAX_CHOICES  # to the engine. What they share may be long, and goes with each
    samples: ClassVar[bool] = True  # whether its `params` mean anything

    def __post_init__(self) -> None:
        if not isinstance(self.cache_salt, str | None):
            raise InvalidRequestError(f"cache_salt must be a string, not {self.cache_salt!r:.80}.", "cache_salt")
        headers = self.trace_headers
        if not (isinstance(headers, Mapping) and all(isinstance(headers.get(name, ""), str) for name in TRACE_HEADERS)):
            raise InvalidRequestError("trace_headers must map the names of headers to strings.", "trace_headers")
        if len(self.prompts) * self.params.n > MAX_CHOICES:
            raise InvalidRequestError(
                f"A request may have at most {MAX_CHOICES} choices, but {len(self.prompts)} prompts with "
                f"n = {self.params.n} make {self.choices}.",
                "prompt",
            )
        if self.choices * self._listed_tokens > MAX_LISTED_TOKENS:
            raise InvalidRequestError(
                f"logit_bias and stop_token_ids may have at most {MAX_LISTED_TOKENS} entries over all choices, but "
                f"have {self._listed_tokens} for each of {self.choices}.",
                "logit_bias" if self.params.logit_bias else "stop_token_ids",
            )

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.params.n

    @property
    def lora_id(self) -> int:
        return self.lora.weights.id if self.lora else 0

    @property
    def is_guided(self) -> bool:
        return bool(self.grammar_after or self.params.structured_outputs)

    @property
    def size(self) -> int:
        """Roughly how much work it is to prepare, in characters to tokenize."""
        texts = (*self.params.stop[: INLINE_SIZE + 1], self.cache_salt or "")
        others = sum(map(len, texts)) + self._listed_tokens + CHARACTERS_PER_CHOICE * (self.choices - 1)
        return sum(map(prompt_size, self.prompts)) + others

    @property
    def choices_param(self) -> str:
        """The field to blame if it has too many choices."""
        return "n" if self.params.n > 1 else "prompt"

    @property
    def image_bytes(self) -> int:
        return sum(image.size_bytes for prompt in self.prompts for image in _images_of(prompt))

    @property
    def _listed_tokens(self) -> int:
        return len(self.params.logit_bias) + len(self.params.stop_token_ids)


def prompt_size(prompt: Prompt) -> int:
    """A chat is measured only as far as it takes to know that it belongs on a thread."""
    if images := _images_of(prompt):  # a small file may have many pixels, so any image belongs there
        return INLINE_SIZE + 1 + sum(image.size_bytes for image in images) // IMAGE_BYTES_PER_CHARACTER
    if isinstance(prompt, Chat):
        return json_size([prompt.messages, prompt.tools, prompt.template_kwargs], up_to=INLINE_SIZE)
    return len(prompt) if isinstance(prompt, Sequence) else 0


def _images_of(prompt: Prompt) -> list[ImageInput]:
    return images_in(prompt.messages) if isinstance(prompt, Chat) else []


def check_priority(priority: int, policy: SchedulingPolicy) -> None:
    check_integer("priority", priority, -(2**31), 2**31 - 1)
    if priority != 0 and policy == "fcfs":
        raise InvalidRequestError(
            f"priority must be 0, not {priority}: the server runs with --scheduling-policy fcfs.", "priority"
        )
