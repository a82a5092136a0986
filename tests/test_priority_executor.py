import asyncio
import threading
import weakref
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
from serving import eventually

from headway import priority_executor, turns
from headway.priority_executor import PriorityExecutor, Standing
from headway.sampling import matchers, validator_process
from headway.scheduling.sequence import Tenant

TICK_S = 2**-10


@pytest.fixture
def clock(monkeypatch):
    """Time passes only in `work`, and each `give_way` ends a turn."""
    clock = SimpleNamespace(now_s=1.0, log=[], monotonic=lambda: clock.now_s)
    monkeypatch.setattr(priority_executor, "time", clock)
    monkeypatch.setattr(turns, "TURN_S", 0)

    def work(name, count):
        def run():
            turns.give_way()  # the first may begin before the others have come
            for _ in range(count):
                clock.log.append(name)
                clock.now_s += TICK_S
                turns.give_way()
            return name

        return run

    clock.work = work
    return clock


@pytest.fixture
def executor(monkeypatch):
    monkeypatch.setattr(priority_executor, "REVIEW_S", 3600)  # so that one job runs at a time
    return PriorityExecutor()


async def run_all(executor, clock, *jobs):
    await asyncio.gather(*(executor.run(owner, clock.work(name, count), size) for name, owner, count, size in jobs))
    return "".join(clock.log)


async def test_better_priority_goes_first_then_the_shorter_job_then_arrival(executor, clock):
    jobs = [("w", Standing(1), 2, None), ("a", Standing(), 2, 10**6), ("b", Standing(), 2, 10**6)]
    assert await run_all(executor, clock, *jobs, ("s", Standing(), 2, 3000)) == "ssaabbww"


async def test_job_that_overruns_falls_back_but_still_gets_turns(executor, clock):
    order = await run_all(executor, clock, ("L", Standing(), 30, None), *[("s", Standing(), 3, None)] * 9)
    assert order.startswith(11 * "L" + "sss")
    assert 0 < order[11:].rstrip("L").count("L") < 9


async def test_keys_share_by_weight_however_many_jobs_they_have(executor, clock):
    light, heavy = Standing(0, Tenant("light")), Standing(0, Tenant("heavy", weight=3))
    order = await run_all(executor, clock, *[("l", light, 5, None)] * 9, ("h", heavy, 40, None))
    assert 28 <= order[:40].count("h") <= 32


async def test_new_priority_moves_a_job_which_keeps_what_it_has_done(executor, clock):
    owner = SimpleNamespace(priority=2, tenant=Tenant())
    running = asyncio.create_task(run_all(executor, clock, ("o", Standing(1), 300, None), ("m", owner, 3, None)))
    while not clock.log:  # noqa: ASYNC110
        await asyncio.sleep(0)
    owner.priority = 0
    executor.move(owner, 2)
    order = await running
    assert (order.count("m"), order[-1]) == (3, "o")


@pytest.mark.parametrize(("priority", "turns_at_once"), [(1, 0), (0, 11), (-1, 30)])
async def test_job_leaves_the_cores_to_the_steps_of_a_request_that_is_no_worse(
    executor, clock, priority, turns_at_once
):
    await run_all(executor, clock, ("", Standing(), 1, None))
    executor._last_turn_s, executor._last_turn_ended_s = TICK_S, clock.now_s
    executor.at_the_model.put(Standing(0), (0,))
    clock.log.clear()
    running = asyncio.create_task(executor.run(Standing(priority), clock.work("j", 30)))
    await asyncio.sleep(0)
    await eventually(lambda: not executor._in_turn)
    assert len(clock.log) == turns_at_once
    while not running.done():  # it still gets its share
        clock.now_s += 1
        executor._give_turn()
        await asyncio.sleep(0)


