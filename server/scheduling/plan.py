"""A step's plan, which the scheduler gives the runner, and the limits that it keeps to. All are plain data."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

Preemption = Literal["slot", "swap", "recompute"]
"""What a victim loses: its slot alone, or also its KV, which is then swapped out or has to be computed again."""

State = tuple[int, ...]
"""The blocks that hold one state of all of a model's recurrent layers."""

WORKING_STATES = 2  # a step reads one, and writes the other
DRAFT_STATES = 4  # the same two for a sequence's real tokens, and two in which its guesses take turns
CONFIDENCE_BANDS = 8


@dataclass(frozen=True, slots=True)
class CacheCosts:
    """What a sequence of some model takes of the KV cache. All blocks are alike, whichever layers use them."""

    keeps_all: bool = True  # it has a block table that keeps every token
    windows: tuple[int, ...] = ()  # and one that keeps only its latest tokens for each of these
    state_blocks: int = 0  # in one recurrent state

    @property
    def tables(self) -> int:
        return self.keeps_all + len(self.windows)

    @property
    def needs_checkpoints(self) -> bool:
        """Whether some layer forgets, so that a sequence can't go on from any block of a cached prefix."""
        return bool(self.windows or self.state_blocks)

    def bounded_blocks(self, tokens: float, block_size: int) -> int:
        """The least that the windows and states of a sequence take, if it is to reach this length."""
        whole = math.ceil(tokens / block_size)
        windows = sum(min(whole, math.ceil((window - 1) / block_size) + 1) for window in self.windows)
        return windows + WORKING_STATES * self.state_blocks

    def least_blocks(self, tokens: int, block_size: int) -> int:
        """The same for all its layers."""
        return self.keeps_all * math.ceil(tokens / block_size) + self.bounded_blocks(tokens, block_size)


@dataclass(frozen=True, slots=True)
class SwapLimits:
    blocks: int = 0
    block_cost_tokens: float = 0  # moving a block out and back takes as long as computing this many tokens
    keeps_prefixes: bool = False  # evicted from the device, in the blocks that no sequence needs


@dataclass(frozen=True, slots=True)
class DraftModelLimits:
    cost_weights: tuple[float, ...]  # of its `StepCost`
    context: int
    # If it is recurrent:
    state_blocks: int = 0  # in one state
    sequences: int = 0  # that there are states for
    first_state_block: int = 0

    @property
    def all_state_blocks(self) -> int:
        return self.sequences * DRAFT_STATES * self.state_blocks

    def state_sets(self) -> list[tuple[State, ...]]:
        """The states of each sequence."""
        size, first = self.state_blocks, self.first_state_block
        states = [tuple(range(at, at + size)) for at in range(first, first + self.all_state_blocks, size or 1)]
        return [tuple(states[at : at + DRAFT_STATES]) for at in range(0, len(states), DRAFT_STATES)]


@dataclass(frozen=True, slots=True)
class Limits:
    """The scheduler's settings. `slots` is --max-num-seqs, and `step_tokens` is --max-num-batched-tokens."""

    slots: int
    step_tokens: int
    blocks: int
    block_size: int
    fcfs: bool = False  # neither keys nor targets change the order
    prompts_run_alone: bool = True  # no worse priority shares a step with a prompt
    first_token_delay: float = math.inf  # or else, the share that they may add to the prompt's time so far
    steps_resume: bool = False  # the runner keeps most of an abandoned step's work
    swap: SwapLimits = SwapLimits()
    max_step_s: float = math.inf
    least_prompt_tokens: int = 0  # that `max_step_s` leaves room for, beside streams of no better priority
    max_starvation_s: float = math.inf
    starvation_share: float = 0
    cache_allowance: float = math.inf  # blocks that prefixes may fill; past that, only half as many beyond peak use
    draft_tokens: int = 0  # the most for one sequence in one step
    max_loras: int = 0  # adapters in a step, which may have one more for the starved
    cache: CacheCosts = CacheCosts()
    ngrams: tuple[int, ...] = (4, 2)  # the lengths by which drafts are looked up, longest first
    draft_model: DraftModelLimits | None = None  # if that makes them instead

    def spare_blocks(self, tokens: int) -> int:
        """What a lone sequence of this length has to spare, for its windows or for its states."""
        spare = self.blocks - self.cache.least_blocks(tokens, self.block_size)
        return spare // 2 if self.cache.windows and self.cache.state_blocks else spare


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
