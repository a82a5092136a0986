"""The outputs that an engine gives its callers, and a finished request's summary."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from headway.engine.processing.phases import PhaseTimes
from headway.scheduling.sequence import FinishReason
from headway.scheduling.targets import Targets


@dataclass(frozen=True, slots=True, kw_only=True)
class Logprob:
    token_id: int
    token_bytes: bytes  # may be part of a character
    logprob: float
    text_offset: int  # where the token starts in the whole output, in characters
    text_end: int = 0  # where it ends. A token that adds no text ends where it starts
    top: tuple["Logprob", ...] = ()  # the likeliest tokens at this position, best first
    top_logprobs: tuple[tuple[int, float], ...] = ()  # the same as plain ids and logprobs, which cost far less
    rank: int | None = None  # of a prompt's token: 1 if it was the likeliest


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestOutput:
    """One choice's progress. `text`, `token_ids` and `logprobs` hold what is new, and the rest covers it all."""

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
    stop_reason: str | int | None = None  # which of `stop` or `stop_token_ids` ended it
    phases_ms: PhaseTimes | None = None  # the whole request's so far. Only a choice's last output has them
    # Only a choice's first output has these.
    prompt_token_ids: tuple[int, ...] = ()
    prompt_text: str = ""  # with `prompt_logprobs`, whose offsets are into it
    prompt_logprobs: tuple[Logprob, ...] = ()  # for every token but the first, which has nothing before it
    pooled: bytes = b""  # a pooling model's float32 values, in place of a token. Not part of the public API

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
            prompt_token_ids=outputs[0].prompt_token_ids,
            prompt_text=outputs[0].prompt_text,
            prompt_logprobs=outputs[0].prompt_logprobs,
        )


def join_choices(outputs: Iterable[RequestOutput]) -> list[RequestOutput]:
    """A request's outputs as one for each choice, by index."""
    parts: defaultdict[int, list[RequestOutput]] = defaultdict(list)
    for output in outputs:
        parts[output.index].append(output)
    return [RequestOutput.join(parts[index]) for index in sorted(parts)]


@dataclass(frozen=True, kw_only=True)
class RequestSummary:
    """A finished request's counts and times, over all its choices."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    priority: int
    queue_ms: float
    ttft_ms: float
    preemptions: int
    slo_met: bool | None
    finish_reasons: list[str]
    phases_ms: PhaseTimes


class Endings:
    """Sums a request up from each choice's last output, as they come. Each of its prompts has `n` choices."""

    def __init__(self, n: int) -> None:
        self.count = 0
        self._n = n
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = self._preemptions = 0
        self._queue_ms = self._ttft_ms = math.inf
        self._has_missed = False
        self._finish_reasons: set[str] = set()

    def add(self, ending: RequestOutput) -> None:
        self.count += 1
        if ending.index % self._n == 0:
            self._prompt_tokens += ending.prompt_tokens
            self._cached_tokens += ending.cached_tokens
        self._completion_tokens += ending.completion_tokens
        self._preemptions += ending.preemptions
        self._queue_ms, self._ttft_ms = min(self._queue_ms, ending.queue_ms), min(self._ttft_ms, ending.ttft_ms)
        self._has_missed |= not ending.slo_met
        self._finish_reasons.add(str(ending.finish_reason))

    def summary(self, last: RequestOutput, phases_ms: PhaseTimes) -> RequestSummary:
        return RequestSummary(
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            completion_tokens=self._completion_tokens,
            priority=last.priority,
            queue_ms=self._queue_ms,
            ttft_ms=self._ttft_ms,
            preemptions=self._preemptions,
            slo_met=None if last.slo_met is None else not self._has_missed,
            finish_reasons=sorted(self._finish_reasons),
            phases_ms=phases_ms,
        )


class Stopwatch:
    """Times a choice's outputs as they are handed to the caller."""

    def __init__(self, arrival_s: float, targets: Targets) -> None:
        self._targets = targets
        self._last_s = arrival_s
        self._ttft_ms: float | None = None
        self._slo_met = True if targets.any else None

    @property
    def has_missed(self) -> bool:
        return self._slo_met is False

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
