"""The rule by which a row of logits gives a token. The CPU kernels have a fast version of `choose_rows`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headway.sampling.logits import Floats


class Choice(NamedTuple):
    temperature: float
    least_weight: float  # the likeliest token weighs 1
    top_k: float
    top_p: float
    uniform: float


GREEDY = Choice(temperature=0, least_weight=1, top_k=1, top_p=1, uniform=0)

Choose = Callable[[Floats, NDArray[np.float64]], list[int]]


def choose_rows(logits: Floats, choices: NDArray[np.float64]) -> list[int]:
    return [_choose(row, Choice(*choice)) for row, choice in zip(logits, choices.tolist(), strict=True)]


def _choose(logits: Floats, choice: Choice) -> int:
    best = int(logits.argmax())
    if choice.temperature == 0 or not np.isfinite(logits[best]):
        return best
    weights = np.exp((logits - logits[best]) / choice.temperature)
    kept = weights >= choice.least_weight
    # These two cut by logit, because a high temperature rounds different weights into ties. Ties pass.
    if 0 < (top_k := int(choice.top_k)) < len(logits):
        kept &= logits >= np.partition(logits, -top_k)[-top_k]
    if choice.top_p < 1:
        descending = np.sort(logits[kept])[::-1]
        totals = np.cumsum(np.exp((descending - logits[best]) / choice.temperature), dtype=np.float64)
        kept &= logits >= descending[np.searchsorted(totals, choice.top_p * totals[-1])]
    totals = np.cumsum(weights * kept, dtype=np.float64)
    return int(np.searchsorted(totals, choice.uniform * totals[-1], side="right"))
