"""What the draft model's cache holds of each sequence.

That cache has a twin of each of the model's blocks, so it allocates none. Its KV counts only once the draft model has
written it, and whatever is missing is computed again: after swap, for example, which doesn't copy the twins.
"""

import math
from dataclasses import dataclass

from headway.scheduling.cache.prefix_cache import PrefixCache
from headway.scheduling.limits import DraftModelLimits, State
from headway.scheduling.sequence import Sequence


@dataclass(slots=True)
class Progress:
    blocks: list[int]  # the sequence's list. It gets another if it loses its KV
    computed: int = 0  # of its real tokens. Guesses never count, so nothing has to be rolled back


class DraftCache:
    def __init__(self, prefix_cache: PrefixCache, limits: DraftModelLimits, block_size: int) -> None:
        self._prefix_cache = prefix_cache
        self._size = block_size
        self._progress: dict[Sequence, Progress] = {}
        self._keys: dict[int, bytes] = {}  # by block, whose KV its twin holds. The block itself may have another by now
        self._is_recurrent = limits.state_blocks > 0
        self._free_states = limits.state_sets()
        self._states: dict[Sequence, tuple[State, ...]] = {}  # as in `DraftChunk`

    def with_room(self, sequences: list[Sequence]) -> list[Sequence]:
        """As many of them as there are recurrent states for. Those that have theirs go first."""
        if not self._is_recurrent:
            return sequences
        return sorted(sequences, key=lambda each: each not in self._states)[
            : len(self._states) + len(self._free_states)
        ]

    def computed(self, sequence: Sequence) -> int:
        """Where the draft model would go on. It skips the blocks that it has computed for others."""
        progress = self._progress.get(sequence)
        computed = progress.computed if progress and progress.blocks is sequence.blocks else 0
        if self._is_recurrent:  # it keeps no checkpoints
            return computed
        index, end = computed // self._size, min(len(sequence.block_keys), (len(sequence.token_ids) - 1) // self._size)
        while index < end and self._keys.get(sequence.blocks[index]) == sequence.block_keys[index]:
            index += 1
        return max(computed, index * self._size)

    def begin(self, sequence: Sequence, start: int, end: int, beside: list[Sequence]) -> tuple[State, ...]:
        """Notes that the draft model is to write these positions. Returns the sequence's states."""
        self._progress[sequence] = Progress(sequence.blocks, start)
        for block in sequence.blocks[start // self._size : math.ceil(end / self._size)]:
            self._keys.pop(block, None)
        if self._is_recurrent and sequence not in self._states:
            if not self._free_states:
                self.forget(next(each for each in self._states if each not in beside))
            self._states[sequence] = self._free_states.pop()
        return self._states.get(sequence, ())

    def advance(self, sequence: Sequence, end: int) -> None:
        progress = self._progress[sequence]
        if self._is_recurrent:
            read, written, *others = self._states[sequence]
            self._states[sequence] = written, read, *others
        else:
            # An MTP head's block is complete only with the token after it.
            first = max(0, progress.computed - 1) // self._size
            count = self._prefix_cache.make_keys(sequence, (end - 1) // self._size)
            self._keys.update(zip(sequence.blocks[first:count], sequence.block_keys[first:count], strict=True))
        progress.computed = end

    def follow(self, sequence: Sequence) -> None:
        """Call it after the sequence has given back a loan: its list of blocks is then new, though its KV isn't."""
        self._progress[sequence].blocks = sequence.blocks

    def forget(self, sequence: Sequence) -> None:
        self._progress.pop(sequence, None)
        if states := self._states.pop(sequence, None):
            self._free_states.append(states)