async def test_better_priorities_cannot_keep_a_job_waiting_for_ever(executor, clock, monkeypatch):
    monkeypatch.setattr(priority_executor, "PATIENCE_S", 50 * TICK_S)
    order = await run_all(executor, clock, ("w", Standing(1), 3, 3000), ("b", Standing(0), 400, None))
    assert (order[:45], order[-1]) == (45 * "b", "b")


async def test_job_does_not_rest_for_the_long_turn_of_a_worse_one(executor, clock):
    executor._last_turn_s, executor._last_turn_ended_s, executor._last_turn_priority = 1, clock.now_s, 5
    executor.at_the_model.put(Standing(0), (0,))
    assert await executor.run(Standing(1), lambda: "done") == "done"


async def test_job_that_is_cancelled_before_its_first_turn_leaves_no_cycle(executor):
    gate, work = threading.Event(), lambda: None
    first = asyncio.create_task(executor.run(Standing(0), lambda: gate.wait(60)))
    second, held = asyncio.create_task(executor.run(Standing(1), work)), weakref.ref(work)
    await asyncio.sleep(0)
    second.cancel()
    await asyncio.wait([second])
    del second, work
    await asyncio.sleep(0)
    assert held() is None
    gate.set()
    await first


async def test_burst_of_large_grammars_shares_a_child_process(monkeypatch):
    executor, started = PriorityExecutor(), []
    start = validator_process.ValidatorProcess
    monkeypatch.setattr(validator_process, "ValidatorProcess", lambda: started.append(1) or start())
    monkeypatch.setattr(validator_process, "SECONDS_PER_CHARACTER", 0.01)  # however slow the machine is
    grammars = [f'start: "{number}"' + ' "a"' * 3000 for number in range(8)]
    await asyncio.gather(*(executor.run(Standing(), partial(matchers.try_grammar, each)) for each in grammars))
    assert len(started) <= 2


async def test_job_that_cannot_pause_holds_up_neither_a_better_nor_an_equal_one():
    executor, gate = PriorityExecutor(), threading.Event()
    stuck = [asyncio.create_task(executor.run(Standing(), lambda: gate.wait(60))) for _ in range(3)]
    await asyncio.sleep(0)
    assert [await executor.run(Standing(priority), lambda: "done") for priority in (-1, 0)] == ["done"] * 2
    assert not any(each.done() for each in stuck)
    gate.set()
    await asyncio.gather(*stuck)


async def test_error_reaches_the_caller(executor):
    with pytest.raises(ZeroDivisionError):
        await executor.run(Standing(), lambda: 1 / 0)


@pytest.mark.parametrize("rule", [' "a"', " unknown"])
async def test_large_grammar_gets_the_same_result_from_the_child_process(rule):
    grammar = "start:" + rule * 3000
    while validator_process._spare:
        validator_process._spare.pop().close()
    in_turns = await PriorityExecutor().run(Standing(), lambda: matchers.try_grammar(grammar))
    assert validator_process._spare
    assert in_turns[0] == matchers.try_grammar(grammar)[0]
    assert bool(in_turns[0]) == (rule == " unknown")


async def test_child_process_stops_for_a_better_job_and_dies_with_its_request(monkeypatch, tmp_path):
    (endless := tmp_path / "endless.py").write_text("import time; time.sleep(60)")
    monkeypatch.setattr(validator_process.compiling, "__file__", str(endless))
    monkeypatch.setattr(validator_process, "_take_spare", lambda: None)
    executor, gate = PriorityExecutor(), threading.Event()

    def children():
        return [
            each for each in psutil.Process().children() if each.status() != "zombie" and str(endless) in each.cmdline()
        ]

    checking = asyncio.create_task(executor.run(Standing(1), lambda: matchers.check_grammar(" " * 10**5)))
    await eventually(children)
    (child,) = children()
    better = asyncio.create_task(executor.run(Standing(0), lambda: gate.wait(60)))
    await eventually(lambda: child.status() == psutil.STATUS_STOPPED)
    checking.cancel()
    await eventually(lambda: not child.is_running())
    gate.set()
    await better
