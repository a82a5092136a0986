"""Picks a token. It works on one row at a time and keeps no state, so the batch can't affect the choice."""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from headway.sampling.logits import Floats, apply_bias, apply_penalties, candidates
from headway.sampling.params import SamplingParams, is_greedy


@dataclass(frozen=True, slots=True)
class Draw:
    """All that the choice of a sequence's next token depends on, besides the logits."""

    params: SamplingParams
    seed: int
    position: int
    prompt_length: int
    history: Sequence[int]  # the tokens before `position`, if there are penalties; else empty


@dataclass(frozen=True, slots=True)
class Sample:
    """Logprobs are the model's own, before bias, penalties and temperature."""

    token_id: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()


def sample_rows(logits: Floats, draws: Sequence[Draw]) -> list[Sample]:
    return [sample(row, draw) for row, draw in zip(logits, draws, strict=True)]


def sample(logits: Floats, draw: Draw) -> Sample:
    token_id = _choose(logits.copy(), draw)
    if draw.params.logprobs is None:
        return Sample(token_id)
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    top = tuple((int(index), float(logprobs[index])) for index in _likeliest(logprobs, draw.params.logprobs))
    return Sample(token_id, float(logprobs[token_id]), top)


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1) that is a pure function of its arguments, so a resumed request has nothing to restore."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed % 2**64, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def _choose(logits: Floats, draw: Draw) -> int:
    params = draw.params
    apply_bias(logits, params)
    apply_penalties(logits, params, draw.history, draw.prompt_length)
    best = int(logits.argmax())
    if is_greedy(params) or not np.isfinite(logits[best]):
        return best
    token_ids, weights = candidates(logits, params)
    totals = np.cumsum(weights, dtype=np.float64)
    target = uniform(draw.seed, draw.position) * totals[-1]
    return int(token_ids[np.searchsorted(totals, target, side="right")])


def _likeliest(logprobs: Floats, count: int) -> list[int]:
    count = min(count, len(logprobs))
    if count == 0:
        return []
    top = np.flatnonzero(logprobs >= np.partition(logprobs, -count)[-count])
    return list(top[np.argsort(-logprobs[top], kind="stable")[:count]])
