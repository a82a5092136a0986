"""The verdict on a backlog, against a simulated server that batches, under a fake clock."""

import asyncio
import random
from dataclasses import dataclass, field

import pytest
from fake_clock import fake_clock

from headway.bench.record import BenchRecord
from headway.bench.settings import DEFAULT_MIX, Traffic, parse_mix
from headway.bench.trial import TrialRunner

STEP_S, TOKEN_S, SLOTS = 0.009, 0.0013, 16


@dataclass
class Job:
    record: BenchRecord
    prompt_left: int
    made: asyncio.Queue = field(default_factory=asyncio.Queue)
    count: int = 0


class BatchingServer:
    """With priorities, it keeps its steps short while a stream has a target for its gaps."""

    def __init__(self, seed, priorities, pace_s=0):
        self.rng, self.priorities, self.pace_s = random.Random(seed), priorities, pace_s
        self.jobs, self.has_work = [], asyncio.Event()

    async def send(self, record, clock_s):
        self.jobs.append(job := Job(record, record.request_class.tokens_in))
        if self.priorities:
            self.jobs.sort(key=lambda each: each.record.request_class.priority)
        self.has_work.set()
        for index in range(record.request_class.tokens_out):
            if index and self.pace_s:
                await asyncio.sleep(self.pace_s)
            await job.made.get()
            record.add_token(clock_s())
        record.end(clock_s(), "completed")

    async def run(self):
        while await self.has_work.wait():
            await self.step(self.jobs[:SLOTS])
            if not self.jobs:
                self.has_work.clear()

    async def step(self, batch):
        decoding = [job for job in batch if not job.prompt_left]
        is_short = self.priorities and any(job.record.request_class.tpot_ms for job in decoding)
        tokens = len(decoding)
        for job in batch:
            chunk = min(job.prompt_left, (56 if is_short else 512) - tokens)
            job.prompt_left -= chunk
            tokens += chunk
        await asyncio.sleep((STEP_S + TOKEN_S * tokens) * self.rng.uniform(0.9, 1.1))
        for job in batch:
            if not job.prompt_left:
                job.made.put_nowait(None)
                job.count += 1
        self.jobs = [job for job in self.jobs if job.count < job.record.request_class.tokens_out]


async def run_trial(mix, rate, seed, duration_s=0, requests=60, **options):
    server = BatchingServer(seed, **options)
    with fake_clock():
        steps = asyncio.create_task(server.run())
        traffic = Traffic(parse_mix(mix), duration_s, requests, seed)
        trial = await TrialRunner(server.send, traffic, rate, stop_on=["backlog"]).run(lambda progress: None)
        steps.cancel()
    return trial


# The mix, the server, and the requests a second that it gets through when it never runs short of work.
CASES = {
    "priority": (DEFAULT_MIX, {"priorities": True}, 2.72),
    "fcfs": (DEFAULT_MIX, {"priorities": False}, 2.83),
    "one class": (["a:in=256,out=64"], {"priorities": False}, 2.22),
    "paced": (["a:in=512,out=128,tpot_ms=100"], {"priorities": True, "pace_s": 0.095}, 1.07),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", CASES)
async def test_backlog_is_steady_just_below_the_servers_limit_and_grows_just_above(case, seed):
    mix, options, limit = CASES[case]
    below, above = [await run_trial(mix, load * limit, seed, **options) for load in (0.9, 1.12)]
    assert "backlog" not in below.failures
    assert "backlog" in above.failures
    assert above.backlog_growth == pytest.approx(0.11, abs=0.06)


async def test_trial_stops_before_its_arrivals_end_once_the_backlog_has_run_away():
    trial = await run_trial(DEFAULT_MIX, rate=12, seed=0, requests=200, priorities=True)
    assert ("backlog" in trial.failures, trial.stopped_early, trial.backlog_growth) == (True, True, None)
    assert len(trial.records) < 160
