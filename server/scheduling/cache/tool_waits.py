"""Conversations that wait for a tool's result. They are about to come back, so their prefixes are evicted last.

Only the frontend can tell whether an answer ends in tool calls, and the next plan may well be made before it has. So
every answer that might begins a wait, and the frontend ends the waits of those that don't.
"""

from typing import NamedTuple

from headway.scheduling.cache.block_pool import BlockPool
from headway.scheduling.cache.host_tier import HostTier
from headway.scheduling.sequence import Sequence

TOOL_WAIT_S = 300  # enough for a build, or for a person to allow the call
MAX_TOOL_WAITS = 1024
MAX_EXPIRING_KEYS = 4096  # for one plan, so that the first request after a long pause doesn't wait for them all


class ToolWait(NamedTuple):
    keys: list[bytes]  # of the blocks that the next turn goes on from, the first to be evicted first
    priority: int
    until_s: float
    history_blocks: int  # that the next turn repeats, however the template writes this answer
    history_key: bytes  # of the last of those
    prompt_length: int

    def is_ended_by(self, sequence: Sequence) -> bool:
        """Whether that is the next turn, and not a retry or another choice."""
        keys, index = sequence.block_keys, self.history_blocks - 1
        return sequence.prompt_length > self.prompt_length and index < len(keys) and keys[index] == self.history_key


class ToolWaits:
    """Keeps the pool's `expected_keys`. A wait ends with its conversation's next turn, or after `TOOL_WAIT_S`."""

    def __init__(self, pool: BlockPool, host_tier: HostTier, block_size: int) -> None:
        self._pool = pool
        self._host_tier = host_tier
        self._block_size = block_size
        self._waits: dict[int, ToolWait] = {}  # by the id of the sequence that made the calls, the oldest first

    def begin(self, sequence: Sequence, keys: list[bytes]) -> None:
        """Call it before the blocks with these keys are released."""
        blocks = (sequence.prompt_length - max(1, sequence.generation_prompt_tokens)) // self._block_size
        if not 0 < blocks <= len(sequence.block_keys):
            return
        self.end(sequence.id)  # it may have been here before, and on another replica in between
        self._pool.expected_keys.update(keys)
        until_s, history_key = self._pool.cached.now_s + TOOL_WAIT_S, sequence.block_keys[blocks - 1]
        wait = ToolWait(keys, sequence.priority, until_s, blocks, history_key, sequence.prompt_length)
        self._waits[sequence.id] = wait
        if len(self._waits) > MAX_TOOL_WAITS:
            self.end(max(self._waits, key=lambda each: self._waits[each].priority))  # the oldest of the worst

    def end(self, sequence_id: int) -> None:
        if not (wait := self._waits.pop(sequence_id, None)):
            return
        expected = self._pool.expected_keys
        for key in wait.keys:
            if (others := expected.pop(key) - 1) > 0:
                expected[key] = others
            else:
                self._pool.stop_expecting(key)
                self._host_tier.stop_expecting(key)

    def end_earlier_turns(self, sequence: Sequence) -> None:
        for sequence_id in [each for each, wait in self._waits.items() if wait.is_ended_by(sequence)]:
            self.end(sequence_id)

    def expire(self, now_s: float) -> None:
        keys = 0
        while self._waits and keys < MAX_EXPIRING_KEYS:
            sequence_id, oldest = next(iter(self._waits.items()))
            if now_s <= oldest.until_s:
                return
            keys += len(oldest.keys)
            self.end(sequence_id)
