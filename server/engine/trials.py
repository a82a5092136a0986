"""Made-up steps at start. They compile every kernel, reach a step's peak memory, and time what swapping saves."""

import time
from collections.abc import Callable

from headway.engine.capacity import Sizes
from headway.engine.kv_cache import KvCache
from headway.engine.runner import Runner
from headway.sampling.params import MAX_LOGPROBS, SamplingParams
from headway.sampling.sampler import Draw
from headway.scheduling.plan import StepPlan, Transfer

COSTLIEST = SamplingParams(top_p=0.9, top_k=2, repetition_penalty=1.1, logit_bias={0: 1}, logprobs=MAX_LOGPROBS)
TIMED_BLOCKS = 16


def warm_up(runner: Runner, cache: KvCache, sizes: Sizes) -> None:
    """The step with the most tokens, and the one that samples the most."""
    _run(runner, _longest_step(cache, sizes), {})
    ids = range(min(sizes.slots, sizes.step_tokens))
    widest = StepPlan(tuple(cache.scratch_chunk(1, number, samples=True) for number in ids))
    _run(runner, widest, dict.fromkeys(ids, Draw(COSTLIEST, seed=0, position=1, prompt_length=1, history=[0])))


def measure_block_cost(runner: Runner, cache: KvCache, sizes: Sizes, synchronize: Callable[[], None]) -> float:
    """How many tokens could be computed in the time that a block takes to the host and back."""

    def seconds_for(plan: StepPlan) -> float:
        synchronize()
        start_s = time.perf_counter()
        _run(runner, plan, {})
        synchronize()
        return time.perf_counter() - start_s

    round_trip = Transfer(cache.scratch_block, 0, to_host=True), Transfer(cache.scratch_block, 0, to_host=False)
    plans = StepPlan((), round_trip * TIMED_BLOCKS), _longest_step(cache, sizes)
    swap_s, compute_s = (min(seconds_for(plan) for _ in range(2)) for plan in plans)
    return (swap_s / TIMED_BLOCKS) / (compute_s / sizes.step_tokens)


def _longest_step(cache: KvCache, sizes: Sizes) -> StepPlan:
    starts = range(0, sizes.step_tokens, sizes.context)
    return StepPlan(tuple(cache.scratch_chunk(min(sizes.context, sizes.step_tokens - start)) for start in starts))


def _run(runner: Runner, plan: StepPlan, draws: dict[int, Draw]) -> None:
    runner.submit(plan, draws)
    runner.collect()
