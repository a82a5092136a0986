"""Runs a benchmark, at one rate or as a search for capacity: connects, warms up, runs trials and saves results."""

import asyncio
import json
import time
from collections.abc import Callable
from pathlib import Path

from headway.bench import report
from headway.bench.client import Client, connect
from headway.bench.record import BenchRecord
from headway.bench.settings import Endpoint, Outputs, Traffic, cannot_write
from headway.bench.trial import Search, Trial, TrialRunner


async def measure_rate(endpoint: Endpoint, traffic: Traffic, rate: float, outputs: Outputs) -> None:
    async with connect(endpoint) as client:
        trial = await _run_trial(client, traffic, rate, stop_when_lost=False)
    report.print_table(trial)
    _save(
        outputs,
        {"setup": report.describe_setup(endpoint, client.model, traffic), **report.describe_trial(trial)},
        trial,
    )


async def find_capacity(
    endpoint: Endpoint, traffic: Traffic, search: Search, settle_s: float, outputs: Outputs
) -> None:
    async with connect(endpoint) as client:
        try:
            while (rate := search.next_rate()) is not None:
                if search.trials:
                    await asyncio.sleep(settle_s)
                search.trials.append(await _run_trial(client, traffic, rate, stop_when_lost=True))
            report.print_capacity(search)
        finally:
            # Trials take minutes, so those that ended outlive an error or a Ctrl-C.
            if search.trials:
                setup = report.describe_setup(endpoint, client.model, traffic)
                _save(outputs, {"setup": setup, **report.describe_search(search)}, search)


async def _run_trial(client: Client, traffic: Traffic, rate: float, *, stop_when_lost: bool) -> Trial:
    runner = TrialRunner(client.send, traffic, rate, stop_when_lost=stop_when_lost)
    with report.progress_bar(rate) as show:
        await _warm_up(client, traffic)
        trial = await runner.run(show)
    report.print_trial_line(trial)
    return trial


async def _warm_up(client: Client, traffic: Traffic) -> None:
    """Send one request of each class. That shows that they are accepted, and waits out what an earlier trial left."""
    for request_class in traffic.mix:
        record = BenchRecord(request_class, arrival_s=time.perf_counter())
        await client.send(record, time.perf_counter)
        if record.status != "completed":
            report.warn(f"The warm-up request of class {request_class.name!r} didn't complete: {record.reason}")


def _save(outputs: Outputs, document: report.Document, result: Trial | Search) -> None:
    if outputs.json:
        _write(outputs.json, lambda path: path.write_text(json.dumps(document, indent=2) + "\n"))
    if outputs.plot:
        from headway.bench.plots import plot_search, plot_trial  # matplotlib is slow to import

        figure = plot_search(result) if isinstance(result, Search) else plot_trial(result)
        _write(outputs.plot, figure.savefig)


def _write(path: Path, write: Callable[[Path], object]) -> None:
    try:
        write(path)
    except OSError as error:
        raise cannot_write(path, error) from None
