"""Prefix caching: sequences that begin alike hold the same blocks.

A block gets its key as soon as it is allocated, before its KV exists. So sequences that arrive together share it too:
whichever of them has the next turn writes it, and the others skip it.
"""

import itertools
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from hashlib import blake2b

from headway.scheduling.cache.block_pool import BlockPool, Evicted
from headway.scheduling.cache.host_tier import HostTier
from headway.scheduling.limits import Limits
from headway.scheduling.plan import Chunk
from headway.scheduling.sequence import PLACEHOLDER, Sequence

KEY_BYTES = 32


class PrefixCache:
    def __init__(self, pool: BlockPool, host_tier: HostTier, limits: Limits) -> None:
        self._pool = pool
        self._host_tier = host_tier
        self._block_size = limits.block_size
        self._keeps_all = limits.cache.keeps_all
        self._saved_by_restoring = limits.block_size - limits.swap.block_cost_tokens / 2  # tokens' time, for a block

    def match(self, sequence: Sequence) -> list[int]:
        """The blocks that a sequence without any could share."""
        found = []
        for key in self._keys(sequence, self._shareable(sequence)):
            number = self._pool.by_key.get(key)
            # A copy from swap into an unwritten block could undo what another holder has written so far.
            if number is None or (sequence.host_blocks and not self._pool.blocks[number].written):
                break
            found.append(number)
        return found

    def first_unwritten(self, sequence: Sequence) -> int:
        """The position from which it would have to compute."""
        numbers, index = sequence.blocks or self.match(sequence), sequence.computed // self._block_size
        end = min(len(numbers), self._shareable(sequence))
        while index < end and self._pool.blocks[numbers[index]].written:
            index += 1
        return max(sequence.computed, index * self._block_size)

    def count_written(self, sequence: Sequence) -> int:
        """How many blocks it could skip, as far as the layers that keep every token are concerned. All have keys."""
        count = self.first_unwritten(sequence) // self._block_size if self._keeps_all else self._shareable(sequence)
        return self.make_keys(sequence, count)

    def on_host(self, sequence: Sequence, position: int, most: int = 2**31) -> list[Evicted]:
        """The blocks that the host tier has of it, from the one with that position up to the first gap."""
        first, end = position // self._block_size, self._shareable(sequence)
        if not self._host_tier.is_on or first >= end:
            return []
        keys = itertools.islice(self._keys(sequence, min(end, first + most)), first, None)
        return list(filter(None, itertools.takewhile(bool, map(self._host_tier.find, keys))))

    def expected_start(self, sequence: Sequence) -> int:
        """Computing it from this position would take as long as it needs with both tiers' help."""
        start = self.first_unwritten(sequence)
        return start + max(0, int(len(self.on_host(sequence, start)) * self._saved_by_restoring))

    def publish(self, sequence: Sequence) -> None:
        """Gives keys to the blocks that a sequence has just got, so that others can share them."""
        self._publish(sequence, self._shareable(sequence))
        if self._keeps_all and (whole_blocks := (sequence.prompt_length - 1) // self._block_size):
            self._pool.blocks[sequence.blocks[whole_blocks - 1]].ends_a_prompt = True

    def hits(self, sequence: Sequence, shared: list[int]) -> list[int]:
        """The matches that it comes back for. Choices that start together have none, nor has a victim that resumes."""
        return (
            [number for number in shared if number in self._pool.cached] if sequence.first_scheduled_s is None else []
        )

    def is_next_turn(self, hits: list[int]) -> bool:
        """Whether they hold all of an earlier prompt, as a conversation's do, and not only a common beginning."""
        return any(self._pool.blocks[number].ends_a_prompt for number in reversed(hits))

    def leave_behind(self, sequence: Sequence) -> None:
        """Gives keys to a sequence's blocks before their release. An answer waits for this: decoding hashes nothing."""
        self._publish(sequence, sequence.computed // self._block_size)

    def set_written(self, chunks: Iterable[Chunk]) -> None:
        """Notes that the KV will exist of the blocks that the chunks complete without their drafts."""
        size = self._block_size
        for chunk in chunks:
            first, end = chunk.start // size, (chunk.start + len(chunk.token_ids) - chunk.drafted) // size
            if first < end:
                for number in chunk.blocks[first:end]:
                    self._pool.blocks[number].written = True

    def take_back(self, chunks: Iterable[Chunk]) -> None:
        """Notes that an abandoned step has written nothing. A sequence that ended meanwhile has published its part."""
        size = self._block_size
        for chunk in chunks:
            completed = (table[chunk.start // size : (chunk.end - chunk.drafted) // size] for table in chunk.tables)
            for number in itertools.chain(*completed, *(state for _, state in chunk.saves)):
                self._pool.blocks[number].written = False

    def make_keys(self, sequence: Sequence, count: int) -> int:
        """Extends its `block_keys` toward this count, and returns how many of them it has up to there."""
        deque(self._new_keys(sequence, count), maxlen=0)
        return min(count, len(sequence.block_keys))

    def _publish(self, sequence: Sequence, count: int) -> None:
        for number in sequence.blocks[: sequence.computed // self._block_size]:
            self._pool.blocks[number].written = True  # by its own steps, or by a copy from swap that runs before any
        for number, key in zip(sequence.blocks, self._keys(sequence, count), strict=False):
            if self._pool.blocks[number].key != key:
                self._pool.set_key(number, key)

    def _shareable(self, sequence: Sequence) -> int:
        """How many of its blocks. It has to compute its last token itself, for the logits."""
        return (len(sequence.token_ids) - 1) // self._block_size

    def _keys(self, sequence: Sequence, count: int) -> Iterator[bytes]:
        """Its blocks' keys, each a hash of the scope and all tokens and images up to there. Each is made once."""
        return itertools.chain(itertools.islice(sequence.block_keys, count), self._new_keys(sequence, count))

    def _new_keys(self, sequence: Sequence, count: int) -> Iterator[bytes]:
        if sequence.cache_scope is None:
            return
        keys, size = sequence.block_keys, self._block_size
        for index in range(len(keys), count):
            token_ids = sequence.token_ids[index * size : (index + 1) * size]
            if PLACEHOLDER in token_ids:
                return
            parent = (
                keys[-1] if keys else blake2b(sequence.cache_scope, digest_size=KEY_BYTES, person=b"scope").digest()
            )
            images = _images_in(sequence, index * size, (index + 1) * size) if sequence.images else b""
            keys.append(blake2b(parent + array("q", token_ids).tobytes() + images, digest_size=KEY_BYTES).digest())
            yield keys[-1]


def _images_in(sequence: Sequence, start: int, end: int) -> bytes:
    """Placeholders look alike, whichever image they stand for. And text may spell some that stand for none."""
    shown = (image for image in sequence.images if image.overlaps(start, end))
    return b"".join(image.key + array("q", [image.start]).tobytes() for image in shown)
