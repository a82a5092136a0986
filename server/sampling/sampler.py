"""Samples a step's tokens on the CPU. It takes each row alone and keeps nothing, so the batch affects no token."""

import hashlib
import struct
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headway.sampling.params import SamplingParams, bias_arrays, is_greedy

Floats = NDArray[np.float32]

NEGLIGIBLE = 1e-30  # a weight that no random number of 53 bits would ever select
LARGEST = 1e20  # extreme parameters saturate here, which keeps scaled logits within float32


@dataclass(frozen=True, slots=True)
class Draw:
    """The sampler's input for one row: all that a sequence's next token depends on, besides the logits."""

    params: SamplingParams
    seed: int
    position: int
    prompt_length: int
    history: Sequence[int]  # the tokens before `position`, if there are penalties; else empty
    banned: Collection[int] = ()
    allowed: bytes | None = None  # by a grammar: a bit for each token, lowest first


@dataclass(frozen=True, slots=True)
class Sample:
    """A sampled token. Its logprobs are the model's own, before bias, penalties and temperature."""

    token_id: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()
    rank: int | None = None  # of a prompt's token: 1 if it was the likeliest


class RowParams(NamedTuple):
    """The numbers that choose a token from one row of logits, in the order in which the CPU kernel reads them."""

    temperature: float
    least_weight: float  # the likeliest token weighs 1
    top_k: float
    top_p: float
    uniform: float


GREEDY = RowParams(temperature=0, least_weight=1, top_k=1, top_p=1, uniform=0)
Choose = Callable[[Floats, NDArray[np.float64]], list[int]]


def choose_rows(logits: Floats, params: NDArray[np.float64]) -> list[int]:
    """A token for each row of logits, by its row of `RowParams`. The CPU kernels have a fast version of this."""
    return [_choose(row, RowParams(*each)) for row, each in zip(logits, params.tolist(), strict=True)]


def sample_rows(
    logits: Floats, draws: Sequence[Draw], row_seconds: list[float] | None = None, *, choose: Choose = choose_rows
) -> list[Sample]:
    """A sample for each row. It overwrites the logits, and adds to `row_seconds` what each row's extras took."""
    described = []
    for row, draw in zip(logits, draws, strict=True):
        began_s = time.thread_time()
        described.append(_logprobs_of(row, draw.params.logprobs))
        _adjust(row, draw)
        if row_seconds is not None:
            row_seconds.append(time.thread_time() - began_s)
    token_ids = choose(logits, np.array([_row_params(draw) for draw in draws], np.float64))
    return [
        Sample(token_id) if logprobs is None else Sample(token_id, float(logprobs[token_id]), top)
        for token_id, (logprobs, top) in zip(token_ids, described, strict=True)
    ]


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1) that is a pure function of its arguments, so a resumed request has nothing to restore."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed % 2**64, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def has_penalties(params: SamplingParams) -> bool:
    return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)


def clamped_repetition_penalty(params: SamplingParams) -> float:
    return min(max(params.repetition_penalty, 1 / LARGEST), LARGEST)


def _adjust(logits: Floats, draw: Draw) -> None:
    """Applies bias, penalties and bans to one row, in place. Only the repetition penalty counts the prompt too."""
    params = draw.params
    if params.logit_bias:
        token_ids, biases = bias_arrays(params)
        logits[token_ids] += biases
    if params.repetition_penalty != 1:
        seen = np.unique(draw.history)
        penalty = clamped_repetition_penalty(params)
        values = logits[seen].astype(np.float64)
        logits[seen] = np.where(values > 0, values / penalty, values * penalty)
    if (params.presence_penalty or params.frequency_penalty) and len(draw.history) > draw.prompt_length:
        generated, counts = np.unique(draw.history[draw.prompt_length :], return_counts=True)
        logits[generated] -= params.presence_penalty + params.frequency_penalty * counts
    if draw.banned:
        logits[list(draw.banned)] = -np.inf
    if draw.allowed:
        bits = np.unpackbits(np.frombuffer(draw.allowed, np.uint8), count=len(logits), bitorder="little")
        np.putmask(logits, bits == 0, -np.inf)


def _row_params(draw: Draw) -> RowParams:
    params = draw.params
    if is_greedy(params):
        return GREEDY
    temperature, least_weight = min(params.temperature, LARGEST), max(params.min_p, NEGLIGIBLE)
    return RowParams(temperature, least_weight, params.top_k, params.top_p, uniform(draw.seed, draw.position))


def _choose(logits: Floats, params: RowParams) -> int:
    best = int(logits.argmax())
    if params.temperature == 0 or not np.isfinite(logits[best]):
        return best
    weights = np.exp((logits - logits[best]) / params.temperature)
    kept = weights >= params.least_weight
    # These two cut by logit, because a high temperature rounds different weights into ties. Ties pass.
    if 0 < (top_k := int(params.top_k)) < len(logits):
        kept &= logits >= np.partition(logits, -top_k)[-top_k]
    if params.top_p < 1:
        descending = np.sort(logits[kept])[::-1]
        totals = np.cumsum(np.exp((descending - logits[best]) / params.temperature), dtype=np.float64)
        kept &= logits >= descending[np.searchsorted(totals, params.top_p * totals[-1])]
    totals = np.cumsum(weights * kept, dtype=np.float64)
    return int(np.searchsorted(totals, params.uniform * totals[-1], side="right"))


def _logprobs_of(logits: Floats, alternatives: int | None) -> tuple[Floats | None, tuple[tuple[int, float], ...]]:
    """A row's logprobs and the likeliest of them, if they are wanted."""
    if alternatives is None:
        return None, ()
    logprobs: Floats = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    return logprobs, tuple((int(index), float(logprobs[index])) for index in _likeliest(logprobs, alternatives))


def _likeliest(logprobs: Floats, count: int) -> list[int]:
    count = min(count, len(logprobs))
    if count == 0:
        return []
    top = np.flatnonzero(logprobs >= np.partition(logprobs, -count)[-count])
    return list(top[np.argsort(-logprobs[top], kind="stable")[:count]])
