"""The scheduler's settings, and what a model's caches cost. All are plain data."""

import math
from dataclasses import dataclass

State = tuple[int, ...]
"""The blocks that hold one state of all of a model's recurrent layers."""

WORKING_STATES = 2  # a step reads one, and writes the other
DRAFT_STATES = 4  # the same two for a sequence's real tokens, and two in which its guesses take turns


@dataclass(frozen=True, slots=True)
class CacheCosts:
    """What a sequence of some model takes of the KV cache. All blocks are alike, whichever layers use them."""

    keeps_all: bool = True  # it has a block table that keeps every token
    windows: tuple[int, ...] = ()  # and one that keeps only its latest tokens for each of these
    state_blocks: int = 0  # in one recurrent state
    longest_run: int = 0  # of tokens that have to be in one chunk, and so in a window's blocks all at once

    @property
    def tables(self) -> int:
        return self.keeps_all + len(self.windows)

    @property
    def needs_checkpoints(self) -> bool:
        """Whether some layer forgets, so that a sequence can't go on from any block of a cached prefix."""
        return bool(self.windows or self.state_blocks)

    def bounded_blocks(self, tokens: float, block_size: int) -> int:
        """The least that the windows and states of a sequence take, if it is to reach this length."""
        whole, ahead = math.ceil(tokens / block_size), math.ceil(self.longest_run / block_size)
        windows = sum(min(whole, math.ceil((window - 1) / block_size) + 1 + ahead) for window in self.windows)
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
    pools: bool = False  # a sequence ends with its prompt, and gets no token
    whole_prompts: bool = False  # none is split into chunks, or shares any KV
    whole_images: bool = False  # no chunk ends within a run of an image's placeholders, since they see each other
    image_cache_tokens: int = 0

    def spare_blocks(self, tokens: int) -> int:
        """What a lone sequence of this length has to spare, for its windows or for its states."""
        spare = self.blocks - self.cache.least_blocks(tokens, self.block_size)
        return spare // 2 if self.cache.windows and self.cache.state_blocks else spare
