"""Attention for single queries, with each sequence's keys split over as many programs as its length calls for.

Lengths are counted in spans, which are runs of keys at fixed positions. A split takes at most a fair share of all the
spans in the step. Every program works that out for itself, so a recorded launch suits any lengths.

A sequence with one split is finished at once. The others leave parts, which `merge_parts` finishes. A part is what
`attend_keys` returns, for all query heads. `part_ranges` has each single query's first part and its number of parts.
"""

import triton
import triton.language as tl

from headway_kernels.cuda.attention.tiles import NO_SCORE, attend_keys, finish, first_key_of, no_keys, store_tile

SEQUENCES_AT_ONCE = tl.constexpr(256)
PARTS_AT_ONCE = tl.constexpr(8)  # their loads overlap
MERGED_ELEMENTS = 1024  # of each part, in one program


@triton.jit(do_not_specialize=["table_size", "sequences", "shares"])
def attend_splits(
    out: tl.tensor,
    gates: tl.tensor,
    sinks: tl.tensor,
    part_sums: tl.tensor,
    part_scales: tl.tensor,
    part_ranges: tl.tensor,
    qkv: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    block_tables: tl.tensor,
    table_size: tl.tensor,
    sequences: tl.tensor,
    shares: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Each split leaves one part. Grid: ((shares + sequences) * KV heads,), since each sequence rounds up once."""
    number, kv_head = tl.program_id(0) // SHAPE.kv_heads, tl.program_id(0) % SHAPE.kv_heads
    sequence, split, splits, _ = find_split(number, positions, row_starts, sequences, shares, None, SHAPE)
    if splits == 0:
        return

    row = tl.load(row_starts + sequence)
    position = tl.load(positions + row).to(tl.int32)
    table = block_tables + sequence.to(tl.int64) * table_size
    first_key, end_key = keys_of_split(position, position + 1, split, splits, SHAPE)
    sums, peaks, totals = attend_keys(qkv, cache, table, None, kv_head, row, 1, position, first_key, end_key, SHAPE)
    if splits == 1:
        store_tile(out, gates, sinks, sums, peaks, totals, kv_head, row, 1, SHAPE)
    else:
        store_part(part_sums, part_scales, number, kv_head, sums, peaks, totals, SHAPE)
    if (split == 0) & (kv_head == 0):
        store_range(part_ranges, sequence, number, tl.where(splits > 1, splits, 0))


@triton.jit
def merge_parts(
    out: tl.tensor,
    gates: tl.tensor,
    sinks: tl.tensor,
    part_sums: tl.tensor,
    part_scales: tl.tensor,
    part_ranges: tl.tensor,
    row_starts: tl.tensor,
    MEMBERS: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """Merges each sequence's parts in their order. Grid: (sequences, KV heads, runs of a group's members)."""
    sequence, kv_head = tl.program_id(0), tl.program_id(1)
    row = tl.load(row_starts + sequence)
    first_part, parts = tl.load(part_ranges + 2 * sequence), tl.load(part_ranges + 2 * sequence + 1)
    if (tl.load(row_starts + sequence + 1) - row != 1) | (parts == 0):
        return

    members, columns = tl.program_id(2) * MEMBERS + tl.arange(0, MEMBERS), tl.arange(0, SHAPE.padded_size)[None, :]
    sums, peaks, totals = no_keys(MEMBERS, SHAPE)
    for start in range(0, parts, PARTS_AT_ONCE):
        for offset in tl.static_range(PARTS_AT_ONCE):
            heads = _heads_of(first_part + start + offset, kv_head, members, SHAPE)
            used = (start + offset < parts) & (members < SHAPE.group)
            new_sums = tl.load(part_sums + heads[:, None] * SHAPE.padded_size + columns, used[:, None], 0.0)
            new_peaks = tl.load(part_scales + 2 * heads, used, NO_SCORE)
            new_totals = tl.load(part_scales + 2 * heads + 1, used, 0.0)
            sums, peaks, totals = merge(sums, peaks, totals, new_sums, new_peaks, new_totals)
    result, query_heads = (sums, peaks[:, None], tl.maximum(totals, 1.0)[:, None]), kv_head * SHAPE.group + members
    finish(out, gates, sinks, *result, row, query_heads[:, None], columns, members[:, None] < SHAPE.group, SHAPE)


@triton.jit
def merge(
    sums: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    new_sums: tl.tensor,
    new_peaks: tl.tensor,
    new_totals: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Joins two results of `attend_keys`. If one saw no key, the other keeps its bits."""
    highest = tl.maximum(peaks, new_peaks)
    old, new = tl.exp2(peaks - highest), tl.exp2(new_peaks - highest)
    return sums * old[:, None] + new_sums * new[:, None], highest, totals * old + new_totals * new


