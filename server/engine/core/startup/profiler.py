"""Runs dummy steps at start, to compile every kernel, reach a step's peak memory, and measure what things cost."""

import time
from collections.abc import Callable

from headway.engine.core.startup.capacity import Sizes
from headway.engine.runner.base import Runner
from headway.engine.runner.kv_cache import KVCache
from headway.sampling.params import MAX_LOGPROBS, SamplingParams
from headway.sampling.sampler import Draw
from headway.sampling.sequence import SampledSequence
from headway.scheduling.cost import StepCost, work_of
from headway.scheduling.plan import StepPlan, Transfer

# Every step of the sampler at once. It has no top_k, which would spare it a sort.
COSTLIEST = SamplingParams(
    top_p=0.9, repetition_penalty=1.1, frequency_penalty=1, logit_bias={0: 1}, min_tokens=1, logprobs=MAX_LOGPROBS
)
GREEDY = SamplingParams(temperature=0)
TIMED_BLOCKS = 16
TIMED_CONTEXT = 1024
TIMED_DECODES = 8


class Profiler:
    def __init__(self, runner: Runner, cache: KVCache, sizes: Sizes, synchronize: Callable[[], None]) -> None:
        self._runner = runner
        self._cache = cache
        self._sizes = sizes
        self._synchronize = synchronize

    def warm_up(self, draft_tokens: int) -> None:
        """Runs the step with the most tokens, and the one that samples the most."""
        tokens, context = self._sizes.step_tokens, self._sizes.context
        starts = range(0, tokens, context)
        self._seconds_for(StepPlan(tuple(self._cache.scratch_chunk(min(context, tokens - at)) for at in starts)))
        self._seconds_for(self._step(self._sizes.slots * (1 + draft_tokens), tokens=1), COSTLIEST)

    def measure_step_cost(self, prompt_tokens: int) -> StepCost:
        """A first estimate, from decodes and a prompt, each early and late in a sequence."""
        tokens = min(prompt_tokens, self._sizes.step_tokens, self._sizes.context // 2)
        late = min(TIMED_CONTEXT, self._sizes.context - tokens)
        decodes = min(TIMED_DECODES, self._sizes.slots)
        shapes = (1, 1, 0), (decodes, 1, 0), (decodes, 1, late), (1, tokens, 0), (1, tokens, late)
        plans = [self._step(*shape) for shape in shapes]
        self._seconds_for(plans[0])  # the first step of all is slow
        return StepCost.fitted_to([(work_of(plan), self._seconds_for(plan)) for plan in plans])

    def measure_block_cost(self, cost: StepCost, swap_blocks: int) -> float:
        """How many tokens could be computed in the time that a block takes to the host and back."""
        scratch, host_blocks = self._cache.scratch_block, range(min(TIMED_BLOCKS, swap_blocks))
        round_trip = tuple(Transfer(scratch, each, to_host) for to_host in (True, False) for each in host_blocks)
        swap_s = min(self._seconds_for(StepPlan((), round_trip)) for _ in range(2))
        return swap_s / len(host_blocks) / cost.speed(self._sizes.slots, self._sizes.step_tokens).prompt_token_s

    def _step(self, sequences: int, tokens: int, start: int = 0) -> StepPlan:
        ids = range(min(sequences, self._sizes.step_tokens))
        return StepPlan(tuple(self._cache.scratch_chunk(tokens, number, start, samples=True) for number in ids))

    def _seconds_for(self, plan: StepPlan, params: SamplingParams = GREEDY) -> float:
        draw = Draw(SampledSequence(params, seed=0, prompt_length=1, stop_token_ids=[0]), position=1, history=[0])
        draws = {chunk.sequence_id: [draw] for chunk in plan.chunks if chunk.samples}
        self._synchronize()
        start_s = time.perf_counter()
        self._runner.submit(plan, draws, {}, lambda: None)
        self._runner.collect()
        self._synchronize()
        return time.perf_counter() - start_s
