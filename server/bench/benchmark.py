"""Runs a benchmark, at one rate or as a search for capacity: connects, warms up, runs trials and saves results."""

import asyncio
import gc
import json
import math
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from headway.bench import report
from headway.bench.backlog import GRACE_S, MIN_DURATION_IN_REQUESTS
from headway.bench.client import Client, connect
from headway.bench.record import BenchRecord
from headway.bench.settings import Endpoint, Outputs, Traffic, cannot_write
from headway.bench.trial import Failure, Search, Trial, TrialRunner


async def measure_rate(endpoint: Endpoint, traffic: Traffic, rate: float, outputs: Outputs) -> None:
    async with connect(endpoint) as client:
        min_duration_s = await warm_up(client, traffic)
        trial = await run_trial(client, traffic, rate)
    report.print_table(trial)
    if "backlog" in trial.failures and trial.duration_s < min_duration_s:
        report.warn(
            f"The server may still have been filling up. To tell, use --duration-s {math.ceil(min_duration_s)}."
        )
    _save(
        outputs,
        {"setup": report.describe_setup(endpoint, client.model, traffic), **report.describe_trial(trial)},
        trial,
    )


async def find_capacity(
    endpoint: Endpoint, traffic: Traffic, search: Search, settle_s: float, outputs: Outputs
) -> None:
    async with connect(endpoint) as client:
        min_duration_s = math.inf
        try:
            while (rate := search.next_rate()) is not None:
                if search.trials:
                    await asyncio.sleep(settle_s)
                # The least so far, since a warm-up may have met a cold or a busy server.
                min_duration_s = min(min_duration_s, await warm_up(client, traffic))
                lengthened = replace(traffic, duration_s=max(traffic.duration_s, min_duration_s))
                search.trials.append(await run_trial(client, lengthened, rate, stop_on=("targets", "backlog")))
            report.print_capacity(search)
        finally:
            # Trials take minutes, so those that ended outlive an error or a Ctrl-C.
            if search.trials:
                setup = report.describe_setup(endpoint, client.model, traffic)
                _save(outputs, {"setup": setup, **report.describe_search(search)}, search)


async def run_trial(client: Client, traffic: Traffic, rate: float, *, stop_on: Collection[Failure] = ()) -> Trial:
    """Runs one trial, and prints its line."""
    runner = TrialRunner(client.send, traffic, rate, stop_on=stop_on)
    gc.freeze()  # walking the objects of all imported modules would hold up the streams for tens of milliseconds
    try:
        with report.progress_bar(rate) as show:
            trial = await runner.run(show)
    finally:
        gc.unfreeze()
    report.print_trial_line(trial)
    return trial


async def warm_up(client: Client, traffic: Traffic) -> float:
    """Sends one request of each class, and returns how many seconds a trial of such requests must last.

    That shows that they are accepted, and waits out what an earlier trial left.
    """
    slowest_s = 0.0
    for request_class in traffic.mix:
        record = BenchRecord(request_class, arrival_s=time.perf_counter())
        await client.send(record, time.perf_counter)
        if record.status == "completed":
            slowest_s = max(slowest_s, time.perf_counter() - record.arrival_s)
        else:
            report.warn(f"The warm-up request of class {request_class.name!r} didn't complete: {record.reason}")
    return MIN_DURATION_IN_REQUESTS * slowest_s if slowest_s > GRACE_S else 0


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
