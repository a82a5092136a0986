"""A rough model of an engine, which plays sequences through its slots and KV cache to see when the next could start."""

import bisect
import math
from collections.abc import Iterable
from dataclasses import dataclass
from operator import itemgetter

from headway.scheduling.admission.prefixes import NO_PREFIX, Prefix
from headway.scheduling.cache.reserve import Reserved
from headway.scheduling.cost import StepCost
from headway.scheduling.limits import Limits


@dataclass(slots=True)
class WorkItem:
    """The work that one sequence still needs of the engine."""

    length: float
    uncomputed: float  # tokens of its prompt
    decodes: float
    shortens_steps: bool = False  # it is a live stream, or has a better priority than the prompts beside it
    has_started: bool = False
    prefix: Prefix = NO_PREFIX


class Playback:
    """Starts items in the order given, as the scheduler would. It jumps from one start or end to the next."""

    def __init__(self, limits: Limits, cost: StepCost, reserved: Reserved, share: float = 1) -> None:
        """The items get a `share` of the engine, and others are taken to keep the rest busy."""
        self.effort = 0  # how many running items its checks of memory have gone through
        self._limits = limits
        self._keeps_all = limits.cache.keeps_all
        self._cost = cost
        self._share = share
        self._slots = max(1, round(share * limits.slots))
        self._reserved = reserved
        self._step = 0.0  # its fraction is how much of the step's room for prompts is taken
        self._seconds = 0.0
        self._prompt_step_s = 0.0  # how long the latest step with a prompt would take when full
        self._first_step_s = 0.0  # how long the step under way takes
        self._running: list[tuple[float, WorkItem]] = []  # sorted by the step at which each ends
        self._decodes_s = 0.0  # in one step
        self._most_kv_tokens = 0.0
        self._shorteners = 0

    def may_run_short(self, items: Iterable[WorkItem]) -> bool:
        """Whether the KV cache might not hold the largest of them at once. If it does, their prefixes don't matter."""
        largest = max(map(self._most_tokens_of, items))
        return self._slots * largest > self._kv_tokens(self._reserved.blocks_for_one_off)

    def play(self, item: WorkItem) -> None:
        self._wait_for_room(item)
        tokens = item.uncomputed
        while tokens > 1e-6:
            token_s = self._cost.chunk_s(item.length - item.uncomputed, math.ceil(item.uncomputed)) / item.uncomputed
            room = self._room_for_prompts(token_s)
            steps = min(tokens / room, self._running[0][0] - self._step if self._running else math.inf)
            self._prompt_step_s = self._decode_step_s + room * token_s / self._share
            self._advance_to(self._step + steps, self._prompt_step_s)
            tokens -= steps * room
        bisect.insort(self._running, (math.ceil(self._step) + item.decodes, item), key=itemgetter(0))
        self._count(item, +1)

    def skip(self, count: int, average: WorkItem) -> None:
        """Adds the time that so many more items take once the engine is full."""
        prompt_s = self._cost.chunk_s(average.length - average.uncomputed, math.ceil(average.uncomputed))
        prompt_steps = average.uncomputed / self._room_for_prompts(prompt_s / max(1, average.uncomputed))
        own_kv_tokens = average.length - average.prefix.tokens + average.decodes / 2 + self._limits.block_size / 2
        own_kv_tokens = self._keeps_all * own_kv_tokens + self._bounded_tokens_of(average)
        shared_tokens = self._keeps_all * sum(prefix.tokens for prefix in {item.prefix for _, item in self._running})
        # On average, half a sequence's worth of the cache is too small a gap for the next.
        fitting = (self._kv_tokens_for(average) - shared_tokens) / own_kv_tokens - 0.5 if own_kv_tokens else math.inf
        at_once = min(self._slots, max(1, fitting))
        steps = max(prompt_steps, (prompt_steps + 0.5 + average.decodes) / at_once)
        work_s = prompt_s + average.decodes * self._decode_s(average)
        self._seconds += count * (steps * self._cost.empty_step_s + work_s / self._share)

    def start_s(self, newcomer: WorkItem) -> float:
        """When the newcomer's first step would be planned. The step under way is taken to be half over."""
        half_step_s = (self._first_step_s or self._decode_step_s) / 2
        self._wait_for_room(newcomer)
        return max(half_step_s, self._seconds - self._step % 1 * self._prompt_step_s - half_step_s)

    @property
    def _decode_step_s(self) -> float:
        return self._cost.empty_step_s + self._decodes_s / self._share

    def _decode_s(self, item: WorkItem) -> float:
        return self._cost.chunk_s(item.length + item.decodes / 2, 1)

    def _room_for_prompts(self, token_s: float) -> float:
        """In tokens for each step, by the rules of `StepBudget`."""
        room = self._share * self._limits.step_tokens - len(self._running)
        if self._shorteners:
            least_s = self._cost.least_room_s(self._limits.least_prompt_tokens)
            room_s = max(self._limits.max_step_s - self._decode_step_s, least_s)
            room = min(room, self._share * room_s / token_s)
        return max(1, room)

    def _wait_for_room(self, item: WorkItem) -> None:
        while self._running and (len(self._running) >= self._slots or not (item.has_started or self._fits(item))):
            self._advance_to(self._running[0][0], self._decode_step_s)

    def _advance_to(self, step: float, step_s: float) -> None:
        if not self._step:
            self._first_step_s = max(self._decode_step_s, min(step, 1) * step_s)
        self._seconds += (step - self._step) * step_s
        self._step = step
        while self._running and self._running[0][0] <= step + 1e-6:
            self._count(self._running.pop(0)[1], -1)

    def _count(self, item: WorkItem, sign: int) -> None:
        self._decodes_s += sign * self._decode_s(item)
        self._most_kv_tokens += sign * self._most_tokens_of(item)
        self._shorteners += sign * item.shortens_steps

    def _most_tokens_of(self, item: WorkItem) -> float:
        kept = item.length + item.decodes + self._limits.block_size
        return self._keeps_all * kept + self._bounded_tokens_of(item)

    def _bounded_tokens_of(self, item: WorkItem) -> int:
        """Its windows and states, as the tokens that their blocks would hold."""
        cache, size = self._limits.cache, self._limits.block_size
        if not cache.needs_checkpoints:
            return 0
        snapshot = cache.state_blocks if self._limits.cache_allowance else 0
        return size * (cache.bounded_blocks(item.length + item.decodes, size) + snapshot)

    def _kv_tokens_for(self, newcomer: WorkItem) -> float:
        is_one_off = 2 * newcomer.uncomputed > newcomer.length
        return self._kv_tokens(self._reserved.blocks_for_one_off if is_one_off else self._reserved.blocks)

    def _kv_tokens(self, reserved_blocks: int) -> float:
        return self._share * (self._limits.blocks - reserved_blocks) * self._limits.block_size

    def _fits(self, newcomer: WorkItem) -> bool:
        """Whether the KV cache holds it and the others for as long as it grows, by the rule of `KVCacheManager`."""
        kv_tokens = self._kv_tokens_for(newcomer)
        if self._most_kv_tokens + self._most_tokens_of(newcomer) <= kv_tokens:
            return True
        self.effort += len(self._running)
        tokens, bounded, prefixes = 0.0, 0, set[Prefix]()
        longest_lived = [(self._step + newcomer.decodes, newcomer), *reversed(self._running)]
        for count, (end, item) in enumerate(longest_lived, start=1):
            steps_left = end - self._step
            tokens += item.length + item.decodes - steps_left - (item.prefix in prefixes) * item.prefix.tokens
            prefixes.add(item.prefix)
            growth = min(steps_left, newcomer.decodes) + (self._limits.block_size - 1) / 2
            bounded += self._bounded_tokens_of(item)
            if self._keeps_all * (tokens + count * growth) + bounded > kv_tokens:
                return False
        return True
