"""Host memory in which a victim's KV can wait, where that is cheaper than computing it again."""

import math

from headway.scheduling.plan import SwapLimits, Transfer
from headway.scheduling.sequence import Sequence


class SwapSpace:
    """Transfers run in the order in which they are decided, so a block can be reused as soon as its copy is queued."""

    def __init__(self, limits: SwapLimits, block_size: int) -> None:
        self._block_cost_tokens = limits.block_cost_tokens
        self._block_size = block_size
        self._free = list(reversed(range(limits.blocks)))
        self._transfers: list[Transfer] = []

    def try_to_save(self, victim: Sequence, tokens_at_stake: int) -> bool:
        """Call it before the victim's blocks are released."""
        count = math.ceil(victim.computed / self._block_size)
        if count > len(self._free) or count * self._block_cost_tokens >= tokens_at_stake:
            return False
        victim.host_blocks = [self._free.pop() for _ in range(count)]
        self._queue(victim, first=0, to_host=True)
        return True

    def restore(self, sequence: Sequence, first: int) -> None:
        """Call it once the sequence has blocks again. Those before `first` have their KV already."""
        self._queue(sequence, first, to_host=False)
        self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        self._free += reversed(sequence.host_blocks)
        sequence.host_blocks = []

    def take_transfers(self) -> tuple[Transfer, ...]:
        transfers, self._transfers = tuple(self._transfers), []
        return transfers

    def _queue(self, sequence: Sequence, first: int, *, to_host: bool) -> None:
        pairs = zip(sequence.blocks[first:], sequence.host_blocks[first:], strict=False)  # the last may hold no KV yet
        self._transfers += (Transfer(block, host_block, to_host) for block, host_block in pairs)
