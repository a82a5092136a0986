"""Attention whose bits depend neither on the batch nor on how a prompt is chunked.

One compiled loop serves prompt chunks and single queries, so they share their instructions and their order of sums.
Each span of keys gets a softmax of its own, and the spans are merged in their order. That gives the same bits whether
one program has them all, or several leave them as parts. Keys that a query can't see weigh exactly zero.
"""

import triton
import triton.language as tl

from headway_kernels.cuda.attention.key_splits import find_split, keys_of_split, merge, store_part, store_range
from headway_kernels.cuda.attention.tiles import attend_keys, end_key_of, find_tile, first_key_of, no_keys, store_tile


@triton.jit(do_not_specialize=["table_size", "sequences", "tiles", "shares", "max_parts"])
def attend_spans(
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
    last_keys: tl.tensor,
    sequences: tl.tensor,
    tiles: tl.tensor,
    shares: tl.tensor,
    max_parts: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Grid: ((tiles + shares + sequences) * KV heads,): the tiles of chunks, then the splits of single queries."""
    TOKENS: tl.constexpr = SHAPE.tile_rows // SHAPE.group
    number, kv_head = tl.program_id(0) // SHAPE.kv_heads, tl.program_id(0) % SHAPE.kv_heads
    if number < tiles:
        sequence, start, end, first_row = find_tile(tiles - 1 - number, row_starts, sequences, TOKENS)
        tokens = tl.where(end - start > 1, tl.minimum(end - first_row, TOKENS), 0).to(tl.int32)
        split, splits, first_part = 0, 1, 0
    else:
        sequence, split, splits, first_part = find_split(
            number - tiles, positions, row_starts, sequences, shares, max_parts, SHAPE
        )
        first_row, tokens = tl.load(row_starts + sequence), tl.minimum(splits, 1)
    if tokens <= 0:
        return

    position = tl.load(positions + first_row).to(tl.int32)
    table = block_tables + sequence * table_size.to(tl.int64)
    first_span = first_key_of(position, SHAPE) // SHAPE.span
    first_key, end_key = keys_of_split(
        position, end_key_of(last_keys, first_row, tokens, position), split, splits, SHAPE
    )
    sums, peaks, totals = no_keys(SHAPE.tile_rows, SHAPE)
    for span in range(first_key // SHAPE.span, tl.cdiv(end_key, SHAPE.span)):
        span_start, span_end = tl.maximum(span * SHAPE.span, first_key), tl.minimum((span + 1) * SHAPE.span, end_key)
        new_sums, new_peaks, new_totals = attend_keys(
            qkv, cache, table, last_keys, kv_head, first_row, tokens, position, span_start, span_end, SHAPE
        )
        if splits > 1:
            part = first_part + span - first_span
            store_part(part_sums, part_scales, part, kv_head, new_sums, new_peaks, new_totals, SHAPE)
        sums, peaks, totals = merge(sums, peaks, totals, new_sums, new_peaks, new_totals)

    if splits == 1:
        store_tile(out, gates, sinks, sums, peaks, totals, kv_head, first_row, tokens, SHAPE)
    if (number >= tiles) & (split == 0) & (kv_head == 0):
        store_range(part_ranges, sequence, first_part, tl.where(splits > 1, position // SHAPE.span + 1 - first_span, 0))
