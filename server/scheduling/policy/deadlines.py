"""Moves sequences in the order as time passes: when a first token can't be on time, or a stream's lead runs out."""

import math

from headway.scheduling.cache.manager import KVCacheManager
from headway.scheduling.cost import StepCost
from headway.scheduling.limits import Limits
from headway.scheduling.policy.ranking import Ranking
from headway.scheduling.sequence import Sequence
from headway.scheduling.sorted_queue import SortedQueue

# Under overload, the earliest deadline is always one that can barely be met. Without caution, each would just miss.
CAUTION = 1.25
MARGIN_STEPS = 3  # the step under way, one that is planned behind it, and the stream's own
BOOKABLE = 0.7  # of the rate of decoding; the rest is for prompts


class Deadlines:
    """Reviews each sequence that has a target when its time is due, so a step never goes through all that wait."""

    def __init__(self, ranking: Ranking, kv_cache: KVCacheManager, cost: StepCost, limits: Limits) -> None:
        self._ranking = ranking
        self._kv_cache = kv_cache
        self._cost = cost
        self._limits = limits
        self._reviews: SortedQueue[Sequence] = SortedQueue()
        self._paced: set[Sequence] = set()

    @property
    def margin_s(self) -> float:
        """The lead at which a buffered stream returns to its place. It leaves that place at twice as much."""
        return MARGIN_STEPS * self._cost.alone_s(0, self._limits.step_tokens, self._limits.step_tokens)

    def watch(self, sequence: Sequence) -> None:
        """Review it before the next plan. Call it for a new sequence, and after any change to one."""
        if sequence.has_targets:
            self._reviews.put(sequence, (-math.inf, sequence.id))

    def take_over(self, stream: Sequence) -> None:
        if stream.targets.paced:
            self._paced.add(stream)

    def forget(self, sequence: Sequence) -> None:
        self._reviews.discard(sequence)
        self._paced.discard(sequence)

    def review_due(self, now_s: float) -> None:
        while sequence := self._reviews.first_due(now_s):
            self._review(sequence, now_s)

    def is_booked_up_for(self, newcomer: Sequence) -> bool:
        """Whether buffered streams will need all that they lend out, and the newcomer's tenant has its share."""
        streams = [each for each in self._paced if each.priority == newcomer.priority and not each.paused]
        own = [each for each in streams if each.tenant.name == newcomer.tenant.name]
        weights = {each.tenant.name: each.tenant.weight for each in (*streams, newcomer)}
        speed = self._cost.speed(self._limits.slots, self._limits.step_tokens)
        bookable_per_s = BOOKABLE * self._limits.slots / speed.decode_step_s
        own_share = newcomer.tenant.weight / sum(weights.values())
        return _tokens_per_s(streams) >= bookable_per_s and _tokens_per_s(own) >= own_share * bookable_per_s

    def note_token(self, sequence: Sequence, now_s: float, *, is_first: bool) -> None:
        targets = sequence.targets
        if is_first:
            in_time = now_s <= sequence.arrival_s + targets.first_token_s
            sequence.on_target = in_time and targets.gap_s >= self._cost.alone_s(sequence.computed, 1, 1)
            if targets.paced and sequence.on_target:
                self._paced.add(sequence)
        if is_first or targets.paced or not sequence.has_slot:
            self._review(sequence, now_s)

    def _review(self, sequence: Sequence, now_s: float) -> None:
        self._reviews.discard(sequence)
        if not (queue := self._ranking.queue_of.get(sequence)):
            return
        start = self._kv_cache.expected_start(sequence)
        work_s = self._cost.alone_s(start, len(sequence.token_ids) - start, self._limits.step_tokens)
        cautious_s = work_s * CAUTION * self._prompt_stretch(sequence.level)
        next_s = math.inf
        if sequence.released_s is None:
            next_s = sequence.due_s - (work_s if sequence.computed else cautious_s)
            sequence.on_target = now_s < next_s < math.inf
        elif sequence.targets.paced:
            return_s = sequence.due_s - cautious_s - self.margin_s
            sequence.ahead = now_s < return_s - (0 if sequence.ahead else self.margin_s)
            next_s = return_s if sequence.ahead else math.inf
        if now_s < next_s < math.inf:
            self._reviews.put(sequence, (next_s, sequence.id))
        if not sequence.has_slot or queue.tier.level != sequence.level:
            self._ranking.file(sequence)

    def _prompt_stretch(self, level: float) -> float:
        """How much longer a prompt takes beside the running sequences that it can't displace."""
        if not (others := self._ranking.running_levels.bisect_right(level)):
            return 1
        decodes_s = self._cost.speed(others, self._limits.step_tokens).decode_step_s
        least_s = self._cost.least_room_s(self._limits.least_prompt_tokens)
        return 1 + decodes_s / max(self._limits.max_step_s - decodes_s, least_s)


def _tokens_per_s(streams: list[Sequence]) -> float:
    return sum(1 / stream.targets.gap_s for stream in streams)
