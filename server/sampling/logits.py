"""Reshapes one row of logits as a request's parameters ask."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from headway.sampling.params import SamplingParams

Floats = NDArray[np.float32]

NEGLIGIBLE = 1e-30  # a weight that no random number of 53 bits would ever select
LARGEST = 1e20  # extreme parameters saturate here, which keeps scaled logits within float32


def has_penalties(params: SamplingParams) -> bool:
    return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)


def clamped_repetition_penalty(params: SamplingParams) -> float:
    return min(max(params.repetition_penalty, 1 / LARGEST), LARGEST)


def apply_penalties(logits: Floats, params: SamplingParams, token_ids: Sequence[int], prompt_length: int) -> None:
    """In place. Repetition counts the prompt too, and presence and frequency only the output."""
    if params.repetition_penalty != 1:
        seen = np.unique(token_ids)
        penalty = clamped_repetition_penalty(params)
        values = logits[seen].astype(np.float64)
        logits[seen] = np.where(values > 0, values / penalty, values * penalty)
    if (params.presence_penalty or params.frequency_penalty) and len(token_ids) > prompt_length:
        generated, counts = np.unique(token_ids[prompt_length:], return_counts=True)
        logits[generated] -= params.presence_penalty + params.frequency_penalty * counts


def apply_bias(logits: Floats, params: SamplingParams) -> None:
    if params.logit_bias:
        logits[list(params.logit_bias)] += list(params.logit_bias.values())


def apply_restrictions(logits: Floats, banned: Collection[int], allowed: bytes | None) -> None:
    if banned:
        logits[list(banned)] = -np.inf
    if allowed:
        bits = np.unpackbits(np.frombuffer(allowed, np.uint8), count=len(logits), bitorder="little")
        np.putmask(logits, bits == 0, -np.inf)
