"""Block tables that stay on the device, so that a step uploads only the blocks that are new."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from headway.engine.runner.batches import states_of
from headway.scheduling.limits import CacheCosts
from headway.scheduling.plan import Chunk
from headway_kernels.gpu import Gpu
from headway_kernels.metadata import AttentionMetadata, BlockTable, States

PADDING = np.zeros(1, np.int64)


@dataclass(slots=True)
class Row:
    """A row of each table, which mirror one sequence's lists of blocks."""

    number: int
    blocks: Sequence[int]  # held, so that no other list gets its id
    uploaded: list[int]  # by table


class BlockTables:
    """Has a row for each sequence that ran lately. A list of blocks only grows, so its identity says whose it is."""

    def __init__(self, gpu: Gpu, *, sequences: int, blocks_each: int, block_size: int, costs: CacheCosts) -> None:
        self._upload = gpu.upload
        self._block_size = block_size
        self._state_blocks = costs.state_blocks
        self._tables = torch.zeros(costs.tables, sequences, blocks_each, dtype=torch.int64, device=gpu.device)
        self.reset()

    def reset(self) -> None:
        """Forgets what the rows hold. An interrupted step may have noted blocks that it never uploaded."""
        self._rows: dict[int, Row] = {}  # by the id of the list
        self._free = list(range(self._tables.shape[1]))

    def batch_for(self, chunks: Sequence[Chunk]) -> AttentionMetadata:
        """What `make_batch` gives, but on the device, and in a time that doesn't depend on the sequences' lengths."""
        numbers, new_cells, new_blocks = self._find_rows(chunks)
        starts = _array([chunk.start for chunk in chunks])
        lengths = _array([len(chunk.token_ids) for chunk in chunks])
        row_starts = np.concatenate([[0], lengths.cumsum()])
        positions = np.arange(row_starts[-1]) + (starts - row_starts[:-1]).repeat(lengths)
        columns, offsets = np.divmod(positions, self._block_size)
        cells = numbers.repeat(lengths) * self._tables.shape[2] + columns
        arrays = [new_cells, new_blocks, cells, offsets, positions, row_starts, numbers]
        if not self._state_blocks:
            return self._look_up(*self._upload_together(*arrays), width=int(columns.max()) + 1, states=None)
        arrays += (each.numpy().ravel() for each in states_of(chunks, self._state_blocks))
        *parts, blocks, reads, writes = self._upload_together(*arrays)
        states = States(blocks.view(-1, self._state_blocks), reads, writes)
        return self._look_up(*parts, width=int(columns.max()) + 1, states=states)

    def _look_up(self, *parts: Tensor, width: int, states: States | None) -> AttentionMetadata:
        new_cells, new_blocks, cells, offsets, positions, row_starts, numbers = parts
        self._tables.view(-1).index_copy_(0, new_cells, new_blocks)
        (slots, first), *others = (
            BlockTable(
                offsets.add(table.view(-1).index_select(0, cells), alpha=self._block_size),
                table[:, :width].index_select(0, numbers),
            )
            for table in self._tables
        )
        return AttentionMetadata(positions, slots, row_starts, first, self._block_size, None, tuple(others), states)

    def _find_rows(self, chunks: Sequence[Chunk]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each chunk's row, and the cells of the tables that have to change, with their new contents."""
        numbers: list[int] = []
        cells: list[int] = []
        contents: list[int] = []
        _, rows, width = self._tables.shape
        for chunk in chunks:
            row = self._rows.get(id(chunk.blocks)) or self._claim_row(chunk.blocks, chunks)
            numbers.append(row.number)
            others_grew = chunk.other_tables and row.uploaded != [*map(len, chunk.tables)]
            if row.uploaded[0] < len(chunk.blocks) or others_grew:
                for table, blocks in enumerate(chunk.tables):
                    first_cell = (table * rows + row.number) * width
                    cells += range(first_cell + row.uploaded[table], first_cell + len(blocks))
                    contents += blocks[row.uploaded[table] :]
                    row.uploaded[table] = len(blocks)
        return _array(numbers), _array(cells), _array(contents)

    def _claim_row(self, blocks: Sequence[int], chunks: Sequence[Chunk]) -> Row:
        if not self._free:  # earlier steps read their rows before this one overwrites them, since there is one stream
            idle = self._rows.keys() - {id(chunk.blocks) for chunk in chunks}
            self._free = [self._rows.pop(each).number for each in idle]
        row = self._rows[id(blocks)] = Row(self._free.pop(), blocks, [0] * len(self._tables))
        return row

    def _upload_together(self, *parts: np.ndarray) -> Sequence[Tensor]:
        """One copy for all. Each part begins at a multiple of 16 bytes, or Triton would compile its kernels again."""
        padded = [each for part in parts for each in (part, PADDING[: len(part) % 2])]
        return self._upload(torch.from_numpy(np.concatenate(padded))).split_with_sizes(list(map(len, padded)))[::2]


def _array(values: list[int]) -> np.ndarray:
    return np.fromiter(values, np.int64, len(values))
