"""The results as JSON."""

from dataclasses import asdict
from typing import Any

from headway.bench.arrivals import Traffic
from headway.bench.capacity import Search
from headway.bench.record import Record
from headway.bench.settings import Endpoint
from headway.bench.trial import Trial

Document = dict[str, Any]


def describe_setup(endpoint: Endpoint, model: str, traffic: Traffic) -> Document:
    return {
        "url": endpoint.url,
        "model": model,
        **asdict(endpoint.dialect),
        "timeout_s": endpoint.timeout_s,
        **asdict(traffic),
    }


def describe_search(search: Search) -> Document:
    return {
        "capacity_per_s": search.best.rate if search.best else None,
        "lowest_failed_rate_per_s": search.lowest_failed_rate,
        "precision": search.precision,
        "is_precise": search.is_precise,
        "trials": [describe_trial(trial) for trial in search.trials],
    }


def describe_trial(trial: Trial) -> Document:
    return {
        "rate_per_s": trial.rate,
        "passed": trial.passed,
        "stopped_early": trial.stopped_early,
        "duration_s": trial.duration_s,
        "drain_s": trial.drain_s,
        "client_lag_ms": trial.client_lag_ms,
        "overall": asdict(trial.overall()),
        "classes": {name: asdict(summary) for name, summary in trial.by_class().items()},
        "requests": [_describe_request(record) for record in trial.records],
    }


def _describe_request(record: Record) -> Document:
    return {
        "class": record.request_class.name,
        "arrival_s": record.arrival_s,
        "status": record.status,
        "reason": record.reason,
        "ttft_ms": record.ttft_ms,
        "worst_gap_ms": record.worst_gap_ms,
        "total_ms": record.total_ms,
        "met": record.met,
    }
