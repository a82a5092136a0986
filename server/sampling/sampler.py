"""Samples a step's tokens on the CPU. It takes each row alone, so the batch affects no token."""

import hashlib
import struct
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headway.sampling.params import bias_arrays, has_penalties
from headway.sampling.sequence import SampledSequence
from headway.sampling.token_counts import TokenCounts

Floats = NDArray[np.float32]

SEED_AND_POSITION = struct.Struct("<QQ")
EMPTY_HASH = hashlib.blake2b(digest_size=8)  # copying it takes half as long as making one


class Draw(Struct, frozen=True, gc=False):
    """The sampler's input for one row, besides the logits and the step's own tokens."""

    sequence: SampledSequence
    position: int
    # The sequence's own list. It may end in placeholders, so the sampler takes the draft, and the token before the
    # draft, from the step's tokens.
    history: Sequence[int]
    drafted: int = 0  # so many of the tokens before `position` are guesses, and as many rows before this one are theirs
    allowed: bytes | None = None  # by a grammar, in place of the sequence's bans: a bit for each token, lowest first


class Sample(Struct, frozen=True, gc=False, array_like=True):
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
    logits: Floats,
    draws: Sequence[Draw],
    last_token_ids: Sequence[int],
    row_seconds: list[float] | None = None,
    *,
    choose: Choose = choose_rows,
) -> list[Sample]:
    """A sample for each row. It overwrites the logits, and adds to `row_seconds` what each row's extras took."""
    described = []
    for index, (row, draw) in enumerate(zip(logits, draws, strict=True)):
        began_s = time.thread_time()
        described.append(_logprobs_of(row, draw.sequence.params.logprobs))
        _adjust(row, draw, last_token_ids[index - draw.drafted : index + 1])
        if row_seconds is not None:
            row_seconds.append(time.thread_time() - began_s)
    is_random = any(draw.sequence.settings.temperature for draw in draws)
    params = list(map(_row_params, draws, uniforms(draws).tolist())) if is_random else [GREEDY] * len(draws)
    token_ids = choose(logits, np.array(params, np.float64))
    return [
        Sample(token_id) if logprobs is None else Sample(token_id, float(logprobs[token_id]), top)
        for token_id, (logprobs, top) in zip(token_ids, described, strict=True)
    ]


def uniforms(draws: Sequence[Draw]) -> NDArray[np.float64]:
    """A number in [0, 1) for each draw. It is a hash of the seed and the position, so there is nothing to restore."""
    digests, new_hash, pack = [], EMPTY_HASH.copy, SEED_AND_POSITION.pack
    for draw in draws:
        hashed = new_hash()
        hashed.update(pack(draw.sequence.seed, draw.position))
        digests.append(hashed.digest())
    numbers: NDArray[np.float64] = (np.frombuffer(b"".join(digests), "<u8") >> 11) / 2**53
    return numbers


def _adjust(logits: Floats, draw: Draw, latest: Sequence[int]) -> None:
    """Applies bias, penalties and bans to one row, in place. Only the repetition penalty counts the prompt too."""
    sequence, params = draw.sequence, draw.sequence.params
    if params.logit_bias:
        token_ids, biases = bias_arrays(params)
        logits[token_ids] += biases
    if has_penalties(params):
        counts = _counts_before(draw, latest)
        if (penalty := sequence.settings.repetition_penalty) != 1:
            values = logits[counts.token_ids].astype(np.float64)
            logits[counts.token_ids] = np.where(values > 0, values / penalty, values * penalty)
        if params.presence_penalty or params.frequency_penalty:
            generated = np.flatnonzero(counts.in_output)
            amounts = params.presence_penalty + params.frequency_penalty * counts.in_output[generated]
            logits[counts.token_ids[generated]] -= amounts
    if draw.allowed:
        bits = np.unpackbits(np.frombuffer(draw.allowed, np.uint8), count=len(logits), bitorder="little")
        np.putmask(logits, bits == 0, -np.inf)
    elif draw.position < sequence.settings.banned_until:
        logits[list(sequence.banned)] = -np.inf


def _counts_before(draw: Draw, latest: Sequence[int]) -> TokenCounts:
    """Brings the sequence's counts up to date, and adds the draft. `latest` is its last real token, and the draft."""
    sequence, length, (last, *draft) = draw.sequence, draw.position - draw.drafted, latest
    counts = sequence.counts or TokenCounts.of(
        draw.history[: sequence.prompt_length], draw.history[sequence.prompt_length : length - 1]
    )
    if counts.length < length:
        counts = counts.after([*draw.history[counts.length : length - 1], last])
    sequence.counts = counts
    return counts.after(draft) if draft else counts


def _row_params(draw: Draw, uniform: float) -> RowParams:
    settings = draw.sequence.settings
    if settings.temperature == 0:
        return GREEDY
    return RowParams(settings.temperature, settings.least_weight, draw.sequence.params.top_k, settings.top_p, uniform)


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
