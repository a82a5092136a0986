"""A request, as the scheduler sees it."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]
Rank = tuple[int, float, int]

PLACEHOLDER = -1
"""Stands for a token that a step in flight is still sampling."""


@dataclass(eq=False, slots=True)
class Sequence:
    """Tokens, and a count of those whose KV is computed. Prefill, decode and resume all just advance that count."""

    id: int
    priority: int
    arrival_s: float
    token_ids: list[int]
    max_length: int
    stop_token_ids: frozenset[int] = frozenset()
    computed: int = 0  # advances when a step is planned, not when it ends
    decoding: bool = False  # its KV has caught up with its tokens once, so each step now adds just one
    blocks: list[int] = field(default_factory=list)
    host_blocks: list[int] = field(default_factory=list)  # its KV, while that is swapped out
    preemptions: int = 0
    first_scheduled_s: float | None = None

    @property
    def rank(self) -> Rank:
        """Lower is better. It never changes, so two sequences can't take turns at evicting each other."""
        return self.priority, self.arrival_s, self.id

    @property
    def uncomputed(self) -> int:
        return len(self.token_ids) - self.computed

    @property
    def awaits_last_token(self) -> bool:
        return len(self.token_ids) >= self.max_length

    def accept(self, position: int, token_id: int) -> FinishReason | None:
        """Replace a placeholder with the sampled token, and say whether the sequence ends there."""
        self.token_ids[position] = token_id
        if token_id in self.stop_token_ids:
            return "stop"
        return "length" if position + 1 >= self.max_length else None
