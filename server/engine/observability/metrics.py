"""Prometheus metrics: under vLLM's names so that existing dashboards read them, and under our own by priority."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from headway.engine.config import EngineConfig
from headway.engine.frontend.request_manager import EngineLoad, RequestManager
from headway.engine.frontend.request_state import Observer, RequestState, SequenceState
from headway.engine.processing.outputs import RequestOutput
from headway.errors import OverloadedError
from headway.scheduling.plan import Preemption
from headway.scheduling.scheduler import Load
from headway.scheduling.sequence import Tenant

USUAL_PRIORITIES = (-1, 0, 1)  # their series exist from the start
FARTHEST_LABELLED = 10
SECONDS = (0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 2.5, 5, 10, 20, 40, 80, 160, 640, 2560)

# The bounds in vLLM's v1/metrics/buckets.py. Queries name single buckets, and add them up over servers of both kinds.
VLLM_REQUEST_S = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
VLLM_FIRST_TOKEN_S = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
VLLM_GAP_S = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
VLLM_STEP_TOKENS = (1, *(2**power for power in range(3, 15)))
VLLM_REQUEST_TOKENS = tuple(digit * 10**power for power in range(10) for digit in (1, 2, 5))  # up to the context


class Metrics(Observer):
    """The counters and histograms. Each choice or input counts as a request, but a prompt only once."""

    def __init__(self, config: EngineConfig, manager: Callable[[], RequestManager | None]) -> None:
        self._config = config
        self.registry = CollectorRegistry()
        self.registry.register(GaugeCollector(config, manager))
        self._add_vllm_series()
        self._add_own_series()

    def add_length_series(self, max_model_len: int) -> None:
        """Adds the histograms of lengths. Their buckets end at the context, so they wait for the model to load."""
        buckets = tuple(bound for bound in VLLM_REQUEST_TOKENS if bound <= max_model_len)
        self._prompt_lengths, *self._output_lengths = (
            self._histograms(f"vllm:request_{name}_tokens", f"A finished request's {kind} tokens.", buckets=buckets)()
            for name, kind in (("prompt", "prompt"), ("generation", "output"), ("max_num_generation", "output"))
        )

    def _add_vllm_series(self) -> None:
        def counter(name: str, meaning: str) -> Counter:
            return self._counters(f"vllm:{name}", meaning)()

        def histogram(name: str, meaning: str, buckets: tuple[float, ...] = VLLM_REQUEST_S) -> Histogram:
            return self._histograms(f"vllm:{name}", meaning, buckets=buckets)()

        self._preemptions = counter("num_preemptions", "Times that a request lost its slot or its KV.")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens, counted at a request's first output.")
        self._cache_queries = counter("prefix_cache_queries", "Prompt tokens that were looked up in the prefix cache.")
        self._cache_hits = counter("prefix_cache_hits", "Prompt tokens that were found in the prefix cache.")
        self._generation_tokens = counter("generation_tokens", "Tokens generated.")
        self._drafted = counter("spec_decode_num_draft_tokens", "Tokens that were drafted and checked.")
        self._accepted = counter("spec_decode_num_accepted_tokens", "Drafted tokens that were right.")
        self._first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", VLLM_FIRST_TOKEN_S
        )
        self._gaps = [
            histogram(name, "Between two tokens of a request.", VLLM_GAP_S)
            for name in ("inter_token_latency_seconds", "time_per_output_token_seconds")
        ]
        self._mean_gap = histogram(
            "request_time_per_output_token_seconds", "A request's mean gap between tokens.", VLLM_GAP_S
        )
        self._queue = histogram("request_queue_time_seconds", "From arrival to a request's first step.")
        self._prefill = histogram("request_prefill_time_seconds", "From a request's first step to its first token.")
        self._decode = histogram("request_decode_time_seconds", "From a request's first token to its last.")
        self._inference = histogram("request_inference_time_seconds", "From a request's first step to its last token.")
        self._end_to_end = histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self._step_sizes = histogram("iteration_tokens_total", "Tokens in a step.", VLLM_STEP_TOKENS)
        self._finished = self._counters("vllm:request_success", "Requests that ran to their end.", "finished_reason")
        for reason in ("stop", "length"):
            self._finished(reason)

    def _add_own_series(self) -> None:
        def counters(name: str, meaning: str, *labels: str) -> Callable[..., Counter]:
            return self._counters(f"headway:{name}", meaning, "priority", *labels)

        def histograms(name: str, meaning: str) -> Callable[..., Histogram]:
            return self._histograms(f"headway:{name}", meaning, "priority")

        self._restarts = self._counters("headway:engine_restarts", "Times that the engine process came back.")()
        self._first_token_by = histograms("time_to_first_token_seconds", "From arrival to the first token.")
        self._gaps_by = histograms("inter_token_latency_seconds", "Between two tokens of a request.")
        self._tokens_by = counters("generation_tokens", "Tokens generated.")
        self._recomputed_by = counters("recomputed_tokens", "Tokens computed again after a preemption or a crash.")
        self._targets_by = counters("targets", "Requests with latency targets, by whether they met them.", "result")
        self._preemptions_by = counters("preemptions", "Preemptions, by what the victim lost.", "kind")
        self._refusals_by = counters("refusals", "Requests that got an error instead of an answer.", "reason")
        # A rate misses the first count of a series that didn't begin at 0.
        for label in map(priority_label, USUAL_PRIORITIES):
            for series in (self._first_token_by, self._gaps_by, self._tokens_by, self._recomputed_by):
                series(label)
            for series, values in (
                (self._targets_by, ("met", "missed")),
                (self._preemptions_by, ("slot", "swap", "recompute")),
                (self._refusals_by, ("queue_full", "queue_timeout", "engine_crashed")),
            ):
                for value in values:
                    series(label, value)

    def on_restart(self) -> None:
        self._restarts.inc()

    def on_step(self, tokens: int, before: Load, after: Load) -> None:
        if tokens:
            self._step_sizes.observe(tokens)
        if after.preemptions > before.preemptions:
            self._preemptions.inc(after.preemptions - before.preemptions)
        if after.drafted > before.drafted:
            self._drafted.inc(after.drafted - before.drafted)
            self._accepted.inc(after.accepted - before.accepted)

    def on_preemption(self, request: RequestState, kind: Preemption) -> None:
        self._preemptions_by(priority_label(request.priority), kind).inc()

    def on_recompute(self, request: RequestState, tokens: int) -> None:
        self._recomputed_by(priority_label(request.priority)).inc(tokens)

    def on_release(self, request: RequestState) -> None:
        if (met := request.stream.has_met_targets(time.monotonic())) is not None:
            self._targets_by(priority_label(request.priority), "met" if met else "missed").inc()

    def on_status(self, request: RequestState) -> None:
        if isinstance(request.error, OverloadedError):
            self.count_refusal(request.priority, request.error.code)

    def count_refusal(self, priority: int | None, reason: str) -> None:
        self._refusals_by(priority_label(priority), reason).inc()

    def on_token(self, sequence: SequenceState, output: RequestOutput, now_s: float) -> None:
        label, age_s = priority_label(output.priority), now_s - sequence.request.arrival_s
        if output.token_ids:
            self._generation_tokens.inc()
            self._tokens_by(label).inc()
        if output.completion_tokens <= 1:
            self._record_beginning(sequence, output, age_s)
        else:
            for histogram in (*self._gaps, self._gaps_by(label)):
                histogram.observe(now_s - sequence.last_token_s)
        if output.finish_reason:
            self._record_ending(output, age_s, decode_s=now_s - sequence.first_token_s)

    def _record_beginning(self, sequence: SequenceState, output: RequestOutput, age_s: float) -> None:
        self._queue.observe(output.queue_ms / 1000)
        self._prefill.observe(age_s - output.queue_ms / 1000)
        self._first_token.observe(age_s)
        self._first_token_by(priority_label(output.priority)).observe(age_s)
        if sequence.processor.is_first_of_its_prompt:
            self._prompt_tokens.inc(output.prompt_tokens)
            if self._config.enable_prefix_caching:
                self._cache_queries.inc(output.prompt_tokens)
                self._cache_hits.inc(output.cached_tokens)

    def _record_ending(self, output: RequestOutput, age_s: float, decode_s: float) -> None:
        self._finished(output.finish_reason).inc()
        self._end_to_end.observe(age_s)
        self._inference.observe(age_s - output.queue_ms / 1000)
        self._prompt_lengths.observe(output.prompt_tokens)
        if output.completion_tokens:
            self._decode.observe(decode_s)
            for histogram in self._output_lengths:
                histogram.observe(output.completion_tokens)
        if output.completion_tokens > 1:
            self._mean_gap.observe(decode_s / (output.completion_tokens - 1))

    def _counters(self, name: str, meaning: str, *labels: str) -> Callable[..., Counter]:
        """Registers a counter, and returns a function from the labels' values to their series."""
        family = Counter(name, meaning, ["model_name", *labels], registry=self.registry)
        return cache(partial(family.labels, self._config.model_name))

    def _histograms(
        self, name: str, meaning: str, *labels: str, buckets: tuple[float, ...] = SECONDS
    ) -> Callable[..., Histogram]:
        family = Histogram(name, meaning, ["model_name", *labels], registry=self.registry, buckets=buckets)
        return cache(partial(family.labels, self._config.model_name))


