"""What the samplers know of a sequence. It is worked out once, so that a step only has to collect it."""

import itertools
import math
import struct
from collections.abc import Collection
from typing import Generic, NamedTuple, TypeVar

from headway.sampling.params import SamplingParams, has_penalties, is_greedy
from headway.sampling.token_counts import TokenCounts

T = TypeVar("T")

NEGLIGIBLE = 1e-30  # a weight that no random number of 53 bits would ever select
LARGEST = 1e20  # extreme parameters saturate here, which keeps scaled logits within float32
NO_KEY = 0


class RowSettings(NamedTuple, Generic[T]):
    """The numbers that sample one row of logits, or a column of each for a batch. The GPU's kernels know this order."""

    temperature: T  # 0 is greedy
    least_weight: T  # the likeliest token weighs 1
    top_k: T  # infinite, to keep every token
    top_p: T
    repetition_penalty: T
    frequency_penalty: T
    presence_penalty: T
    biased: T
    wants_logprobs: T
    banned_until: T
    # These are filled in for each step:
    uniform: T
    drafted: T
    banning: T
    table_row: T  # of the `TokenTable`, or 0
    mask_row: T  # of the step's grammar masks, counted from 1, or 0


PACKED_SETTINGS = struct.Struct(f"{len(RowSettings._fields)}d")
_keys = itertools.count(NO_KEY + 1)


class SampledSequence:
    """A sequence as the samplers see it: all that its draws have in common."""

    __slots__ = ("banned", "counts", "key", "packed_settings", "params", "prompt_length", "seed", "settings")

    def __init__(
        self, params: SamplingParams, seed: int, prompt_length: int, stop_token_ids: Collection[int] = ()
    ) -> None:
        self.params = params
        self.seed = seed % 2**64
        self.prompt_length = prompt_length
        self.banned = stop_token_ids if params.min_tokens else ()
        self.settings = _settings_of(params, banned_until=prompt_length + params.min_tokens if self.banned else 0)
        self.packed_settings = PACKED_SETTINGS.pack(*self.settings)
        # It finds its row of the `TokenTable` by this. A request's id wouldn't do, since it may be used again.
        self.key = next(_keys) if has_penalties(params) or params.logit_bias or self.banned else NO_KEY
        self.counts: TokenCounts | None = None  # on the CPU, from its first draw on


def _settings_of(params: SamplingParams, banned_until: int) -> RowSettings[float]:
    return RowSettings(
        temperature=0 if is_greedy(params) else min(params.temperature, LARGEST),
        least_weight=max(params.min_p, NEGLIGIBLE),
        top_k=params.top_k if params.top_k > 0 else math.inf,
        top_p=params.top_p,
        repetition_penalty=min(max(params.repetition_penalty, 1 / LARGEST), LARGEST),
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        biased=bool(params.logit_bias),
        wants_logprobs=params.logprobs is not None,
        banned_until=banned_until,
        uniform=0,
        drafted=0,
        banning=False,
        table_row=0,
        mask_row=0,
    )
