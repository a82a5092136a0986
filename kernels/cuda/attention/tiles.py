"""Paged attention for any mix of prompt chunks and single tokens.

A program takes a tile of queries that share a KV head, so it reads each key once for the whole group. A sequence with
a single query can't fill the GPU that way, so its keys are split over several programs, whose results are then merged.
Block tables and row numbers are int64, and so is every offset that derives from them.
"""

import triton
import triton.language as tl

from headway_kernels.cuda import fp8

LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a tile with no visible key gives weights of 0 and not NaN
MAX_EXPONENT = tl.constexpr(100.0)  # a sink that outweighs the keys by more leaves as little of them


# Triton would otherwise compile again whenever one of these numbers is 1 or a multiple of 16.
@triton.jit(do_not_specialize=["table_size", "sequences"])
def attend_chunks(
    out: tl.tensor,
    gates: tl.tensor,
    sinks: tl.tensor,
    qkv: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    block_tables: tl.tensor,
    table_size: tl.tensor,
    last_keys: tl.tensor,
    sequences: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """The sequences with several queries. Grid: (rows // tokens in a tile + sequences, KV heads)."""
    TOKENS: tl.constexpr = SHAPE.tile_rows // SHAPE.group
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # late tokens see the most keys, so they start first
    kv_head = tl.program_id(1)

    sequence, start, end, first_row = find_tile(tile, row_starts, sequences, TOKENS)
    if (end - start == 1) | (first_row >= end):
        return

    tokens = tl.minimum(end - first_row, TOKENS).to(tl.int32)
    position = tl.load(positions + first_row).to(tl.int32)
    table = block_tables + sequence * table_size
    first_key, end_key = first_key_of(position, SHAPE), end_key_of(last_keys, first_row, tokens, position)
    result = attend_keys(qkv, cache, table, last_keys, kv_head, first_row, tokens, position, first_key, end_key, SHAPE)
    store_tile(out, gates, sinks, *result, kv_head, first_row, tokens, SHAPE)


@triton.jit(do_not_specialize=["table_size"])
def attend_singles(
    partial_sums: tl.tensor,
    partial_scales: tl.tensor,
    qkv: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    block_tables: tl.tensor,
    table_size: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """The sequences with one query. Grid: (sequences, KV heads, splits). `merge_splits` finishes the job."""
    sequence, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    row = tl.load(row_starts + sequence)
    if tl.load(row_starts + sequence + 1) - row != 1:
        return

    position = tl.load(positions + row).to(tl.int32)
    first_key = first_key_of(position, SHAPE)
    share = tl.cdiv(position + 1 - first_key, splits * SHAPE.tile_keys) * SHAPE.tile_keys
    first_key += split * share
    end_key = tl.minimum(first_key + share, position + 1)
    table = block_tables + sequence * table_size
    sums, peaks, totals = attend_keys(qkv, cache, table, None, kv_head, row, 1, position, first_key, end_key, SHAPE)

    members, columns = tl.arange(0, SHAPE.tile_rows), tl.arange(0, SHAPE.padded_size)[None, :]
    parts = ((sequence.to(tl.int64) * SHAPE.kv_heads + kv_head) * SHAPE.group + members) * splits + split
    inside = members < SHAPE.group
    tl.store(partial_sums + parts[:, None] * SHAPE.padded_size + columns, sums, inside[:, None])
    tl.store(partial_scales + 2 * parts, peaks, inside)
    tl.store(partial_scales + 2 * parts + 1, totals, inside)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    out: tl.tensor,
    gates: tl.tensor,
    sinks: tl.tensor,
    partial_sums: tl.tensor,
    partial_scales: tl.tensor,
    row_starts: tl.tensor,
    splits: tl.tensor,
    MAX_SPLITS: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """Grid: (sequences, query heads)."""
    sequence, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row = tl.load(row_starts + sequence)
    if tl.load(row_starts + sequence + 1) - row != 1:
        return

    columns = tl.arange(0, SHAPE.padded_size)
    used = tl.arange(0, MAX_SPLITS) < splits
    parts = (sequence.to(tl.int64) * heads + head) * splits + tl.arange(0, MAX_SPLITS)
    peaks = tl.load(partial_scales + 2 * parts, used, NO_SCORE)
    peak = tl.max(peaks, 0)
    rescale = tl.exp2(peaks - peak)
    total = tl.sum(rescale * tl.load(partial_scales + 2 * parts + 1, used, 0.0), 0)
    sums = tl.load(partial_sums + parts[:, None] * SHAPE.padded_size + columns[None, :], used[:, None], 0.0)
    finish(out, gates, sinks, tl.sum(rescale[:, None] * sums, 0), peak, total, row, head, columns, True, SHAPE)


@triton.jit
def find_tile(
    tile: tl.tensor, row_starts: tl.tensor, sequences: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The tile's sequence, where that one's rows start and end, and the tile's first row, which may lie past them."""
    # Sequence i owns the tiles from row_starts[i] // TOKENS + i on, which is enough however its rows are aligned.
    sequence, after = 0, sequences
    while after - sequence > 1:
        middle = (sequence + after) // 2
        is_later = tl.load(row_starts + middle) // TOKENS + middle > tile
        sequence, after = tl.where(is_later, sequence, middle), tl.where(is_later, middle, after)
    start, end = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    first_row = start + (tile - start // TOKENS - sequence) * TOKENS
    return sequence, start, end, first_row


@triton.jit
def store_tile(
    out: tl.tensor,
    gates: tl.tensor,
    sinks: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    kv_head: tl.tensor,
    first_row: tl.tensor,
    tokens: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Finishes the softmax of a tile of queries."""
    lanes, columns = tl.arange(0, SHAPE.tile_rows)[:, None], tl.arange(0, SHAPE.padded_size)[None, :]
    rows, heads = first_row + lanes // SHAPE.group, kv_head * SHAPE.group + lanes % SHAPE.group
    result = sums, peaks[:, None], tl.maximum(totals, 1.0)[:, None]
    finish(out, gates, sinks, *result, rows, heads, columns, lanes < tokens * SHAPE.group, SHAPE)


@triton.jit
def finish(
    out: tl.tensor,
    gates: tl.tensor,
    sinks: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    columns: tl.tensor,
    is_query: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Stores the outputs of these rows' query heads. `gates` is `qkv` or None, and the sinks may be None too."""
    HEADS: tl.constexpr = SHAPE.layer.heads
    inside = (columns < HEADS.value_size) & is_query
    if sinks is not None:
        totals += tl.exp2(tl.minimum(tl.load(sinks + heads, is_query, 0.0) * LOG2_E - peaks, MAX_EXPONENT))
    outputs = sums / totals
    if gates is not None:
        own_gates = tl.load(gates + (rows * SHAPE.row_heads + heads) * HEADS.size + columns, inside, 0.0)
        outputs *= tl.sigmoid(own_gates.to(tl.float32))
    tl.store(out + (rows * HEADS.queries + heads) * HEADS.value_size + columns, outputs, inside)


@triton.jit
def first_key_of(position: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """The start of the first tile of keys that a query sees into."""
    if SHAPE.layer.window:
        return tl.maximum(position + 1 - SHAPE.layer.window, 0) // SHAPE.tile_keys * SHAPE.tile_keys
    else:
        return position * 0


@triton.jit
def end_key_of(last_keys: tl.tensor, first_row: tl.tensor, tokens: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Where the keys end that so many tokens from `position` on see. A causal layer's `last_keys` are None."""
    if last_keys is None:
        return position + tokens
    else:
        return tl.load(last_keys + first_row + tokens - 1).to(tl.int32) + 1


@triton.jit
def no_keys(ROWS: tl.constexpr, SHAPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """What `attend_keys` returns for an empty range."""
    sums = tl.full([ROWS, SHAPE.padded_size], 0, tl.float32)
    return sums, tl.full([ROWS], NO_SCORE, tl.float32), tl.full([ROWS], 0, tl.float32)


@triton.jit
def attend_keys(
    qkv: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    last_keys: tl.tensor,
    kv_head: tl.tensor,
    first_row: tl.tensor,
    tokens: tl.tensor,
    position: tl.tensor,
    first_key: tl.tensor,
    end_key: tl.tensor,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An online softmax in base 2. Returns each row's weighted sum of values, peak score and sum of weights."""
    LAYER: tl.constexpr = SHAPE.layer
    HEADS: tl.constexpr = LAYER.heads
    rows = tl.arange(0, SHAPE.tile_rows)[:, None]
    heads = (first_row + rows // SHAPE.group) * SHAPE.row_heads + kv_head * SHAPE.group + rows % SHAPE.group
    queries_at, is_query = qkv + (SHAPE.gate_heads + heads) * HEADS.size, rows < tokens * SHAPE.group
    queries = _load_run(queries_at, is_query, SHAPE.rest, HEADS.value_size, SHAPE.padded_size, qkv)
    if SHAPE.rest:  # a tile's sides are powers of two, so a latent key of 64 + 512 takes two products
        query_rests = _load_run(queries_at, is_query, 0, SHAPE.rest, SHAPE.padded_rest, qkv)
    query_positions, key_vector = position + rows // SHAPE.group, kv_head // SHAPE.repeats
    last_visible = query_positions
    if last_keys is not None:
        last_visible = tl.load(last_keys + first_row + rows // SHAPE.group, is_query, 0).to(tl.int32)

    sums, peaks, totals = no_keys(SHAPE.tile_rows, SHAPE)
    # From 0: where a loop's start comes out of another loop, Triton 3.7 neither widens its loads nor prefetches.
    for offset in range(0, end_key - first_key, SHAPE.tile_keys):
        key_positions = first_key + offset + tl.arange(0, SHAPE.tile_keys)
        written = key_positions < end_key  # other slots may hold anything, and 0 times NaN is NaN
        if LAYER.window:
            written &= key_positions > position - LAYER.window
        blocks = tl.load(table + key_positions // LAYER.block_size, written, 0)
        slots = blocks * LAYER.block_size + key_positions % LAYER.block_size
        starts, is_key = slots * LAYER.slot_size + blocks * LAYER.block_gap, written[:, None]
        keys_at = cache + (starts[:, None] + key_vector.to(tl.int64) * HEADS.size)
        keys = _load_run(keys_at, is_key, SHAPE.rest, HEADS.value_size, SHAPE.padded_size, qkv)
        if HEADS.latent:
            values = keys
        else:
            values = _load_run(keys_at, is_key, HEADS.kv * HEADS.size, HEADS.size, SHAPE.padded_size, qkv)

        scores = tl.dot(queries, tl.trans(keys))
        if SHAPE.rest:
            key_rests = _load_run(keys_at, is_key, 0, SHAPE.rest, SHAPE.padded_rest, qkv)
            scores = tl.dot(query_rests, tl.trans(key_rests), scores)
        if LAYER.fp8:  # the products are scaled instead of the vectors, which then fit a 16-bit type exactly
            scales_at = fp8.scale_at(cache + starts, key_vector, HEADS)
            key_scales = fp8.SHORTFALL * tl.load(scales_at, written, 0.0)
            value_scales = key_scales if HEADS.latent else fp8.SHORTFALL * tl.load(scales_at + HEADS.kv, written, 0.0)
            scores *= key_scales[None, :]
        if LAYER.softcap > 0:
            tanh = 2 * tl.sigmoid(scores * (2 * LAYER.scale / LAYER.softcap)) - 1
            scores = tanh * (LAYER.softcap * LOG2_E)
        else:
            scores *= LAYER.scale * LOG2_E
        visible = key_positions[None, :] <= last_visible
        if LAYER.window:
            visible &= key_positions[None, :] > query_positions - LAYER.window
        scores = tl.where(visible, scores, float("-inf"))

        new_peaks = tl.maximum(peaks, tl.max(scores, 1))
        rescale, weights = tl.exp2(peaks - new_peaks), tl.exp2(scores - new_peaks[:, None])
        scaled = weights * value_scales[None, :] if LAYER.fp8 else weights
        sums = tl.dot(scaled.to(values.dtype), values, sums * rescale[:, None])
        totals = totals * rescale + tl.sum(weights, 1)
        peaks = new_peaks
    return sums, peaks, totals


@triton.jit
def _load_run(
    starts: tl.tensor,
    wanted: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
    like: tl.tensor,
) -> tl.tensor:
    """So many numbers from FIRST on after each pointer, padded with zeros, in the type that `like` points to."""
    columns = tl.arange(0, PADDED)[None, :]
    run = tl.load(starts + columns + FIRST, wanted & (columns < COUNT), 0)
    return fp8.from_e4m3(run, like.dtype.element_ty) if run.dtype == tl.uint8 else run
