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
            None if self.lora_slots is None else move(self.lora_slots),
            tuple(BlockTable(*map(move, each)) for each in self.other_tables),
            self.states and States(*map(move, self.states)),
        )

    def of_rows(self, rows: Tensor) -> "AttentionMetadata":
        """For only these rows, in ascending order. Some sequences may then have none."""
        assert not self.states  # a recurrence can't skip a row
        return replace(
            self,
            positions=self.positions[rows],
            slots=self.slots[rows],
            row_starts=torch.searchsorted(rows, self.row_starts),
            lora_slots=None if self.lora_slots is None else self.lora_slots[rows],
            other_tables=tuple(each._replace(slots=each.slots[rows]) for each in self.other_tables),
        )
