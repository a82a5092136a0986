import asyncio

import pytest
from fake_clock import fake_clock

from headway.bench.report import print_trial_line
from headway.bench.settings import Traffic, parse_mix
from headway.bench.trial import TrialRunner


@pytest.fixture(autouse=True)
async def stall():
    with fake_clock() as stall:
        yield stall


async def run_trial(send, spec="a:in=1,out=1", rate=1000):
    traffic = Traffic(parse_mix([spec]), duration_s=0, min_requests=20, seed=0)
    return await TrialRunner(send, traffic, rate, stop_when_lost=True).run(lambda progress: None)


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
