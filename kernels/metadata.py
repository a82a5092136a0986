"""Where a step's tokens stand in their sequences and in the cache. Positions and block numbers are int64."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

NO_ADAPTER = -1  # in place of a slot
NO_STATE = -1


class LayerCache(NamedTuple):
    """One layer's part of the cache's memory, and the number of the block table that it goes by."""

    memory: Tensor
    table: int = 0


class BlockTable(NamedTuple):
    """The blocks of one group of layers. The fields are as in `AttentionMetadata`."""

    slots: Tensor
    block_tables: Tensor


class States(NamedTuple):
    """The recurrent states that a step reads and writes. It never does both to the same one."""

    blocks: Tensor  # [states, blocks in a state]
    reads: Tensor  # [sequences]: the state before its first row, or `NO_STATE` for zeros
    writes: Tensor  # [tokens]: where the state after this row goes, or `NO_STATE`


class ImageRows(NamedTuple):
    """The rows of a step that are images' placeholders, and the features that take their place."""

    rows: Tensor  # [placeholders], ascending
    features: Tensor  # [placeholders, parts * hidden size]

    def part(self, number: int, size: int) -> Tensor:
        return self.features[:, number * size : (number + 1) * size]

    def among(self, rows: Tensor) -> "ImageRows | None":
        """For a step of only these rows."""
        is_kept = torch.isin(self.rows, rows)
        kept = ImageRows(torch.searchsorted(rows, self.rows[is_kept]), self.features[is_kept])
        return kept if len(kept.rows) else None


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """A step, as the layers that use the first block table see it."""

    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: block * block_size + offset
    row_starts: Tensor  # [sequences + 1]: sequence i has the rows from row_starts[i] up to row_starts[i + 1]
    block_tables: Tensor  # [sequences, most blocks]
    block_size: int
    lora_slots: Tensor | None = None  # [tokens], if any request uses an adapter: its slot, or `NO_ADAPTER`
    other_tables: tuple[BlockTable, ...] = ()
    states: States | None = None
    images: ImageRows | None = None
    # [tokens]: the position of the last key that each sees in a layer that attends both ways. None stands for their
    # own. Within a chunk these never fall, and never pass its end.
    last_keys: Tensor | None = None
    rotary_shifts: Tensor | None = None  # [tokens, 3]: added to the positions on each axis of `Attention.sections`

    def last_visible(self, both_ways: bool) -> Tensor:
        """The position of the last key that each token sees."""
        return self.last_keys if both_ways and self.last_keys is not None else self.positions

    def in_table(self, number: int) -> "AttentionMetadata":
        """As the layers of another table see it."""
        if not number:
            return self
        slots, block_tables = self.other_tables[number - 1]
        return replace(self, slots=slots, block_tables=block_tables)

    def moved(self, move: Callable[[Tensor], Tensor]) -> "AttentionMetadata":
        return AttentionMetadata(
            move(self.positions),
            move(self.slots),
            move(self.row_starts),
            move(self.block_tables),
            self.block_size,
            _if_any(move, self.lora_slots),
            tuple(BlockTable(*map(move, each)) for each in self.other_tables),
            self.states and States(*map(move, self.states)),
            self.images and ImageRows(*map(move, self.images)),
            _if_any(move, self.last_keys),
            _if_any(move, self.rotary_shifts),
        )

    def of_rows(self, rows: Tensor) -> "AttentionMetadata":
        """For only these rows, in ascending order. Some sequences may then have none."""
        assert not self.states  # a recurrence can't skip a row

        def pick(tensor: Tensor) -> Tensor:
            return tensor[rows]

        return replace(
            self,
            positions=self.positions[rows],
            slots=self.slots[rows],
            row_starts=torch.searchsorted(rows, self.row_starts),
            lora_slots=_if_any(pick, self.lora_slots),
            other_tables=tuple(each._replace(slots=each.slots[rows]) for each in self.other_tables),
            images=self.images and self.images.among(rows),
            last_keys=_if_any(pick, self.last_keys),
            rotary_shifts=_if_any(pick, self.rotary_shifts),
        )


def _if_any(function: Callable[[Tensor], Tensor], tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else function(tensor)