@triton.jit
def find_split(
    number: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    sequences: tl.tensor,
    shares: tl.tensor,
    max_parts: tl.tensor,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For the step's split of that number: its sequence, its place there, and the splits there, or 0 if it is spare.

    `max_parts` is for a caller that leaves a part for each span, and else None. Such a caller also gets the sequence's
    first part. A sequence whose parts wouldn't fit stays whole.
    """
    zeros = tl.full([SEQUENCES_AT_ONCE], 0, tl.int32)
    all_spans = zeros
    for first in range(0, sequences, SEQUENCES_AT_ONCE):
        all_spans += _load_spans(first, positions, row_starts, sequences, SHAPE)
    share = tl.maximum(tl.cdiv(tl.sum(all_spans, 0), shares), 1)

    sequence, split, splits, first_part = zeros, zeros, zeros, zeros  # at most one element of each gets set
    splits_before, parts_before = 0, 0
    for first in range(0, sequences, SEQUENCES_AT_ONCE):
        spans = _load_spans(first, positions, row_starts, sequences, SHAPE)
        counts, first_parts = tl.cdiv(spans, share), zeros
        if max_parts is not None:
            parts = tl.where(counts > 1, spans, 0)
            first_parts = parts_before + tl.cumsum(parts, 0) - parts
            counts = tl.where(first_parts + parts <= max_parts, counts, tl.minimum(counts, 1))
            parts_before += tl.sum(parts, 0)
        places = number - (splits_before + tl.cumsum(counts, 0) - counts)
        splits_before += tl.sum(counts, 0)
        is_own = (places >= 0) & (places < counts)
        sequence = tl.where(is_own, first + tl.arange(0, SEQUENCES_AT_ONCE), sequence)
        split, splits = tl.where(is_own, places, split), tl.where(is_own, counts, splits)
        first_part = tl.where(is_own, first_parts, first_part)
    return tl.sum(sequence, 0), tl.sum(split, 0), tl.sum(splits, 0), tl.sum(first_part, 0)


@triton.jit
def keys_of_split(
    position: tl.tensor, end_key: tl.tensor, split: tl.tensor, splits: tl.tensor, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where the keys of one split start and end, for the queries from `position` on. Splits have whole spans."""
    first_key = first_key_of(position, SHAPE)
    first_span = first_key // SHAPE.span
    spans = (end_key - 1) // SHAPE.span + 1 - first_span
    own_first, own_end = first_span + split * spans // splits, first_span + (split + 1) * spans // splits
    return tl.maximum(own_first * SHAPE.span, first_key), tl.minimum(own_end * SHAPE.span, end_key)


@triton.jit
def store_part(
    part_sums: tl.tensor,
    part_scales: tl.tensor,
    part: tl.tensor,
    kv_head: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    members, columns = tl.arange(0, SHAPE.tile_rows), tl.arange(0, SHAPE.padded_size)[None, :]
    heads, inside = _heads_of(part, kv_head, members, SHAPE), members < SHAPE.group
    tl.store(part_sums + heads[:, None] * SHAPE.padded_size + columns, sums, inside[:, None])
    tl.store(part_scales + 2 * heads, peaks, inside)
    tl.store(part_scales + 2 * heads + 1, totals, inside)


@triton.jit
def store_range(part_ranges: tl.tensor, sequence: tl.tensor, first_part: tl.tensor, parts: tl.tensor) -> None:
    tl.store(part_ranges + 2 * sequence, first_part)
    tl.store(part_ranges + 2 * sequence + 1, parts)


@triton.jit
def _load_spans(
    first: tl.tensor, positions: tl.tensor, row_starts: tl.tensor, sequences: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """The numbers of spans of the sequences from `first` on, with 0 for any that isn't a single query."""
    numbers = first + tl.arange(0, SEQUENCES_AT_ONCE)
    rows = tl.load(row_starts + numbers, numbers < sequences, 0)
    is_single = tl.load(row_starts + numbers + 1, numbers < sequences, 0) - rows == 1
    own_positions = tl.load(positions + rows, is_single, 0).to(tl.int32)
    return tl.where(is_single, own_positions // SHAPE.span - first_key_of(own_positions, SHAPE) // SHAPE.span + 1, 0)


@triton.jit
def _heads_of(part: tl.tensor, kv_head: tl.tensor, members: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Indexes into [parts, query heads]."""
    return (part.to(tl.int64) * SHAPE.kv_heads + kv_head) * SHAPE.group + members
