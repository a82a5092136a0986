"""The penalties' state on the CPU. It takes in each token once, so no step reads a sequence's history again."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class TokenCounts:
    """The distinct tokens among a sequence's first `length`, and how often each is in its output."""

    token_ids: NDArray[np.int64]  # ascending
    in_output: NDArray[np.int64]
    length: int

    @staticmethod
    def of(prompt: Sequence[int], output: Sequence[int]) -> "TokenCounts":
        token_ids, indices = np.unique(np.array([*prompt, *output], np.int64), return_inverse=True)
        return TokenCounts(token_ids, np.bincount(indices[len(prompt) :], minlength=len(token_ids)), len(indices))

    def after(self, output: Sequence[int]) -> "TokenCounts":
        """The counts with a few more tokens of output."""
        token_ids, in_output = self.token_ids, self.in_output.copy()
        for token_id in output:
            at = token_ids.searchsorted(token_id)
            if at < len(token_ids) and token_ids[at] == token_id:
                in_output[at] += 1
            else:
                token_ids = np.concatenate([token_ids[:at], [token_id], token_ids[at:]])
                in_output = np.concatenate([in_output[:at], [1], in_output[at:]])
        return TokenCounts(token_ids, in_output, self.length + len(output))
