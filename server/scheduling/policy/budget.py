"""The budget of one step, in tokens and in time. It decides how long a chunk of a prompt may be."""

import bisect
import math
from typing import NamedTuple

from headway.scheduling.cost import StepCost
from headway.scheduling.limits import Limits
from headway.scheduling.plan import DraftPlan, ImageSpan
from headway.scheduling.sequence import PLACEHOLDER, Sequence

SLACK_USED = 0.9  # the rest is for the cost model's error
LEAD_USED = 0.6  # of a buffered stream's lead. With the rest, it outlasts a step that the machine holds up
WITHIN_REACH = 2  # a target still holds worse priorities back if the step without them overshoots it by this factor
WORSE_DECODES = 0.38  # of --max-step-ms, that they may add to a step. Unlike prompts, they gain little from more
LONGEST_SLICE_S = 0.1  # of encoding. Aborts and listings of the queue wait for its end


class Slice(NamedTuple):
    """A step's time for encoding an image."""

    sequence: Sequence
    image: ImageSpan
    seconds: float
    tokens: int  # that would take as long
    is_reserved: bool


class StepBudget:
    """Hands out one step's tokens, best first. A sequence that is preempted later in the same plan loses its grant."""

    def __init__(self, limits: Limits, cost: StepCost, start_s: float) -> None:
        self._limits = limits
        self._cost = cost
        self._start_s = start_s
        self.grants: dict[Sequence, int] = {}
        self.reserved: set[Sequence] = set()
        self.drafts: dict[Sequence, list[int]] = {}
        self.drafting: DraftPlan | None = None
        self.slice: Slice | None = None
        self.tokens = 0
        self.seconds = cost.empty_step_s
        self._level = -math.inf
        self._prompt_level: float | None = None
        self._writers: dict[object, Sequence] = {}  # of prompts, by the block in which their grants begin
        self._unheeded: list[Sequence] = []  # granted, but not yet reflected in the limits below
        self._prompt_limit_s = math.inf  # by the targets so far that can be met
        self._target_limit_s = math.inf  # by those too that can nearly be met
        self._better_limit_s = math.inf  # by better levels
        self._decode_limit_s = math.inf  # by those, for decodes
        self._stream_limit_s = math.inf  # by --max-step-ms
        self._serves_a_stream = False
        self._is_awaited = False  # it gives somebody a token that isn't buffered

    @property
    def only_decodes(self) -> bool:
        return bool(self.grants) and not (self._writers or self.reserved or self.slice)

    def offer(self, sequence: Sequence) -> int:
        """How many tokens the sequence may have. Ask in the order of `Candidates`."""
        most = min(sequence.uncomputed, max(0, self._limits.step_tokens - self.tokens))
        least = sequence.least_chunk(sequence.computed) if sequence.whole_runs else 1
        if self.seconds + self._chunk_s(sequence, least) > self._limit_at_level_of(sequence):
            return 0
        return most if sequence.decoding else self._offer_to_prompt(sequence, least, most)

    def has_room_for(self, decodes: list[Sequence]) -> bool:
        """Whether `offer` would give a token to each of a level's decodes."""
        if self.reserved or self.tokens + len(decodes) > self._limits.step_tokens:
            return False
        limit_s = self._limit_at_level_of(decodes[0])
        return limit_s == math.inf or self.seconds + self._decodes_s(decodes) <= limit_s

    def grant_decodes(self, decodes: list[Sequence]) -> None:
        self.grants |= dict.fromkeys(decodes, 1)
        self.tokens += len(decodes)
        self.seconds += self._decodes_s(decodes)
        self._unheeded += decodes

    def already_covers(self, sequence: Sequence) -> bool:
        """Whether a sequence before it in the order has been granted the same tokens, in a block that they share."""
        return bool(self._writers) and self._writers.get(self._next_block(sequence)) in self.grants

    def grant(self, sequence: Sequence, tokens: int) -> None:
        self._add(sequence, tokens)
        if not sequence.decoding:
            self._writers[self._next_block(sequence)] = sequence
            if self._prompt_level is None:
                self._prompt_level = self._level
        if tokens == sequence.uncomputed:
            self._unheeded.append(sequence)

    def reserve(self, sequence: Sequence, tokens: int) -> None:
        """Like `grant`, but out of order, and with no say in what else the step holds."""
        self._add(sequence, tokens)
        self.reserved.add(sequence)

    def grant_slice(self, sequence: Sequence, image: ImageSpan) -> None:
        """Gives what is left of the step to encoding an image. Nobody can have a grant after that."""
        longest_s = min(self._limits.max_step_s, LONGEST_SLICE_S)
        self._add_slice(sequence, image, min(self.limit_s() - self.seconds, longest_s), is_reserved=False)

    def reserve_slice(self, sequence: Sequence, image: ImageSpan, tokens: int) -> None:
        """Like `reserve`, for as long as these tokens would take."""
        self._add_slice(sequence, image, min(self._cost.chunk_s(0, tokens), LONGEST_SLICE_S), is_reserved=True)

    def add_draft(self, sequence: Sequence, draft: list[int]) -> None:
        """Add guessed tokens to the step. Call it once the grants are final."""
        self.drafts[sequence] = draft
        positions = range(sequence.computed + 1, sequence.computed + 1 + len(draft))
        self.seconds += sum(self._cost.chunk_s(position, 1) + sequence.sampling_s for position in positions)

    def revoke(self, sequence: Sequence) -> None:
        if tokens := self.grants.pop(sequence, 0):
            self.reserved.discard(sequence)
            self.tokens -= tokens
            self.seconds -= self._chunk_s(sequence, tokens)

    def limit_s(self) -> float:
        """How long prompts or drafts may make the step."""
        self._heed_targets()
        if self._serves_a_stream and self._stream_limit_s == math.inf:
            # On a slow machine the decodes alone exceed the limit. The rest still has to advance.
            least_s = self._cost.least_room_s(self._limits.least_prompt_tokens)
            self._stream_limit_s = max(self._limits.max_step_s, self.seconds + least_s)
        return min(self._stream_limit_s, self._prompt_limit_s, self._better_limit_s)

    def _add(self, sequence: Sequence, tokens: int) -> None:
        self.revoke(sequence)
        self.grants[sequence] = tokens
        self.tokens += tokens
        self.seconds += self._chunk_s(sequence, tokens)

    def _add_slice(self, sequence: Sequence, image: ImageSpan, seconds: float, *, is_reserved: bool) -> None:
        if not self.slice:
            token_s = self._cost.speed(self._limits.slots, self._limits.step_tokens).prompt_token_s
            self.slice = Slice(sequence, image, max(seconds, 0), max(1, round(seconds / token_s)), is_reserved)
            self.seconds += self.slice.seconds

    def _chunk_s(self, sequence: Sequence, tokens: int) -> float:
        start = sequence.computed
        return self._cost.chunk_s(start, tokens) + sequence.rows_sampled(start, tokens) * sequence.sampling_s

    def _decodes_s(self, decodes: list[Sequence]) -> float:
        mean_start = sum([each.computed for each in decodes]) / len(decodes)  # a decode's cost is linear in that
        return len(decodes) * self._cost.chunk_s(mean_start, 1) + sum([each.sampling_s for each in decodes])

    def _limit_at_level_of(self, sequence: Sequence) -> float:
        """How long the sequence may make the step, as far as better levels are concerned."""
        if sequence.level > self._level:
            self._begin_level(sequence.level)
        return min(self._better_limit_s, self._decode_limit_s) if sequence.decoding else self._better_limit_s

    def _next_block(self, sequence: Sequence) -> object:
        """Windows are shared only once they are written, so until then a block is known by its key."""
        index = sequence.computed // self._limits.block_size
        if sequence.blocks:
            return sequence.blocks[index]
        return sequence.block_keys[index] if index < len(sequence.block_keys) else sequence

    def _begin_level(self, level: float) -> None:
        self._heed_targets()
        self._level, self._better_limit_s = level, min(self._better_limit_s, self._target_limit_s)
        if self._prompt_level is not None:  # a step's time grows with its tokens, and that prompt has to wait for it
            self._better_limit_s = min(self._better_limit_s, self._limit_beside_prompts())
        if self._is_awaited:  # streamed or not, better work shouldn't crawl along at the pace of worse work's steps
            longest_s, least_s = self._limits.max_step_s, self._cost.empty_step_s
            self._better_limit_s = min(self._better_limit_s, max(longest_s, self.seconds + least_s))
            self._decode_limit_s = min(self._decode_limit_s, self.seconds + max(WORSE_DECODES * longest_s, least_s))

    def _limit_beside_prompts(self) -> float:
        if self._limits.prompts_run_alone:
            return 0
        arrivals_s = (each.arrival_s for each in self._writers.values() if each.released_s is None)
        waited_s = max(0, self._start_s - max(arrivals_s, default=-math.inf))
        return self.seconds + self._limits.first_token_delay * (waited_s + self.seconds)

    def _offer_to_prompt(self, sequence: Sequence, least: int, most: int) -> int:
        room_s = self.limit_s() - self.seconds
        fitting = bisect.bisect_right(range(1, most + 1), room_s, key=lambda tokens: self._chunk_s(sequence, tokens))
        always_advances = self._prompt_level is None and most > 0  # the first prompt does, even past the step's tokens
        return max(least * always_advances, sequence.chunk_within(fitting))

    def _heed_targets(self) -> None:
        """Called once a level's decodes are all in, since only then is it known which targets can be met."""
        shortest_s = self.seconds + self._cost.chunk_s(0, 1)
        for sequence in self._unheeded:
            targets = sequence.targets
            self._is_awaited |= not targets.paced
            self._serves_a_stream |= targets.streamed and not targets.paced and sequence.decoding
            if sequence.has_targets:
                limit_s = self._limit_for(sequence, shortest_s)
                if limit_s >= shortest_s:
                    self._prompt_limit_s = min(self._prompt_limit_s, limit_s)
                if limit_s >= self.seconds / WITHIN_REACH:
                    self._target_limit_s = min(self._target_limit_s, limit_s)
        self._unheeded.clear()

    def _limit_for(self, sequence: Sequence, shortest_s: float) -> float:
        """The longest step that meets its target. If its token will be late anyway, its gap is the target."""
        targets, due_s = sequence.targets, sequence.due_s
        if sequence.token_ids[-1] == PLACEHOLDER:  # that token will be ready when this step starts
            due_s = targets.release_s(sequence.arrival_s, sequence.released_s, self._start_s) + targets.gap_s
        slack_s = due_s - self._start_s
        if SLACK_USED * slack_s < shortest_s:
            return SLACK_USED * targets.gap_s if sequence.decoding else math.inf
        return max(LEAD_USED * slack_s, shortest_s) if targets.paced and sequence.decoding else SLACK_USED * slack_s
