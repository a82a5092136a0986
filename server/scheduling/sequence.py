"""A sequence, which is one choice of a request as the scheduler sees it, and the keys by which it is ordered."""

import math
from dataclasses import dataclass, field
from typing import Literal

from headway.scheduling.limits import State
from headway.scheduling.plan import ImageSpan
from headway.scheduling.targets import Targets

FinishReason = Literal["stop", "length"]
Rank = tuple[int, float, float, int]
Claim = tuple[float, float, int]

PLACEHOLDER = -1
"""Stands for a token that a step in flight is still sampling."""

NEXT_TOKEN_DUE, FIRST_TOKEN_DUE, NOTHING_DUE = range(3)
"""What a rank begins with. Streams come first, so that taking on new promises never breaks those already made."""


@dataclass(frozen=True, slots=True)
class Tenant:
    """The owner of an API key. Within a priority, tenants share tokens by their weights."""

    name: str = ""
    weight: float = 1
    max_queued: float = math.inf


@dataclass(slots=True)
class WindowTable:
    """A block table of layers with a sliding window. A block keeps its place, though it may no longer be held."""

    blocks: list[int]
    first: int  # the index of the first that is held
    published: int  # and of the first that hasn't been offered to the prefix cache


@dataclass(slots=True)
class SequenceStates:
    """The recurrent states that a sequence holds."""

    at: dict[int, State] = field(default_factory=dict)  # by the position that each comes before
    published: set[int] = field(default_factory=set)  # those of the positions whose states others may read
    spare: list[State] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.at) + len(self.spare)


@dataclass(eq=False, slots=True)
class Sequence:
    """Tokens, and a count of those whose KV is computed. Prefill, decode and resume all just advance that count."""

    id: int
    priority: int
    arrival_s: float
    token_ids: list[int]
    prompt_length: int
    max_length: int
    stop_token_ids: frozenset[int] = frozenset()
    targets: Targets = Targets()
    tenant: Tenant = Tenant()
    cache_scope: bytes | None = None  # it shares blocks within this scope, if it has one
    lora_id: int = 0  # its adapter, if it has one
    generation_prompt_tokens: int = 0  # at the end of its prompt, which a chat's next turn may lack
    may_call_tools: bool = False  # and then its conversation comes back with their results
    images: tuple[ImageSpan, ...] = ()
    second_segment: int = 0  # as in its chunks
    whole_runs: tuple[tuple[int, int], ...] = ()  # the start and end of each run of tokens that no chunk may end within
    guided: bool = False  # by a grammar, which must see each token before the next is sampled
    scored: bool = False  # it wants the logprob of each of its prompt's tokens
    sampling_s: float = 0  # a cautious guess at what its masks, biases, penalties and logprobs cost for one token
    computed: int = 0  # advances when a step is planned, not when it ends
    once_computed: int = 0  # how far it had come when it lost its KV
    has_slot: bool = False
    blocks: list[int] = field(default_factory=list)  # append to it, or replace it: runners know it by its identity
    windows: list[WindowTable] = field(default_factory=list)
    states: SequenceStates = field(default_factory=SequenceStates)
    checkpoints: list[int] = field(default_factory=list)  # positions at which it leaves its windows and states cached
    host_blocks: list[int] = field(default_factory=list)  # its KV, while that is swapped out
    block_keys: list[bytes] = field(default_factory=list)  # as far as they have been needed
    cached_tokens: int = 0  # of its prompt, at its first step
    on_target: bool = False  # it has a target that is neither hopeless nor missed at the first token
    ahead: bool = False  # its buffer holds enough for others to go first
    paused: bool = False  # for either of the next two reasons
    unread: bool = False  # its client isn't reading
    compiling: bool = False  # its grammar isn't ready
    kv_priority: float = math.inf  # lent by the starvation guard
    preemptions: int = 0
    first_scheduled_s: float | None = None
    released_s: float | None = None  # when its latest token goes to the client
    is_gone: bool = False  # it has ended or was aborted, though a step in flight may still hold it
    has_targets: bool = field(init=False)

    def __post_init__(self) -> None:
        self.has_targets = self.targets.any  # asked several times for each token

    @property
    def level(self) -> float:
        """Its priority in the order. Lower is better, here as in `rank` and `claim`."""
        return math.inf if self.ahead else self.priority

    @property
    def rank(self) -> Rank:
        """Its place among one tenant's sequences of one level."""
        if not self.on_target:
            return NOTHING_DUE, 0, self.arrival_s, self.id
        return FIRST_TOKEN_DUE if self.released_s is None else NEXT_TOKEN_DUE, self.due_s, self.arrival_s, self.id

    @property
    def claim(self) -> Claim:
        """Its right to memory. It doesn't drift with time, so two sequences can't take turns at evicting each other."""
        return math.inf if self.paused else min(self.priority, self.kv_priority), self.arrival_s, self.id

    @property
    def due_s(self) -> float:
        """When its next token would miss its target."""
        if self.released_s is None:
            return self.arrival_s + self.targets.first_token_s
        return self.released_s + self.targets.gap_s

    @property
    def holds_blocks(self) -> bool:
        return bool(self.blocks or self.windows)

    @property
    def uncomputed(self) -> int:
        return len(self.token_ids) - self.computed

    @property
    def decoding(self) -> bool:
        return len(self.token_ids) - 1 == self.computed >= self.prompt_length

    @property
    def awaits_last_token(self) -> bool:
        return len(self.token_ids) >= self.max_length

    def least_chunk(self, start: int) -> int:
        """How many tokens a chunk from this position must have."""
        return next((end - start for first, end in self.whole_runs if first <= start < end), 1)

    def chunk_within(self, tokens: int) -> int:
        """The length of its longest next chunk that has no more tokens than this. It is 0 if there is none."""
        start, stop = self.computed, self.computed + tokens
        return next((max(0, first - start) for first, end in self.whole_runs if first < stop < end), tokens)

    def rows_sampled(self, start: int, tokens: int) -> int:
        """How many times a chunk of it pays `sampling_s`, at most."""
        return tokens if self.scored and start < self.prompt_length else 1

    def accept(self, position: int, token_id: int, now_s: float) -> FinishReason | None:
        """Replace a placeholder with the sampled token, and say whether the sequence ends there."""
        self.token_ids[position] = token_id
        targets = self.targets
        self.released_s = targets.release_s(self.arrival_s, self.released_s, now_s) if targets.paced else now_s
        if token_id in self.stop_token_ids:
            return "stop"
        return "length" if position + 1 >= self.max_length else None
