"""Reshapes one row of logits as a request's parameters ask."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from headway.sampling.params import SamplingParams

Floats = NDArray[np.float32]

NEGLIGIBLE = 1e-30  # a weight that no random number of 53 bits would ever select
LARGEST = 1e20  # extreme parameters saturate here, which keeps scaled logits within float32


def apply_penalties(logits: Floats, params: SamplingParams, token_ids: Sequence[int], prompt_length: int) -> None:
    """In place. Repetition counts the prompt too, and presence and frequency only the output."""
    if params.repetition_penalty != 1:
        seen = np.unique(token_ids)
        penalty = min(max(params.repetition_penalty, 1 / LARGEST), LARGEST)
        values = logits[seen].astype(np.float64)
        logits[seen] = np.where(values > 0, values / penalty, values * penalty)
    if (params.presence_penalty or params.frequency_penalty) and len(token_ids) > prompt_length:
        generated, counts = np.unique(token_ids[prompt_length:], return_counts=True)
        logits[generated] -= params.presence_penalty + params.frequency_penalty * counts


def apply_bias(logits: Floats, params: SamplingParams) -> None:
    if params.logit_bias:
        logits[list(params.logit_bias)] += list(params.logit_bias.values())


def apply_top_k(logits: Floats, params: SamplingParams) -> None:
    """In place. Ties with the k-th logit stay."""
    if 0 < params.top_k < len(logits):
        logits[logits < np.partition(logits, -params.top_k)[-params.top_k]] = -np.inf


def lowest_kept(weights: Floats, params: SamplingParams) -> float:
    """The smallest weight that passes min_p and then top_p. The largest weight is 1."""
    floor = max(params.min_p, NEGLIGIBLE)
    if params.top_p == 1:
        return floor
    descending = np.sort(weights[weights >= floor])[::-1]
    totals = np.cumsum(descending, dtype=np.float64)
    return float(descending[np.searchsorted(totals, params.top_p * totals[-1])])
