"""A step's plan, which the scheduler gives the runner. It is plain data."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from headway.scheduling.limits import State

Preemption = Literal["slot", "swap", "recompute"]
"""What a victim loses: its slot alone, or also its KV, which is then swapped out or has to be computed again."""

CONFIDENCE_BANDS = 8


class ImageSpan(Struct, frozen=True, array_like=True):
    """Where an image stands in a prompt. Its features take the place of its placeholder tokens' embeddings."""

    key: bytes  # a hash, which two images share only if they may share their features
    runs: tuple[tuple[int, int], ...]  # the start and end of each run of placeholders. Features fill them in order
    grid: tuple[int, int] = (0, 0)  # their rows and columns, for a model whose positions go by those

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def end(self) -> int:
        return self.runs[-1][1]

    @property
    def tokens(self) -> int:
        return sum(end - start for start, end in self.runs)

    def overlaps(self, start: int, end: int) -> bool:
        return self.start < end and start < self.end


class Chunk(Struct, frozen=True, gc=False):
    """The next tokens of one sequence. The last may be a placeholder for what the previous step samples."""

    sequence_id: int
    start: int
    token_ids: tuple[int, ...]
    blocks: Sequence[int]  # its first block table. Tables may grow later, but any other change makes this a new list
    samples: bool  # the chunk reaches the sequence's end, so its logits give a new token
    drafted: int = 0  # so many of its last tokens are guesses beyond that end, and each gives one more
    recomputed: int = 0  # so many of its tokens had KV before, and lost it
    lora_id: int = 0
    other_tables: tuple[Sequence[int], ...] = ()
    state: State = ()  # the one before its first token, unless that is its sequence's first
    saves: tuple[tuple[int, State], ...] = ()  # the states that it writes, each with the position that it comes before
    images: tuple[ImageSpan, ...] = ()  # all of its sequence's, in order. Those that it overlaps are encoded
    second_segment: int = 0  # the position at which the second text of a pair begins, if it is one

    @property
    def tables(self) -> tuple[Sequence[int], ...]:
        return self.blocks, *self.other_tables

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def draft(self) -> tuple[int, ...]:
        return self.token_ids[len(self.token_ids) - self.drafted :]


class DraftChunk(Struct, frozen=True, gc=False):
    """The next tokens of one sequence for the draft model, and how many it may guess after them."""

    sequence_id: int
    start: int
    token_ids: tuple[int, ...]
    blocks: Sequence[int]
    guesses: int
    chance: float  # that a guess is right, if those before it are
    chances: tuple[float, ...]  # the same, once its band of confidence is known
    states: tuple[State, ...]  # the one before its tokens, the one after them, and two for guesses


@dataclass(frozen=True, slots=True)
class DraftPlan:
    """The draft model's part of a step. A price is in the tokens that the engine would give in the same time."""

    chunks: tuple[DraftChunk, ...]
    check_price: float  # of checking a guess
    guess_price: float  # of making one
    pass_price: float  # of a pass of the draft model, besides its guesses


@dataclass(frozen=True, slots=True)
class Encoding:
    """A slice of time for encoding one of a sequence's images. The next slice goes on where it has stopped."""

    sequence_id: int
    key: bytes
    seconds: float
    priority: float
    dropped: tuple[bytes, ...] = ()  # images whose features, or unfinished work, are to be freed first


class Guess(NamedTuple):
    token_id: int
    confidence: float  # its probability, by the draft model
    is_kept: bool  # else it isn't worth checking, and is its draft's last


def band_of(confidence: float) -> int:
    return min(int(confidence * CONFIDENCE_BANDS), CONFIDENCE_BANDS - 1)


class Drafted(NamedTuple):
    """What came of a `DraftPlan`."""

    guesses: dict[int, list[Guess]]  # by sequence id
    passes: list["StepPlan"]


@dataclass(frozen=True, slots=True)
class Transfer:
    """A copy of one KV block to the host, or back."""

    block: int
    host_block: int
    to_host: bool


@dataclass(frozen=True, slots=True)
class Move:
    """A note that a sequence has got a slot, or was preempted."""

    sequence_id: int
    preemption: Preemption | None = None


@dataclass(frozen=True)
class StepPlan:
    """What the runner is to do in one step. It is false if that is nothing."""

    chunks: tuple[Chunk, ...]
    transfers: tuple[Transfer, ...] = ()  # they run in this order, and before the chunks
    started: tuple[int, ...] = ()  # the sequences whose first step this is
    priority: float = 0  # the best in it
    expected_s: float = 0
    may_overlap: bool = True  # else it has to be committed before the next plan is made
    moves: tuple[Move, ...] = ()  # since the last plan; even an empty one may have some
    starved: tuple[int, ...] = ()  # the sequences that are in it only by the starvation guard
    drafting: DraftPlan | None = None  # it runs after the transfers. Until then, the chunks' drafts are placeholders
    encoding: Encoding | None = None  # it comes before all else, and even an empty plan may have it

    def __bool__(self) -> bool:
        return bool(self.chunks or self.transfers)

    @cached_property
    def sequence_ids(self) -> list[int]:
        return [chunk.sequence_id for chunk in self.chunks]

    @cached_property
    def tokens(self) -> int:
        return sum([len(chunk.token_ids) for chunk in self.chunks])

    @property
    def has_one_token_each(self) -> bool:
        """True of most steps on a GPU. They have hundreds of chunks, so shortcuts for them pay."""
        return self.tokens == len(self.chunks)


def split_drafts(chunks: Iterable[Chunk]) -> list[Chunk]:
    """The same tokens, with each of a drafted chunk's as a decode of its own."""
    parts: list[Chunk] = []
    for chunk in chunks:
        if chunk.drafted:
            tokens = enumerate(chunk.token_ids, chunk.start)
            parts += (replace(chunk, start=at, token_ids=(each,), drafted=0, recomputed=0) for at, each in tokens)
        else:
            parts.append(chunk)
    return parts
