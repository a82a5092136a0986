"""Real processes, each of which takes seconds to start."""

import subprocess
import sys

import psutil
import pytest
from serving import engine_process, eventually, is_gone, wait_until

from headway import AsyncLLMEngine, EngineConfig, RequestOutput, SamplingParams, StartupError
from headway.engine.distributed.ranks import Leader

LEAD = """
import sys
from headway import EngineConfig
from headway.engine.distributed.ranks import Leader

Leader(EngineConfig(sys.argv[1], tensor_parallel_size=2), supervised=False).start([None])
sys.stdin.read()
"""


async def tokens(outputs):
    return RequestOutput.join([output async for output in outputs]).token_ids


async def test_killed_rank_is_a_crash_that_changes_no_answer(tiny_model, caplog):
    params = SamplingParams(max_tokens=100, seed=0, ignore_eos=True)
    async with AsyncLLMEngine(EngineConfig(tiny_model, tensor_parallel_size=2)) as engine:
        expected = await tokens(engine.generate("hello", params))
        ranks = [engine_process(), *engine_process().children()]
        sockets = [each for rank in ranks for each in rank.net_connections()]
        assert (len(ranks), {each.laddr.ip for each in sockets}) == (2, {"127.0.0.1"})

        outputs = engine.generate("hello", params)
        first = await anext(outputs)
        ranks[1].kill()
        assert first.token_ids + await tokens(outputs) == expected
        assert engine.registry.get_sample_value("headway:engine_restarts_total", {"model_name": tiny_model}) == 1

        (idle,) = engine_process().children()
        idle.kill()
        await eventually(lambda: caplog.text.count("The engine process was killed") == 2)


def test_rank_that_fails_to_load_gives_its_reason_and_is_ended(tmp_path):
    before = set(psutil.Process().children())
    leader = Leader(EngineConfig(tmp_path, tensor_parallel_size=2), supervised=False)
    leader.start([None])
    (child,) = set(psutil.Process().children()) - before
    reason = r"Rank 1 failed: Can't read .*No such file.*config\.json"
    with pytest.raises(StartupError, match=reason), leader.in_lockstep(StartupError):
        leader.min_over_ranks(0)
    wait_until(lambda: is_gone(child))


def test_even_a_stopped_rank_dies_with_rank_0(tiny_model):
    with subprocess.Popen([sys.executable, "-c", LEAD, tiny_model], stdin=subprocess.PIPE) as leader:
        (child,) = wait_until(psutil.Process(leader.pid).children)
        wait_until(lambda: "headway.engine.core.rank_main" in child.cmdline())
        wait_until(lambda: any("libtorch" in each.path for each in child.memory_maps()))
        child.suspend()
        leader.kill()
    wait_until(lambda: is_gone(child))
