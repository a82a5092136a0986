"""The penalties' state, the biases and the bans on a GPU. They stay there, so a step uploads none of them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headway.sampling.params import bias_arrays, has_penalties
from headway.sampling.sampler import Draw
from headway.sampling.sequence import NO_KEY

Integers = NDArray[np.int64]
Arrays = dict[str, NDArray[Any]]

# A token's mark is the sum of these, with the last once for each time that it is in the output.
BANNED, IN_PROMPT, IN_OUTPUT = 1, 2, 4
BLANK_ROW = 0
NEVER = np.iinfo(np.int64).max


class TokenTable:
    """A mark and a bias for each token, in a row for each sequence that needs them and has sampled lately.

    It is only a cache: a sequence that has lost its row gets a new one, from its tokens. Drafts never enter it.
    """

    def __init__(self, device: torch.device, vocab_size: int, slots: int) -> None:
        self.marks = torch.zeros(slots + 1, vocab_size, dtype=torch.int32, device=device)
        self.biases = torch.zeros(slots + 1, vocab_size, device=device)
        self._cells = self.marks.view(-1)
        self._vocab_size = vocab_size
        self._row_by_key = {NO_KEY: BLANK_ROW}
        self._key_by_row: dict[int, int] = {}
        self._counted = np.full(slots + 1, NEVER)  # how many of its sequence's tokens each row has taken in
        self._last_used = np.zeros(slots + 1, np.int64)
        self._step = 0

    def plan(self, draws: Sequence[Draw], positions: Integers, drafted: Integers) -> tuple[Integers, Arrays]:
        """Each draw's row, and the changes that bring the rows up to date. Upload those, and pass them to `apply`."""
        rows, claimed = self._find_rows(draws)
        if not rows.any():
            return rows, {}
        changes = self._plan_claimed(claimed) if claimed else {}
        missing = np.where(drafted, 0, positions - self._counted[rows])
        # First a cell for each draw's last token. Only the device knows which token that is, and `apply` adds it.
        cells, amounts = [rows * self._vocab_size], [(missing > 0) * IN_OUTPUT]
        behind = np.flatnonzero(missing > 1).tolist()
        earlier = [self._uncounted_output(draws[index], rows[index]) for index in behind]
        for row, token_ids, amount in (*self._first_marks(claimed), *earlier):
            cells.append(token_ids + row * self._vocab_size)
            amounts.append(np.full(len(token_ids), amount))
        self._counted[rows[missing > 0]] = positions[missing > 0]
        return rows, changes | {"cells": np.concatenate(cells), "amounts": np.concatenate(amounts, dtype=np.int32)}

    def apply(self, changes: Mapping[str, Tensor], last_token_ids: Tensor) -> None:
        if "claimed" in changes:  # earlier steps have read these rows by then, since there is one stream
            self.marks.index_fill_(0, changes["claimed"], 0)
            self.biases.index_fill_(0, changes["claimed"], 0)
            self.biases.view(-1).index_copy_(0, changes["biased_cells"], changes["biases"])
        if "cells" in changes:
            changes["cells"][: len(last_token_ids)].add_(last_token_ids)
            self._cells.index_add_(0, changes["cells"], changes["amounts"])

    def _find_rows(self, draws: Sequence[Draw]) -> tuple[Integers, dict[int, Draw]]:
        """Each draw's row, and the rows that have changed hands, each with a draw of its new owner."""
        self._step += 1
        row_of = self._row_by_key.get
        rows = np.fromiter([row_of(draw.sequence.key, -1) for draw in draws], np.int64, len(draws))
        self._last_used[rows[rows >= 0]] = self._last_used[BLANK_ROW] = self._step
        claimed = {}
        for index in np.flatnonzero(rows < 0).tolist():
            draw = draws[index]
            if draw.sequence.key not in self._row_by_key:  # a draft's draws share their row
                claimed[self._claim_row(draw.sequence.key)] = draw
            rows[index] = self._row_by_key[draw.sequence.key]
        return rows, claimed

    def _claim_row(self, key: int) -> int:
        row = int(self._last_used.argmin())
        assert self._last_used[row] < self._step, "a step has more sequences than there are slots"
        if row in self._key_by_row:
            del self._row_by_key[self._key_by_row[row]]
        self._row_by_key[key], self._key_by_row[row], self._last_used[row] = row, key, self._step
        return row

    def _plan_claimed(self, claimed: dict[int, Draw]) -> Arrays:
        cells, biases = [], []
        for row, draw in claimed.items():
            sequence = draw.sequence
            self._counted[row] = sequence.prompt_length if has_penalties(sequence.params) else NEVER
            token_ids, values = bias_arrays(sequence.params)
            cells.append(token_ids + row * self._vocab_size)
            biases.append(values)
        return {
            "claimed": np.array(list(claimed), np.int64),
            "biased_cells": np.concatenate(cells),
            "biases": np.concatenate(biases, dtype=np.float32),
        }

    def _first_marks(self, claimed: dict[int, Draw]) -> Iterator[tuple[int, Integers, int]]:
        """What new rows begin with: the row, some tokens, and what to add to the mark of each."""
        for row, draw in claimed.items():
            sequence = draw.sequence
            if sequence.banned:
                yield row, self._distinct(list(sequence.banned)), BANNED
            if has_penalties(sequence.params):
                yield row, self._distinct(draw.history[: sequence.prompt_length]), IN_PROMPT

    def _uncounted_output(self, draw: Draw, row: int) -> tuple[int, Integers, int]:
        """The row, its uncounted output, and the mark. That output is an accepted draft, or all for a new row."""
        return row, np.array(draw.history[self._counted[row] : draw.position - 1], np.int64), IN_OUTPUT

    def _distinct(self, token_ids: Sequence[int]) -> Integers:
        is_present = np.zeros(self._vocab_size, bool)
        is_present[np.fromiter(token_ids, np.int64, len(token_ids))] = True
        return np.flatnonzero(is_present)
