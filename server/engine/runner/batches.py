"""Turns a step's chunks into the `AttentionMetadata` that the kernels take."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headway.scheduling.limits import State
from headway.scheduling.plan import Chunk, ImageSpan
from headway_kernels.metadata import NO_STATE, AttentionMetadata, BlockTable, ImageRows, States


class Placeholders(NamedTuple):
    """The part of a run of an image's placeholders that lies in a step."""

    image: ImageSpan
    rows: slice  # of the step
    numbers: slice  # among all of the image's placeholders
    last_position: int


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


def with_images(
    batch: AttentionMetadata,
    chunks: Sequence[Chunk],
    features: Mapping[bytes, Tensor],
    upload: Callable[[Tensor], Tensor],
) -> AttentionMetadata:
    """Adds what the chunks' images change. It is the same for all models, whose layers heed only what they know."""
    if not any([chunk.images for chunk in chunks]):  # noqa: C419 (a list is quicker)
        return batch
    runs = list(_placeholders_in(chunks))
    if (shifts := _rotary_shifts(chunks, runs)).any():
        batch = replace(batch, rotary_shifts=upload(torch.from_numpy(shifts)))
    if not runs:
        return batch
    last_keys = integers([position for chunk in chunks for position in range(chunk.start, chunk.end)])
    for run in runs:
        last_keys[run.rows] = run.last_position
    rows = torch.cat([torch.arange(run.rows.start, run.rows.stop) for run in runs])
    own_features = torch.cat([features[run.image.key][run.numbers] for run in runs])
    return replace(batch, images=ImageRows(upload(rows), own_features), last_keys=upload(last_keys))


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


def row_starts_of(chunks: Sequence[Chunk]) -> list[int]:
    """Each chunk's first row in its step, and then the number of rows."""
    return list(itertools.accumulate((len(chunk.token_ids) for chunk in chunks), initial=0))


def integers(values: list[int]) -> Tensor:
    return torch.from_numpy(np.fromiter(values, np.int64, len(values)))


def _table_of(chunks: Sequence[Chunk], tables: Sequence[Sequence[int]], block_size: int) -> BlockTable:
    slots: list[int] = []
    rows = np.zeros((len(chunks), max(map(len, tables))), np.int64)
    for chunk, blocks, row in zip(chunks, tables, rows, strict=True):
        slots += (blocks[at // block_size] * block_size + at % block_size for at in range(chunk.start, chunk.end))
        row[: len(blocks)] = blocks
    return BlockTable(integers(slots), torch.from_numpy(rows))


def _placeholders_in(chunks: Sequence[Chunk]) -> Iterator[Placeholders]:
    end_row = 0
    for chunk in chunks:
        to_row, end_row = end_row - chunk.start, end_row + len(chunk.token_ids)
        for image in (each for each in chunk.images if each.end > chunk.start):
            before = 0  # placeholders in its earlier runs
            for start, end in image.runs:
                if (first := max(start, chunk.start)) < (stop := min(end, chunk.end)):
                    numbers = slice(before + first - start, before + stop - start)
                    yield Placeholders(image, slice(first + to_row, stop + to_row), numbers, stop - 1)
                before += end - start


def _rotary_shifts(chunks: Sequence[Chunk], runs: Sequence[Placeholders]) -> np.ndarray:
    """Qwen's positions less the plain ones, on the axes of time, rows and columns.

    In an image with a grid, time stands still, and the other two go by the grid. So it takes up only as many positions
    as its longer side has, and all later tokens move back.
    """

    def shift_after(images: Sequence[ImageSpan], position: int) -> int:
        return sum([max(each.grid) - each.tokens for each in images if each.grid[0] and each.end <= position])

    firsts = np.array([shift_after(chunk.images, chunk.start) for chunk in chunks], np.int64)
    lengths = [len(chunk.token_ids) for chunk in chunks]
    shifts, end_rows = firsts.repeat(lengths)[:, None].repeat(3, axis=1), np.cumsum(lengths)
    for image, rows, numbers, last_position in runs:
        if image.grid[0]:
            own = np.arange(numbers.start, numbers.stop)
            shifts[rows] += np.stack([0 * own, *np.divmod(own, image.grid[1])], axis=1) - own[:, None]
            chunk_end_row = end_rows[end_rows.searchsorted(rows.stop)]
            shifts[rows.stop : chunk_end_row] += shift_after([image], last_position + 1)
    return shifts


@functools.lru_cache(maxsize=4096)
def _packed(state: State) -> bytes:
    """A state has hundreds of blocks, and comes back in every other step."""
    return np.array(state, np.int64).tobytes()
