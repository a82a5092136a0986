"""Foresees how sequences will grow, so that none is admitted only to be evicted again."""

import itertools
import math
from collections.abc import Iterable, Iterator

from headway.scheduling.cache.block_pool import BlockPool
from headway.scheduling.cache.bounded import BoundedCaches
from headway.scheduling.limits import Limits
from headway.scheduling.sequence import Sequence
from headway.scheduling.sorted_queue import SortedQueue

DECAY = 0.98  # the weight that earlier answers' lengths keep when another ends


class AnswerLengths:
    """Learns how long answers run, as if they could end at any token alike. `max_tokens` is often far too high."""

    def __init__(self) -> None:
        self._tokens, self._endings = 256.0, 1.0

    @property
    def typical(self) -> int:
        return math.ceil(self._tokens / self._endings)

    def learn(self, tokens: int, *, cut_off: bool) -> None:
        """Learns from an answer that could have ended by itself. One that was cut off shows that they run longer."""
        self._tokens = DECAY * self._tokens + tokens
        self._endings = max(DECAY * self._endings + (not cut_off), 0.01)


class Growth:
    """Predicts the peak use of the KV cache. It counts in tokens, so a block counts as `block_size` of them."""

    def __init__(self, pool: BlockPool, holders: SortedQueue[Sequence], bounded: BoundedCaches, limits: Limits) -> None:
        self.answer_lengths = AnswerLengths()
        self._pool = pool
        self._holders = holders
        self._bounded = bounded
        self._costs = limits.cache
        self._size = limits.block_size

    def would_last(self, newcomer: Sequence, shared: list[int], reserve: int) -> bool:
        """Whether it can grow beside the holders that it can't evict."""
        horizon = self.expected(newcomer)
        if self._fits_anyway(newcomer, horizon, self._pool.free - reserve):
            return True
        priority = newcomer.claim[0]
        rivals = list(itertools.takewhile(lambda holder: holder.claim[0] <= priority, self._holders))
        growths = {each: min(self.expected(each), horizon) for each in (newcomer, *rivals)}
        longest_lived = sorted(growths, key=growths.__getitem__, reverse=True)
        # Use peaks just before one of them ends. Those that outlive it have then grown as much as it has.
        tokens_now = self._tokens_so_far((each, each.blocks or shared) for each in longest_lived)
        peak = bounded = 0.0
        for count, (each, tokens) in enumerate(zip(longest_lived, tokens_now, strict=True), start=1):
            bounded += self._bounded.peak(each, growths[each]) * self._size
            kept = tokens + count * (growths[each] + (self._size - 1) / 2)
            peak = max(peak, bounded + kept * self._costs.keeps_all)
        return not rivals or peak <= (self._pool.size - reserve) * self._size

    def _fits_anyway(self, newcomer: Sequence, horizon: int, free: int) -> bool:
        """A quick answer for a cache with room for everyone to grow as long as the newcomer does."""
        own = self._costs.keeps_all * len(newcomer.token_ids) + self._bounded.peak(newcomer, 0) * self._size
        each = self._costs.tables * (horizon + self._size) + self._costs.state_blocks * self._size
        return own + (len(self._holders) + 1) * each <= free * self._size

    def _tokens_so_far(self, holdings: Iterable[tuple[Sequence, list[int]]]) -> Iterator[int]:
        """A running total of the sequences' tokens, in which a shared block counts once."""
        tokens, seen = 0, set[int]()
        for sequence, blocks in holdings:
            tokens += len(sequence.token_ids) - len(seen.intersection(blocks)) * self._size
            seen.update(blocks)
            yield tokens

    def expected(self, sequence: Sequence) -> int:
        most = sequence.max_length - 1 - len(sequence.token_ids)  # the last token needs no KV
        so_far = len(sequence.token_ids) - sequence.prompt_length  # an answer that has run long is likely to run on
        return min(most, max(self.answer_lengths.typical, so_far)) if sequence.stop_token_ids else most