class GaugeCollector(Collector):
    """The gauges, which are read off the `RequestManager` at each scrape."""

    def __init__(self, config: EngineConfig, manager: Callable[[], RequestManager | None]) -> None:
        self._config = config
        self._manager = manager

    def collect(self) -> Iterator[GaugeMetricFamily]:
        manager = self._manager()
        now = manager.load() if manager else EngineLoad()
        is_ready = manager and now.replicas and not manager.unavailable
        yield self._gauge("vllm:num_requests_running", "Requests that hold a slot.", now.running)
        yield self._gauge("vllm:num_requests_waiting", "Requests without a slot.", now.waiting)
        for name in ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"):
            yield self._gauge(name, "Share of the KV cache in use, from 0 to 1.", now.kv_usage)
        yield self._gauge("headway:ready", "1 while a new request could start.", bool(is_ready))
        yield self._gauge("headway:replicas", "Engines that are up.", now.replicas)
        yield self._lora_info(manager.requests.values() if manager else ())
        if manager:
            yield self._cache_info(now.blocks)
            yield from self._queue_by_priority(manager)

    def _cache_info(self, blocks: int) -> GaugeMetricFamily:
        settings = {
            "block_size": self._config.block_size,
            "num_gpu_blocks": blocks,  # on any device: gateways read this name
            "enable_prefix_caching": self._config.enable_prefix_caching,
        }
        return self._gauge("vllm:cache_config_info", "The KV cache's shape.", 1, **settings)

    def _lora_info(self, requests: Iterable[RequestState]) -> GaugeMetricFamily:
        """The Kubernetes inference gateway counts its absence as an error."""
        in_use = [(each.submission.lora.name, each.running) for each in requests if each.submission.lora]
        labels = {
            "max_lora": self._config.max_loras * self._config.enable_lora,
            "running_lora_adapters": ",".join(sorted({name for name, running in in_use if running})),
            "waiting_lora_adapters": ",".join(sorted({name for name, running in in_use if not running})),
        }
        return self._gauge("vllm:lora_requests_info", "The adapters in use, as of this time.", time.time(), **labels)

    def _queue_by_priority(self, manager: RequestManager) -> Iterator[GaugeMetricFamily]:
        requests = list(manager.requests.values())
        priorities = sorted({*USUAL_PRIORITIES, *(request.priority for request in requests)})
        worst = {priority_label(priority): priority for priority in priorities}
        running, waiting = dict.fromkeys(worst, 0), dict.fromkeys(worst, 0)
        for request in requests:
            running[label := priority_label(request.priority)] += request.running
            waiting[label] += request.unfinished - request.running
        waits = {label: manager.pool.wait_s(priority, Tenant()) for label, priority in worst.items()}
        yield self._by_priority("headway:num_requests_running", "Requests that hold a slot.", running)
        yield self._by_priority("headway:num_requests_waiting", "Requests without a slot.", waiting)
        yield self._by_priority("headway:expected_wait_seconds", "How long a new request would wait.", waits)

    def _gauge(self, name: str, meaning: str, value: float, **labels: object) -> GaugeMetricFamily:
        family = GaugeMetricFamily(name, meaning, labels=["model_name", *labels])
        family.add_metric([self._config.model_name, *map(str, labels.values())], value)
        return family

    def _by_priority(self, name: str, meaning: str, values: Mapping[str, float]) -> GaugeMetricFamily:
        family = GaugeMetricFamily(name, meaning, labels=["model_name", "priority"])
        for label, value in values.items():
            family.add_metric([self._config.model_name, label], value)
        return family


def priority_label(priority: int | None) -> str:
    """Clients choose priorities, so those far out share a label."""
    if priority is None:
        return "none"
    if abs(priority) <= FARTHEST_LABELLED:
        return str(priority)
    return f"<-{FARTHEST_LABELLED}" if priority < 0 else f">{FARTHEST_LABELLED}"
