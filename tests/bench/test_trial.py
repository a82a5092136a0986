import asyncio
from types import SimpleNamespace

import pytest
from fake_clock import fake_clock

from headway.bench.report import print_trial_line
from headway.bench.settings import Traffic, parse_mix
from headway.bench.trial import Search, TrialRunner


@pytest.fixture(autouse=True)
async def stall():
    with fake_clock() as stall:
        yield stall


async def run_trial(send, spec="a:in=1,out=1", rate=1000):
    traffic = Traffic(parse_mix([spec]), duration_s=0, min_requests=20, seed=0)
    return await TrialRunner(send, traffic, rate, stop_on=["targets"]).run(lambda progress: None)


def refusing(count):
    statuses = iter(["refused"] * count)

    async def send(record, clock_s):
        record.end(clock_s(), next(statuses, "completed"))

    return send


async def test_trial_passes_at_exactly_90_percent():
    assert (await run_trial(refusing(2))).passed
    assert not (await run_trial(refusing(3))).passed


async def test_lost_trial_hangs_up_on_requests_that_would_never_end():
    trial = await run_trial(lambda record, clock_s: asyncio.Event().wait(), "a:in=1,out=1,ttft_ms=1")
    assert (trial.passed, trial.stopped_early, trial.drain_s) == (False, True, None)
    assert trial.overall().abandoned == trial.overall().sent
    assert trial.overall().missed >= 3


async def test_drain_is_the_time_after_the_last_arrival():
    async def send(record, clock_s):
        record.end(record.arrival_s + 7, "completed")

    assert round((await run_trial(send)).drain_s, 6) == 7


async def test_stalled_client_counts_its_delay_and_warns(capsys, stall):
    async def send(record, clock_s):
        stall(0.01)
        record.add_token(clock_s())
        record.end(clock_s(), "completed")

    trial = await run_trial(send)
    print_trial_line(trial)
    assert trial.records[-1].ttft_ms > 150
    assert "The client fell" in capsys.readouterr().err


def search_for(capacity, max_trials=12, precision=0.1):
    search = Search(first_rate=1, min_rate=0.1, precision=precision, max_trials=max_trials)
    while (rate := search.next_rate()) is not None:
        search.trials.append(SimpleNamespace(rate=rate, passed=rate <= capacity))
    return search


@pytest.mark.parametrize("precision", [0.02, 0.1])
@pytest.mark.parametrize("capacity", [0.11, 0.3, 1, 1.9, 30])
def test_search_brackets_the_capacity_to_the_precision(capacity, precision):
    search = search_for(capacity, precision=precision)
    assert search.is_precise
    assert search.best.rate <= capacity < search.lowest_failed_rate <= search.best.rate * (1 + precision)


def test_search_that_never_fails_ends_at_the_trial_limit():
    search = search_for(1000, max_trials=4)
    assert [trial.rate for trial in search.trials] == [1, 2, 4, 8]
    assert not search.is_precise


def test_search_that_never_passes_ends_at_the_lowest_rate():
    search = search_for(0)
    assert [trial.rate for trial in search.trials] == [1, 0.5, 0.25, 0.125, 0.1]
    assert search.best is None
