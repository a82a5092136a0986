"""Swap: the blocks of host memory, and the copies to and from them that the next step will make."""

from collections.abc import Iterable

from headway.scheduling.limits import SwapLimits
from headway.scheduling.plan import Transfer
from headway.scheduling.sequence import Sequence


class SwapSpace:
    """Host memory in which KV can wait, where that is cheaper than computing it again.

    Transfers take effect in the order in which they are decided, so a block can be reused once its copy is queued.
    """

    def __init__(self, limits: SwapLimits) -> None:
        self._block_cost_tokens = limits.block_cost_tokens
        self._free = list(reversed(range(limits.blocks)))
        self._transfers: list[Transfer] = []
        self.unpaid = 0  # how many of those are copies out that no sequence pays for with its own time

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def queued(self) -> int:
        return len(self._transfers)

    def copy_tokens(self, blocks: int) -> float:
        """How many tokens could be computed in the time that so many blocks take to go one way."""
        return blocks * self._block_cost_tokens / 2

    def copy_out(self, block: int, *, is_paid: bool = False) -> int:
        """Copies a block to a free host block, and returns that."""
        self._transfers.append(Transfer(block, host_block := self._free.pop(), to_host=True))
        self.unpaid += not is_paid
        return host_block

    def copy_in(self, blocks: Iterable[int], host_blocks: Iterable[int]) -> None:
        self._transfers += (Transfer(*pair, to_host=False) for pair in zip(blocks, host_blocks, strict=True))

    def give_back(self, host_block: int) -> None:
        self._free.append(host_block)

    def release(self, sequence: Sequence) -> None:
        self._free += reversed(sequence.host_blocks)
        sequence.host_blocks = []

    def take_transfers(self) -> tuple[Transfer, ...]:
        transfers, self._transfers, self.unpaid = tuple(self._transfers), [], 0
        return transfers
