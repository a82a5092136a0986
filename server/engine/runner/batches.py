"""Turns a step's chunks into the `AttentionMetadata` that the kernels take."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headway.scheduling.limits import State
from headway.scheduling.plan import Chunk
from headway_kernels.metadata import NO_STATE, AttentionMetadata, BlockTable, States


def make_batch(chunks: Sequence[Chunk], block_size: int, state_blocks: int = 0) -> AttentionMetadata:
    positions: list[int] = []
    row_starts = [0]
    for chunk in chunks:
        positions += range(chunk.start, chunk.end)
        row_starts.append(len(positions))
    first, *others = (_table_of(chunks, own, block_size) for own in zip(*(each.tables for each in chunks), strict=True))
    return AttentionMetadata(
        *(integers(positions), first.slots, integers(row_starts), first.block_tables, block_size),
        other_tables=tuple(others),
        states=states_of(chunks, state_blocks) if state_blocks else None,
    )


def states_of(chunks: Sequence[Chunk], state_blocks: int) -> States:
    states: list[State] = []
    reads: list[int] = []
    writes: list[int] = []
    for chunk in chunks:
        reads.append(len(states) if chunk.state else NO_STATE)
        states += [chunk.state] if chunk.state else []
        writes += [NO_STATE] * len(chunk.token_ids)
        for position, state in chunk.saves:
            writes[position - chunk.end - 1] = len(states)
            states.append(state)
    rows = bytearray().join(map(_packed, states or [(0,) * state_blocks]))
    return States(torch.frombuffer(rows, dtype=torch.int64).view(-1, state_blocks), integers(reads), integers(writes))


def integers(values: list[int]) -> Tensor:
    return torch.from_numpy(np.fromiter(values, np.int64, len(values)))


def _table_of(chunks: Sequence[Chunk], tables: Sequence[Sequence[int]], block_size: int) -> BlockTable:
    slots: list[int] = []
    rows = np.zeros((len(chunks), max(map(len, tables))), np.int64)
    for chunk, blocks, row in zip(chunks, tables, rows, strict=True):
        slots += (blocks[at // block_size] * block_size + at % block_size for at in range(chunk.start, chunk.end))
        row[: len(blocks)] = blocks
    return BlockTable(integers(slots), torch.from_numpy(rows))


@functools.lru_cache(maxsize=4096)
def _packed(state: State) -> bytes:
    """A state has hundreds of blocks, and comes back in every other step."""
    return np.array(state, np.int64).tobytes()
