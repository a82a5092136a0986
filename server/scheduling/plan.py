"""What the scheduler tells the runner: plain, immutable values."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Chunk:
    """The next tokens of one sequence. The last may be a placeholder for what the previous step samples."""

    sequence_id: int
    start: int
    token_ids: tuple[int, ...]
    blocks: tuple[int, ...]
    samples: bool  # the chunk reaches the sequence's end, so its logits give a new token

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


@dataclass(frozen=True, slots=True)
class Transfer:
    """A copy of one KV block to the host, or back."""

    block: int
    host_block: int
    to_host: bool


@dataclass(frozen=True, slots=True)
class StepPlan:
    chunks: tuple[Chunk, ...]
    transfers: tuple[Transfer, ...] = ()  # they run in this order, and before the chunks
    started: tuple[int, ...] = ()  # the sequences whose first step this is
    priority: float = 0  # the best in it
    expected_s: float = 0

    def __bool__(self) -> bool:
        return bool(self.chunks or self.transfers)
