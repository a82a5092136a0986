"""Prometheus metrics, under vLLM's names so that existing dashboards read them."""

from collections.abc import Callable
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from headway.engine.outputs import RequestOutput
from headway.scheduling.scheduler import Load

SECONDS = (0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 2.5, 5, 10, 20, 40, 80, 160, 640, 2560)


class Gauges(NamedTuple):
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0


class Metrics:
    """Each choice counts as a request, since it takes a slot. Their prompt counts once."""

    def __init__(self, model_name: str, gauges: Callable[[], Gauges], *, prefix_caching: bool) -> None:
        self._prefix_caching = prefix_caching
        self.registry = registry = CollectorRegistry()

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(f"vllm:{name}", meaning, ["model_name"], registry=registry).labels(model_name).set_function(read)

        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"vllm:{name}", meaning, ["model_name"], registry=registry).labels(model_name)

        def histogram(name: str, meaning: str) -> Histogram:
            family = Histogram(f"vllm:{name}", meaning, ["model_name"], registry=registry, buckets=SECONDS)
            return family.labels(model_name)

        gauge("num_requests_running", "Requests that hold a slot.", lambda: gauges().running)
        gauge("num_requests_waiting", "Requests without a slot.", lambda: gauges().waiting)
        gauge("kv_cache_usage_perc", "Share of the KV cache in use, from 0 to 1.", lambda: gauges().kv_usage)
        self._preemptions = counter("num_preemptions", "Times that a request lost its slot or its KV.")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens, counted at a request's first output.")
        self._cache_queries = counter("prefix_cache_queries", "Prompt tokens that were looked up in the prefix cache.")
        self._cache_hits = counter("prefix_cache_hits", "Prompt tokens that were found in the prefix cache.")
        self._generation_tokens = counter("generation_tokens", "Tokens generated.")
        self._drafted = counter("spec_decode_num_draft_tokens", "Tokens that were drafted and checked.")
        self._accepted = counter("spec_decode_num_accepted_tokens", "Drafted tokens that were right.")
        self._first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._inter_token = histogram("inter_token_latency_seconds", "Between two tokens of a request.")
        self._queue = histogram("request_queue_time_seconds", "From arrival to a request's first step.")
        self._end_to_end = histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        labels = ["model_name", "finished_reason"]
        finished = Counter("vllm:request_success", "Requests that ran to their end.", labels, registry=registry)
        self._finished = {reason: finished.labels(model_name, reason) for reason in ("stop", "length")}

    def record_step(self, before: Load, after: Load) -> None:
        if after.preemptions > before.preemptions:
            self._preemptions.inc(after.preemptions - before.preemptions)
        if after.drafted > before.drafted:
            self._drafted.inc(after.drafted - before.drafted)
            self._accepted.inc(after.accepted - before.accepted)

    def record_prompt(self, output: RequestOutput) -> None:
        self._prompt_tokens.inc(output.prompt_tokens)
        if self._prefix_caching:
            self._cache_queries.inc(output.prompt_tokens)
            self._cache_hits.inc(output.cached_tokens)

    def record_token(self, output: RequestOutput, *, gap_s: float, age_s: float) -> None:
        self._generation_tokens.inc()
        if output.completion_tokens <= 1:
            self._queue.observe(output.queue_ms / 1000)
            self._first_token.observe(age_s)
        else:
            self._inter_token.observe(gap_s)
        if output.finish_reason:
            self._end_to_end.observe(age_s)
            self._finished[output.finish_reason].inc()
