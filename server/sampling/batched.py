"""Samples all of a step's rows on their device, by the rules of sampler.py.

A step takes one upload. The number of operations doesn't depend on the number of rows, and none waits for the device.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headway.sampling.sampler import Draw, Sample, uniforms
from headway.sampling.sequence import RowSettings
from headway.sampling.token_table import Arrays, TokenTable

Columns = RowSettings[NDArray[np.float64]]

ALIGNMENT_BYTES = 16  # Triton would compile its kernels again for a tensor that is aligned otherwise
TORCH_DTYPES = {np.dtype(name): getattr(torch, name) for name in ("float64", "float32", "int64", "int32", "uint8")}


class SamplingTensors(NamedTuple):
    """All that a step's tokens depend on, besides the logits."""

    settings: Tensor  # the `RowSettings` of each row, in float64
    marks: Tensor  # of the `TokenTable`, as are the biases
    biases: Tensor
    masks: Tensor  # for each row with a grammar, a bit for each token
    last_token_ids: Tensor  # the token before each row's. A draft is thus in the rows up to the one that follows it


# Takes the logits, the tensors, and the host's copy of their settings. Returns a token for each row.
ChooseTokens = Callable[[Tensor, SamplingTensors, Columns], Tensor]
# Takes the logits, a column of tokens, and a number of alternatives. Returns for each row, in float64: the token, its
# logprob, its rank, the likeliest tokens, and their logprobs.
ScoreTable = Callable[[Tensor, Tensor, int], Tensor]


class BatchSampler:
    """Gets a step's draws onto the device, where `choose` finds the tokens and `score_table` their logprobs."""

    def __init__(
        self, upload: Callable[[Tensor], Tensor], table: TokenTable, choose: ChooseTokens, score_table: ScoreTable
    ) -> None:
        self._upload = upload
        self._table = table
        self._choose = choose
        self.score_table = score_table
        self._mask_bytes = -(-table.marks.shape[1] // 8)
        self._no_masks = table.marks.new_zeros(1, self._mask_bytes, dtype=torch.uint8)

    def sample(self, logits: Tensor, draws: Sequence[Draw], last_token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the tokens, and one table of everything that `read_samples` needs on the host.

        `last_token_ids` stand in for the ends of the histories, which the host may not know yet.
        """
        columns, arrays = self._describe(draws)
        uploaded, table = self._upload_together(arrays), self._table
        table.apply(uploaded, last_token_ids)
        masks = uploaded.get("masks", self._no_masks)
        tensors = SamplingTensors(uploaded["settings"], table.marks, table.biases, masks, last_token_ids)
        token_ids = self._choose(logits, tensors, columns)
        if not columns.wants_logprobs.any():
            return token_ids, token_ids
        alternatives = max(draw.sequence.params.logprobs or 0 for draw in draws)
        return token_ids, self.score_table(logits, token_ids[:, None], alternatives)

    def _describe(self, draws: Sequence[Draw]) -> tuple[Columns, Arrays]:
        """The rows' settings, and all that has to be uploaded."""
        packed = bytearray().join([draw.sequence.packed_settings for draw in draws])
        settings = np.frombuffer(packed).reshape(len(draws), -1)
        columns: Columns = RowSettings(*settings.T)
        positions = np.fromiter([draw.position for draw in draws], np.int64, len(draws))
        drafted = np.fromiter([draw.drafted for draw in draws], np.int64, len(draws))
        columns.table_row[:], arrays = self._table.plan(draws, positions, drafted)
        columns.drafted[:] = drafted
        columns.banning[:] = positions < columns.banned_until
        if columns.temperature.any():
            columns.uniform[:] = uniforms(draws)
        if masks := {row: draw.allowed for row, draw in enumerate(draws) if draw.allowed}:
            columns.mask_row[list(masks)] = range(1, len(masks) + 1)
            columns.banning[list(masks)] = False
            fitted = b"".join(mask[: self._mask_bytes].ljust(self._mask_bytes, b"\0") for mask in masks.values())
            arrays["masks"] = np.frombuffer(fitted, np.uint8).reshape(len(masks), -1)
        return columns, arrays | {"settings": settings}

    def _upload_together(self, arrays: Arrays) -> dict[str, Tensor]:
        parts = [part for array in arrays.values() for part in (array.data, bytes(-array.nbytes % ALIGNMENT_BYTES))]
        packed, start, tensors = self._upload(torch.frombuffer(bytearray().join(parts), dtype=torch.uint8)), 0, {}
        for name, array in arrays.items():
            tensor = packed[start : start + array.nbytes].view(TORCH_DTYPES[array.dtype])
            tensors[name] = tensor.view(array.shape) if array.ndim > 1 else tensor
            start += array.nbytes + -array.nbytes % ALIGNMENT_BYTES
        return tensors


def read_samples(table: Tensor, draws: Sequence[Draw]) -> list[Sample]:
    if table.dim() == 1:  # nobody wants logprobs
        return list(map(Sample, table.tolist()))
    samples = []
    for (token_id, logprob, _, *top), draw in zip(table.tolist(), draws, strict=True):
        if (alternatives := draw.sequence.params.logprobs) is None:
            samples.append(Sample(int(token_id)))
        else:
            pairs = zip(map(int, top[: len(top) // 2]), top[len(top) // 2 :], strict=True)
            samples.append(Sample(int(token_id), logprob, tuple(pairs)[:alternatives]))
    return samples
