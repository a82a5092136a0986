"""Keeps the work of a step on the CPU that gave way, so that its tokens go on from the layer that they had reached.

A row's arithmetic doesn't depend on the other rows. So any later step may take up some of those tokens beside others,
and the scheduler needn't know of it.
"""

import itertools
from collections.abc import Callable, Sequence
from ctypes import c_int64
from dataclasses import dataclass

import torch
from torch import Tensor

from headway.engine.models.layers.decoder import Decoder
from headway.scheduling.plan import Chunk
from headway_kernels.metadata import AttentionMetadata, LayerCache

MAX_TOKENS = 4096  # the oldest go first, since their sequences may be gone

Check = Callable[[], None]


@dataclass(frozen=True, slots=True)
class HeadStart:
    """Tokens of one sequence whose KV is written for the first layers."""

    blocks: Sequence[int]  # that hold this KV. A sequence that loses them gets another list
    start: int
    layers: list[int]  # how many each token has passed
    hidden: Tensor  # and its residual stream there

    def since(self, position: int) -> "HeadStart":
        skipped = position - self.start
        return HeadStart(self.blocks, position, self.layers[skipped:], self.hidden[skipped:])


class HeadStarts:
    """Runs a step's rows through the layers that each still lacks."""

    def __init__(self, model: Decoder, caches: Sequence[LayerCache]) -> None:
        self._model = model
        self._caches = caches
        self._kept: dict[int, HeadStart] = {}  # by the id of their blocks

    def clear(self) -> None:
        self._kept.clear()

    def run(self, chunks: Sequence[Chunk], hidden: Tensor, batch: AttentionMetadata, check: Check) -> bool:
        """Takes `hidden` from the embeddings through all layers, in place. If `check` raises, the work is kept.

        Returns whether any row had a head start.
        """
        passed = self._take_up(chunks, hidden)
        levels = sorted(set(passed))
        try:
            for first, end in itertools.pairwise([*levels, len(self._caches)]):
                self._run_rows(hidden, passed, first, end, batch, check)
        except Exception:
            self._keep(chunks, hidden, passed)
            raise
        return levels != [0]

    def _take_up(self, chunks: Sequence[Chunk], hidden: Tensor) -> list[int]:
        """Puts the chunks' head starts into `hidden`. Returns how many layers each row has passed."""
        passed: list[int] = []
        for chunk in chunks:
            kept, tokens, first = self._kept.pop(id(chunk.blocks), None), len(chunk.token_ids), len(passed)
            if kept and kept.start <= chunk.start:
                own = kept.since(chunk.start)
                passed += own.layers[:tokens]
                hidden[first : len(passed)] = own.hidden[:tokens]
                if len(own.layers) > tokens:
                    self._kept[id(chunk.blocks)] = own.since(chunk.end)
            passed += [0] * (first + tokens - len(passed))
        return passed

    def _run_rows(
        self, hidden: Tensor, passed: list[int], first: int, end: int, batch: AttentionMetadata, check: Check
    ) -> None:
        """Takes the rows that are at the layer `first` to the layer `end`."""
        rows, reached, own = [row for row, layers in enumerate(passed) if layers == first], c_int64(first), hidden
        if len(rows) < len(passed):
            own, batch = hidden[rows], batch.of_rows(torch.tensor(rows))
        try:
            self._model.run_fused(own, reached, end, batch, self._caches, check)
        finally:
            if own is not hidden:
                hidden[rows] = own
            for row in rows:
                passed[row] = reached.value

    def _keep(self, chunks: Sequence[Chunk], hidden: Tensor, passed: list[int]) -> None:
        end = 0
        for chunk in chunks:
            first, end = end, end + len(chunk.token_ids)
            later = self._kept.pop(id(chunk.blocks), None) or HeadStart(chunk.blocks, chunk.end, [], hidden[:0])
            if passed[first] and not chunk.drafted:  # the next draft may differ
                layers, own = passed[first:end] + later.layers, torch.cat([hidden[first:end], later.hidden])
                self._kept[id(chunk.blocks)] = HeadStart(chunk.blocks, chunk.start, layers, own)
        while sum(len(each.layers) for each in self._kept.values()) > MAX_TOKENS:
            del self._kept[next(iter(self._kept))]
