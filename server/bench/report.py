"""Reports results: the progress bar, tables and warnings on the terminal, and the document for `--json`."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from headway.bench.backlog import MAX_GROWTH
from headway.bench.record import BenchRecord, BenchSummary
from headway.bench.settings import Endpoint, Traffic
from headway.bench.trial import REQUIRED_PERCENT, Search, Trial, TrialProgress

TOLERATED_LAG_MS = 20
REDRAW_INTERVAL_S = 1
MAX_REASONS = 5
HEADINGS = (
    *("sent", "completed", "refused", "failed"),
    *("TTFT\np50 ms", "TTFT\np90 ms", "TTFT\np99 ms", "worst\ngap ms", "met", "goodput\nreq/s"),
)

Document = dict[str, Any]


@contextmanager
def progress_bar(rate: float) -> Iterator[Callable[[TrialProgress], None]]:
    console = Console(stderr=True)
    columns = (TextColumn(f"{rate:.4g} req/s"), BarColumn(), MofNCompleteColumn(), "{task.description}")
    # Drawn seldom and without a thread, because drawing delays the reading of tokens.
    with Progress(
        *columns,
        TimeElapsedColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    ) as display:
        bar, drawn_s = display.add_task("", total=None), 0.0

        def show(progress: TrialProgress) -> None:
            nonlocal drawn_s
            if time.monotonic() - drawn_s >= REDRAW_INTERVAL_S:
                drawn_s = time.monotonic()
                counts = f"{progress.sent - progress.ended} open, {progress.missed} missed"
                display.update(bar, total=progress.planned, completed=progress.ended, description=counts, refresh=True)

        yield show


def print_trial_line(trial: Trial) -> None:
    overall = trial.overall()
    shares = ", ".join(f"{name} {_percent(summary.met_share)}" for name, summary in trial.by_class().items())
    ending = "stopped early" if trial.drain_s is None else f"drained in {trial.drain_s:.1f} s"
    met = f"{overall.met} of {overall.met + overall.missed} met targets"
    typer.echo(f"{trial.rate:.4g} req/s: {_verdict(trial)}, {met} ({shares}), {ending}")
    if trial.client_lag_ms > TOLERATED_LAG_MS:
        warn(f"The client fell up to {trial.client_lag_ms:.0f} ms behind, which counts against the server.")


def print_table(trial: Trial) -> None:
    table = Table("class", box=box.SIMPLE, padding=(0, 0, 0, 1), show_edge=False)
    for heading in HEADINGS:
        table.add_column(heading, justify="right")
    for name, summary in trial.by_class().items():
        table.add_row(Text(name), *_cells(summary))
    table.add_section()
    table.add_row("overall", *_cells(trial.overall()))
    # Wider than any table, so that a narrow terminal or a pipe never costs digits.
    Console(width=1000).print("", table, "")
    _print_reasons(trial)
    typer.echo(f"Backlog: {_backlog(trial)}.")


def print_capacity(search: Search) -> None:
    best, failed_rate = search.best, search.lowest_failed_rate
    why = next((_why(trial) for trial in search.trials if trial.rate == failed_rate), "")
    if best is None:
        print_table(search.trials[-1])
        typer.echo(f"No capacity found: even at {failed_rate:.4g} req/s, {why}.")
        return
    print_table(best)
    if failed_rate is None:
        typer.echo(f"Capacity: at least {best.rate:.4g} req/s. No rate failed, so raise --rate or --max-trials.")
        return
    typer.echo(f"At {failed_rate:.4g} req/s, {why}.")
    typer.echo(f"Capacity: {best.rate:.4g} req/s ({failed_rate:.4g} failed).")
    if not search.is_precise:
        warn("The search reached --max-trials before --precision.")


def warn(message: str) -> None:
    typer.echo(f"Warning: {message}", err=True)


def _verdict(trial: Trial) -> str:
    return "pass" if trial.passed else f"fail ({_why(trial)})"


def _why(trial: Trial) -> str:
    words = {"targets": f"under {REQUIRED_PERCENT}% met their targets", "backlog": f"the backlog {_backlog(trial)}"}
    return " and ".join(words[failure] for failure in trial.failures)


def _backlog(trial: Trial) -> str:
    growth = trial.backlog_growth
    if "backlog" not in trial.failures:
        return "not measured" if growth is None else "steady"
    return f"grew by {growth:.0%} of the load" if growth is not None and growth > MAX_GROWTH else "ran away"


def _print_reasons(trial: Trial) -> None:
    reasons = Counter((record.status, record.reason) for record in trial.records if record.reason)
    for (status, reason), count in reasons.most_common(MAX_REASONS):
        typer.echo(f"{count} {status}: {reason}")


def _cells(summary: BenchSummary) -> list[str]:
    counts = (summary.sent, summary.completed, summary.refused, summary.failed)
    times_ms = (summary.ttft_p50_ms, summary.ttft_p90_ms, summary.ttft_p99_ms, summary.worst_gap_ms)
    return [
        *(str(count) for count in counts),
        *("-" if time_ms is None else f"{time_ms:.0f}" for time_ms in times_ms),
        _percent(summary.met_share),
        f"{summary.goodput_per_s:.3f}",
    ]


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def describe_setup(endpoint: Endpoint, model: str, traffic: Traffic) -> Document:
    return {
        "url": endpoint.url,
        "model": model,
        **asdict(endpoint.request_format),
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
        "failures": list(trial.failures),
        "backlog_growth": trial.backlog_growth,
        "stopped_early": trial.stopped_early,
        "duration_s": trial.duration_s,
        "drain_s": trial.drain_s,
        "client_lag_ms": trial.client_lag_ms,
        "overall": asdict(trial.overall()),
        "classes": {name: asdict(summary) for name, summary in trial.by_class().items()},
        "requests": [_describe_request(record) for record in trial.records],
    }


def _describe_request(record: BenchRecord) -> Document:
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
