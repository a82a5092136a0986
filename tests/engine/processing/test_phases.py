import asyncio
import itertools
import random
import time

import pytest
from in_process import STEP_S, stepped_engine

from headway import EngineConfig, LLMEngine, PhaseTimes, SamplingParams, SchedulingParams
from headway.engine.processing.phases import PhaseClock

STEP_MS = 1000 * STEP_S


def test_recomputing_counts_as_preempted():
    clock = PhaseClock(0, 1)
    clock.note_move(0, None, 1)
    clock.note_token(0, 3, is_last=False)
    clock.note_move(0, "recompute", 7)
    clock.note_move(0, None, 10)
    clock.note_token(0, 15, is_last=False)
    assert clock.times(16) == PhaseTimes(1000, 2000, 5000, 8000, 0)


def test_choices_count_as_the_one_that_is_furthest_on():
    clock = PhaseClock(0, 2)
    clock.note_move(0, None, 1)
    clock.note_token(0, 2, is_last=False)
    clock.note_token(0, 4, is_last=True)
    clock.note_move(1, None, 8)
    assert clock.times(9) == PhaseTimes(5000, 2000, 2000, 0, 0)


def test_lent_slot_is_paced_until_the_lead_runs_out():
    clock = PhaseClock(0, 1)
    clock.note_move(0, None, 0)
    clock.note_token(0, 1, is_last=False)
    clock.hold(1, until_s=5)
    clock.note_move(0, "slot", 2)
    assert clock.times(7) == PhaseTimes(0, 1000, 0, 2000, 4000)


@pytest.mark.parametrize("seed", range(10))
def test_any_history_adds_up_in_few_stretches(seed):
    rng, clock = random.Random(seed), PhaseClock(0, 2)
    for now_s in range(1, 1000):
        index, late_s = rng.randrange(2), now_s - 2 * rng.random()
        clock.note_move(index, rng.choice([None, None, "slot", "recompute"]), late_s)
        clock.note_token(rng.randrange(2), now_s, is_last=False)
        clock.hold(now_s, now_s + rng.uniform(-9, 2))
        clock.set_unread(rng.random() < 0.1, now_s)
    clock.stop(1000)
    times, stretches = clock.times(2000), clock.stretches(2000)
    assert times.total == pytest.approx(1e6)
    assert 27 < len(stretches) <= 32
    assert all(one.end_s == other.start_s for one, other in itertools.pairwise(stretches))
    for phase in ("generating", "preempted", "paced"):
        seconds = sum(each.end_s - each.start_s for each in stretches if each.phase == phase)
        assert 1000 * seconds == pytest.approx(getattr(times, phase))


async def test_each_cause_of_delay_shows_in_its_phase(tiny_model):
    async def last_output(tokens, after_s=0, reading_s=0, **options):
        await asyncio.sleep(after_s)
        began_s = time.monotonic()
        async for output in engine.generate("Hi", SamplingParams(max_tokens=tokens, ignore_eos=True), **options):
            if not output.finish_reason:
                await asyncio.sleep(reading_s)
        assert output.phases_ms.total == pytest.approx(1000 * (time.monotonic() - began_s))
        return output

    async with stepped_engine(EngineConfig(tiny_model, max_num_seqs=1)) as engine:
        victim, _, late = await asyncio.gather(
            last_output(20), last_output(10, 5.5 * STEP_S, priority=-1), last_output(2, STEP_S, priority=1)
        )
        paced = await last_output(20, scheduling=SchedulingParams(buffer_response=True, tpot_slo_ms=100))
        unread = await last_output(5, reading_s=1)
    assert (victim.phases_ms.preempted, victim.phases_ms.generating) == pytest.approx((10 * STEP_MS, 19 * STEP_MS))
    assert victim.phases_ms.paced == 0
    assert late.phases_ms.queued == pytest.approx(late.queue_ms)
    assert late.phases_ms.queued + late.phases_ms.prompt == pytest.approx(late.ttft_ms)
    assert paced.phases_ms.paced == pytest.approx(18 * STEP_MS)
    assert unread.phases_ms.paced > 3900


def test_synchronous_engine_has_phases_too(tiny_model):
    (output,) = LLMEngine(EngineConfig(tiny_model)).generate(["Hi"], SamplingParams(max_tokens=3, ignore_eos=True))
    assert output.phases_ms.queued + output.phases_ms.prompt == pytest.approx(output.ttft_ms)
    assert output.phases_ms.generating > 0
