"""Traces: a span for each request, under its caller's, with one inside it for each of its phases."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from headway.engine.frontend.request_state import Observer, RequestState, Status
from headway.engine.processing.phases import Phase, PhaseTimes, Stretch
from headway.engine.processing.submission import TRACE_HEADERS

MAX_HEADER_CHARACTERS = 2048  # a longer one is ignored. W3C's Trace Context asks for 512
MAX_LABEL_CHARACTERS = 200

Attributes = dict[str, str | float | Sequence[str]]


class RequestTrace(NamedTuple):
    """All that an ended request's spans are made of."""

    headers: Mapping[str, str]  # the caller's trace context
    stretches: Sequence[Stretch]
    attributes: Attributes
    is_error: bool
    epoch_s: float  # turns the stretches' times into times of day


class Sender(Protocol):
    """Takes traces to a collector. `put` never blocks."""

    def put(self, request: RequestTrace) -> None: ...

    def close(self) -> None: ...


class Tracing(Observer):
    """Hands each request to a `Sender` when its time has ended. Until then, tracing costs it nothing."""

    def __init__(self, sender: Sender, model_name: str) -> None:
        self._sender = sender
        self._model_name = model_name
        self._unread: dict[int, RequestState] = {}  # finished, but their readers haven't taken it all

    def on_status(self, request: RequestState) -> None:
        if request.status is Status.FINISHED:
            self._unread[request.id] = request
        elif not request.is_open:
            self._send(request)

    def on_release(self, request: RequestState) -> None:
        if self._unread.pop(request.id, None):
            self._send(request)

    async def close(self) -> None:
        """Sends what is left. A collector that doesn't answer is given a few seconds."""
        for request in list(self._unread.values()):
            self.on_release(request)
        await asyncio.to_thread(self._sender.close)

    def _send(self, request: RequestState) -> None:
        now_s, given = time.monotonic(), request.submission.trace_headers
        headers = {name: given[name] for name in TRACE_HEADERS if 0 < len(given.get(name, "")) <= MAX_HEADER_CHARACTERS}
        stretches = request.clock.stretches(now_s) or [Stretch(Phase.QUEUED, request.arrival_s, request.arrival_s)]
        attributes = self._attributes_of(request) | _latencies(request.clock.times(now_s))
        is_error = request.status in (Status.REFUSED, Status.FAILED)
        self._sender.put(RequestTrace(headers, stretches, attributes, is_error, time.time() - now_s))

    def _attributes_of(self, request: RequestState) -> Attributes:
        """Those under `gen_ai` have vLLM's names. An error's message is left out, since it may quote the prompt."""
        submission, params = request.submission, request.submission.params
        facts: dict[str, Any] = {
            "gen_ai.request.id": submission.name or str(request.id),
            "gen_ai.response.model": self._model_name,
            "headway.request_id": submission.label and ascii(submission.label[:MAX_LABEL_CHARACTERS])[1:-1],
            "headway.priority": request.priority,
            "headway.outcome": request.status.value,
            "error.type": request.error and (getattr(request.error, "code", None) or type(request.error).__name__),
        }
        if submission.samples:
            facts |= {
                "gen_ai.request.max_tokens": params.max_tokens and min(params.max_tokens, 2**63 - 1),
                "gen_ai.request.n": params.n,
                "gen_ai.request.temperature": params.temperature,
                "gen_ai.request.top_p": params.top_p,
            }
        if summary := request.summary:
            facts |= {
                "gen_ai.usage.prompt_tokens": summary.prompt_tokens,
                "gen_ai.usage.completion_tokens": summary.completion_tokens,
                "gen_ai.response.finish_reasons": summary.finish_reasons,
                "gen_ai.latency.time_to_first_token": summary.ttft_ms / 1000,
                "headway.cached_tokens": summary.cached_tokens,
                "headway.preemptions": summary.preemptions,
                "headway.slo_met": summary.slo_met,
            }
        return {name: fact for name, fact in facts.items() if fact is not None}


def _latencies(times: PhaseTimes) -> Attributes:
    return {
        "gen_ai.latency.e2e": times.total / 1000,
        "gen_ai.latency.time_in_queue": times.queued / 1000,
        "gen_ai.latency.time_in_model_prefill": times.prompt / 1000,
        "gen_ai.latency.time_in_model_decode": times.generating / 1000,
        "gen_ai.latency.time_in_model_inference": (times.prompt + times.generating) / 1000,
        "headway.latency.time_preempted": times.preempted / 1000,
        "headway.latency.time_paced": times.paced / 1000,
    }
