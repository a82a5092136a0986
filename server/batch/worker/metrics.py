"""The gauges of batches and the store. They name no key, since /metrics needs none."""

from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from headway.api.generation.adapter import ServedModel
from headway.api.openai.stored import BULK_PRIORITY
from headway.engine.observability.metrics import priority_label
from headway.store.batches import pending_lines
from headway.store.paging import StoredRow


class BatchGauges(Collector):
    """Reports what the worker last read, so that a scrape never waits for the database."""

    def __init__(self, model: ServedModel) -> None:
        self.runnable: Sequence[StoredRow] = ()
        self._model = model

    def collect(self) -> Iterator[GaugeMetricFamily]:
        counts = Counter({priority_label(BULK_PRIORITY): 0})
        for batch in self.runnable:
            counts[priority_label(batch.priority)] += pending_lines(batch)
        meaning = "Lines without a result, in all the store's batches for this model."
        pending = GaugeMetricFamily("headway:batch_pending_lines", meaning, labels=["model_name", "priority"])
        for label, count in counts.items():
            pending.add_metric([self._model.name, label], count)
        yield pending
        up = GaugeMetricFamily("headway:store_up", "0 if a call to the store has just failed.", labels=["model_name"])
        up.add_metric([self._model.name], self._model.store.is_up)
        yield up
