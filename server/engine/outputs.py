"""What callers get back, and how it is made from the core's tokens."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import msgspec

from headway.engine.detokenizer import Detokenizer, StopScanner
from headway.engine.messages import Add, NewToken
from headway.engine.tokenizer import Tokenizer
from headway.sampling.sampler import Sample
from headway.scheduling.sequence import FinishReason
from headway.scheduling.targets import Targets


@dataclass(frozen=True, slots=True, kw_only=True)
class Logprob:
    token_id: int
    token_bytes: bytes  # may be part of a character
    logprob: float
    text_offset: int  # where the token starts in the whole output, in characters
    top: tuple["Logprob", ...] = ()  # the likeliest tokens at this position, best first


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestOutput:
    """`text`, `token_ids` and `logprobs` hold what is new since the last output. The rest covers the whole choice."""

    request_id: int
    index: int = 0  # which of the request's choices this is
    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[Logprob, ...]
    finish_reason: FinishReason | None
    prompt_tokens: int
    cached_tokens: int = 0  # of the prompt's, those whose KV was there already
    completion_tokens: int
    priority: int
    queue_ms: float
    preemptions: int
    ttft_ms: float = 0.0
    slo_met: bool | None = None  # so far; None without a target

    @staticmethod
    def join(outputs: Sequence["RequestOutput"]) -> "RequestOutput":
        """One choice's outputs as one."""
        if any(output.index != outputs[0].index for output in outputs):
            raise ValueError("These outputs are of several choices. Group them by their index first.")
        return replace(
            outputs[-1],
            text="".join(output.text for output in outputs),
            token_ids=tuple(token_id for output in outputs for token_id in output.token_ids),
            logprobs=tuple(logprob for output in outputs for logprob in output.logprobs),
        )


def join_choices(outputs: Iterable[RequestOutput]) -> list[RequestOutput]:
    """A request's outputs as one for each choice, by index."""
    parts: defaultdict[int, list[RequestOutput]] = defaultdict(list)
    for output in outputs:
        parts[output.index].append(output)
    return [RequestOutput.join(parts[index]) for index in sorted(parts)]


class Stopwatch:
    """Times a choice's outputs as they are handed to the caller."""

    def __init__(self, arrival_s: float, targets: Targets) -> None:
        self._targets = targets
        self._last_s = arrival_s
        self._ttft_ms: float | None = None
        self._slo_met = True if targets.any else None

    def stamp(self, output: RequestOutput, now_s: float) -> RequestOutput:
        waited_s, self._last_s = now_s - self._last_s, now_s
        if waited_s > (self._targets.first_token_s if self._ttft_ms is None else self._targets.gap_s):
            self._slo_met = False
        if self._ttft_ms is None:
            self._ttft_ms = 1000 * waited_s
        # Nobody has seen the output yet, and a copy would cost more than it took to make it.
        object.__setattr__(output, "ttft_ms", self._ttft_ms)
        object.__setattr__(output, "slo_met", self._slo_met)
        return output


class OutputBuilder:
    """Follows one choice, token by token. A stop string finishes it here, and the caller then aborts it."""

    def __init__(self, request: Add, index: int, stops: Sequence[str], tokenizer: Tokenizer) -> None:
        self.request = request
        self.index = index
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, request.token_ids)
        self._scanner = StopScanner(stops)
        self._token_ids: list[int] = []
        self._characters = 0
        self._cached_tokens = 0

    @property
    def is_first_of_its_prompt(self) -> bool:
        """A prompt is computed and counted once, however many choices it has."""
        return self.index % self.request.params.n == 0

    @property
    def completion_tokens(self) -> int:
        return len(self._token_ids)

    @property
    def tokens_left(self) -> int:
        return self.request.max_length - self.request.prompt_length - self.completion_tokens

    def reprioritise(self, priority: int) -> None:
        self.request = msgspec.structs.replace(self.request, priority=priority)

    def remainder(self) -> Add:
        """The request with its output so far, for a core that has lost it."""
        return msgspec.structs.replace(self.request, token_ids=self.request.token_ids + self._token_ids)

    def advance(self, token: NewToken) -> RequestOutput:
        if not self._token_ids:
            self._cached_tokens = token.cached_tokens
        self._token_ids.append(token.sample.token_id)
        logprobs = self._logprobs(token.sample)
        text = self._text(token)
        return RequestOutput(
            request_id=token.request_id - self.index,
            index=self.index,
            text=text,
            token_ids=(token.sample.token_id,),
            logprobs=logprobs,
            finish_reason="stop" if self._scanner.found else token.finish_reason,
            prompt_tokens=self.request.prompt_length,
            cached_tokens=self._cached_tokens,
            completion_tokens=self.completion_tokens,
            priority=self.request.priority,
            queue_ms=1000 * (token.first_scheduled_s - self.request.arrival_s),
            preemptions=token.preemptions,
        )

    def _text(self, token: NewToken) -> str:
        text = "" if token.finish_reason == "stop" else self._detokenizer.add(token.sample.token_id)
        self._characters += len(text)
        if token.finish_reason:
            return self._scanner.add(text + self._detokenizer.flush()) + self._scanner.flush()
        return self._scanner.add(text)

    def _logprobs(self, sample: Sample) -> tuple[Logprob, ...]:
        if sample.logprob is None:
            return ()
        top = tuple(self._logprob(token_id, logprob) for token_id, logprob in sample.top_logprobs)
        return (self._logprob(sample.token_id, sample.logprob, top),)

    def _logprob(self, token_id: int, logprob: float, top: tuple[Logprob, ...] = ()) -> Logprob:
        spelling = self._tokenizer.token_bytes(token_id)
        return Logprob(token_id=token_id, token_bytes=spelling, logprob=logprob, text_offset=self._characters, top=top)
