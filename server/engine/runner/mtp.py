"""Lets a model's head for multi-token prediction (MTP) run as its draft model.

The head reads the model's last hidden states. These are kept beside the KV, so that it can catch up whenever it likes.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Tensor

from headway.engine.models.layers.predictor import Predictor
from headway.engine.runner.batches import integers
from headway.engine.runner.cache_layout import CacheLayout
from headway.engine.runner.drafting import DraftRunner
from headway.engine.runner.kv_cache import KVCache
from headway.scheduling.limits import CacheCosts
from headway.scheduling.plan import Chunk
from headway_kernels.backend import Backend
from headway_kernels.metadata import AttentionMetadata, LayerCache

DTYPE = torch.float16


def hidden_layout(block_size: int, hidden_size: int) -> CacheLayout:
    return CacheLayout(block_size, 1, block_size * hidden_size * DTYPE.itemsize, (), CacheCosts())


class HiddenStates:
    """A hidden state for each slot of the model's KV cache."""

    def __init__(self, backend: Backend, layout: CacheLayout, blocks: int, upload: Callable[[Tensor], Tensor]) -> None:
        self.cache = KVCache(backend, layout, blocks)
        self.by_slot = self.cache.memory.view(DTYPE).view((blocks + 1) * layout.block_size, -1)
        self._size = layout.block_size
        self._upload = upload

    def keep_all(self, chunks: Sequence[Chunk], hidden: Tensor) -> None:
        """For the model's steps. `hidden` may have rows of padding at its end."""
        slots = [self._slot(chunk, position) for chunk in chunks for position in range(chunk.start, chunk.end)]
        self._write(slots, hidden[: len(slots)])

    def keep_last(self, chunks: Sequence[Chunk], hidden: Tensor) -> None:
        """For the head's passes: its next guess reads this in place of the model's, which later overwrites it."""
        ends = itertools.accumulate(len(chunk.token_ids) for chunk in chunks)
        rows = {self._slot(each, each.end): end - 1 for each, end in zip(chunks, ends, strict=True) if each.samples}
        self._write(list(rows), hidden.index_select(0, self._upload(integers(list(rows.values())))))

    def _slot(self, chunk: Chunk, position: int) -> int:
        return chunk.blocks[position // self._size] * self._size + position % self._size

    def _write(self, slots: list[int], hidden: Tensor) -> None:
        self.by_slot.index_copy_(0, self._upload(integers(slots)), hidden.to(DTYPE))


@dataclass(frozen=True)
class MtpHead:
    """The `CausalLM` that is made of a head. Each token has the position of the hidden state before it."""

    predictor: Predictor
    hidden_states: HiddenStates

    def forward(
        self,
        token_ids: Tensor,
        batch: AttentionMetadata,
        caches: list[LayerCache],
        between_layers: Callable[[], None] = lambda: None,
    ) -> Tensor:
        previous = self.hidden_states.by_slot.index_select(0, batch.slots)
        return self.predictor.forward(token_ids, previous, batch, caches[0])

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        return self.predictor.embeddings.logits(hidden.index_select(0, rows))


class MtpRunner(DraftRunner):
    """Moves every token one position back, which leaves out a sequence's first."""

    def _as_run(self, chunks: list[Chunk]) -> list[Chunk]:
        moved = (
            replace(each, start=each.start - 1) if each.start else replace(each, token_ids=each.token_ids[1:])
            for each in chunks
        )
        return super()._as_run([each for each in moved if each.token_ids])
