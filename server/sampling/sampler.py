"""Samples a step's tokens. Each row is treated by itself and nothing is kept, so the batch can't affect a choice."""

import hashlib
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from headway.sampling.choice import GREEDY, Choice, Choose, choose_rows
from headway.sampling.logits import LARGEST, NEGLIGIBLE, Floats, apply_bias, apply_penalties, apply_restrictions
from headway.sampling.params import SamplingParams, is_greedy


@dataclass(frozen=True, slots=True)
class Draw:
    """All that the choice of a sequence's next token depends on, besides the logits."""

    params: SamplingParams
    seed: int
    position: int
    prompt_length: int
    history: Sequence[int]  # the tokens before `position`, if there are penalties; else empty
    banned: Collection[int] = ()
    allowed: bytes | None = None  # by a grammar: a bit for each token, lowest first


@dataclass(frozen=True, slots=True)
class Sample:
    """Logprobs are the model's own, before bias, penalties and temperature."""

    token_id: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()
    rank: int | None = None  # of a prompt's token: 1 if it was the likeliest


def sample_rows(logits: Floats, draws: Sequence[Draw], choose: Choose = choose_rows) -> list[Sample]:
    """It overwrites the logits."""
    logprobs = [
        None if draw.params.logprobs is None else _log_softmax(row) for row, draw in zip(logits, draws, strict=True)
    ]
    for row, draw in zip(logits, draws, strict=True):
        apply_bias(row, draw.params)
        apply_penalties(row, draw.params, draw.history, draw.prompt_length)
        apply_restrictions(row, draw.banned, draw.allowed)
    token_ids = choose(logits, np.array([_choice(draw) for draw in draws], np.float64))
    return list(map(_described, token_ids, logprobs, draws))


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1) that is a pure function of its arguments, so a resumed request has nothing to restore."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed % 2**64, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def _choice(draw: Draw) -> Choice:
    params = draw.params
    if is_greedy(params):
        return GREEDY
    temperature, least_weight = min(params.temperature, LARGEST), max(params.min_p, NEGLIGIBLE)
    return Choice(temperature, least_weight, params.top_k, params.top_p, uniform(draw.seed, draw.position))


def _log_softmax(logits: Floats) -> Floats:
    logprobs: Floats = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    return logprobs


def _described(token_id: int, logprobs: Floats | None, draw: Draw) -> Sample:
    if logprobs is None:
        return Sample(token_id)
    top = tuple((int(index), float(logprobs[index])) for index in _likeliest(logprobs, draw.params.logprobs or 0))
    return Sample(token_id, float(logprobs[token_id]), top)


def _likeliest(logprobs: Floats, count: int) -> list[int]:
    count = min(count, len(logprobs))
    if count == 0:
        return []
    top = np.flatnonzero(logprobs >= np.partition(logprobs, -count)[-count])
    return list(top[np.argsort(-logprobs[top], kind="stable")[:count]])
