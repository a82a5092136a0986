"""The metrics that are read off the dispatcher when someone asks."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from headway.engine.config import EngineConfig
from headway.scheduling.sequence import Tenant

if TYPE_CHECKING:
    from headway.engine.dispatcher import Dispatcher

USUAL_PRIORITIES = (-1, 0, 1)  # their series exist from the start
FARTHEST_LABELLED = 10


class Gauges(NamedTuple):
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0


def priority_label(priority: int | None) -> str:
    """Clients choose priorities, so those far out share a label."""
    if priority is None:
        return "none"
    if abs(priority) <= FARTHEST_LABELLED:
        return str(priority)
    return f"<-{FARTHEST_LABELLED}" if priority < 0 else f">{FARTHEST_LABELLED}"


class GaugeCollector(Collector):
    def __init__(self, config: EngineConfig, dispatcher: "Callable[[], Dispatcher | None]") -> None:
        self._config = config
        self._dispatcher = dispatcher

    def collect(self) -> Iterator[GaugeMetricFamily]:
        dispatcher = self._dispatcher()
        now = dispatcher.gauges() if dispatcher else Gauges()
        is_ready = dispatcher and not dispatcher.why_not_ready
        yield self._gauge("vllm:num_requests_running", "Requests that hold a slot.", now.running)
        yield self._gauge("vllm:num_requests_waiting", "Requests without a slot.", now.waiting)
        for name in ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"):
            yield self._gauge(name, "Share of the KV cache in use, from 0 to 1.", now.kv_usage)
        yield self._gauge("headway:ready", "1 while a new request could start.", bool(is_ready))
        yield self._gauge("headway:replicas", "Engines that are up.", len(dispatcher.fleet.links) if dispatcher else 0)
        yield self._lora_info()
        if dispatcher:
            yield self._cache_info(dispatcher.fleet.blocks)
            yield from self._queue_by_priority(dispatcher)

    def _cache_info(self, blocks: int) -> GaugeMetricFamily:
        settings = {
            "block_size": self._config.block_size,
            "num_gpu_blocks": blocks,  # on any device: gateways read this name
            "enable_prefix_caching": self._config.enable_prefix_caching,
        }
        return self._gauge("vllm:cache_config_info", "The KV cache's shape.", 1, **settings)

    def _lora_info(self) -> GaugeMetricFamily:
        """The Kubernetes inference gateway counts its absence as an error."""
        labels = {"max_lora": 0, "running_lora_adapters": "", "waiting_lora_adapters": ""}
        return self._gauge("vllm:lora_requests_info", "As of this time, no adapters are loaded.", time.time(), **labels)

    def _queue_by_priority(self, dispatcher: "Dispatcher") -> Iterator[GaugeMetricFamily]:
        tickets = [(request.ticket, request.running) for request in list(dispatcher.requests.values())]
        priorities = sorted({*USUAL_PRIORITIES, *(ticket.priority for ticket, _ in tickets)})
        worst = {priority_label(priority): priority for priority in priorities}
        running, waiting = Counter(dict.fromkeys(worst, 0)), Counter(dict.fromkeys(worst, 0))
        for ticket, slots in tickets:
            running[label := priority_label(ticket.priority)] += slots
            waiting[label] += ticket.unfinished - slots
        waits = {label: dispatcher.fleet.wait_s(priority, Tenant()) for label, priority in worst.items()}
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
