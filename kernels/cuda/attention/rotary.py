"""The kernel that normalises and rotates a token's queries and keys, and caches its keys and values.

It holds a head as two halves, whose elements pair up for the rotation. Those that aren't rotated pair up as well, with
an angle of zero.
"""

import triton
import triton.language as tl

from headway_kernels.cuda import fp8


@triton.jit(do_not_specialize=["is_shifted"])
def rotate_and_cache(
    qkv: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    angles: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    query_scales: tl.tensor,
    shifts: tl.tensor,
    is_shifted: tl.tensor,
    epsilon: tl.tensor,
    SECTIONS: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    ROTATED: tl.constexpr,
    CHANGED: tl.constexpr,
    QUERY_PAIRS: tl.constexpr,
    KEY_PAIRS: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """Grid: (rows, KV heads). Only a query's first CHANGED numbers change. The cache, norms and scales may be None.

    So are the `shifts` of a layer without SECTIONS. Any other reads them only if the step `is_shifted`.
    """
    HEADS: tl.constexpr = SHAPE.layer.heads
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token, position = qkv + (row * SHAPE.row_heads + SHAPE.gate_heads) * HEADS.size, tl.load(positions + row)
    angles += position * ROTATED
    if shifts is not None:
        shifts += 3 * row

    members = tl.arange(0, PADDED_GROUP)[:, None]
    queries, is_query = token + (kv_head * SHAPE.group + members) * HEADS.size, members < SHAPE.group
    lows, highs, inside = _pair_up(QUERY_PAIRS, ROTATED, CHANGED)
    cosines, sines = _load_own_angles(angles, shifts, is_shifted, SECTIONS, QUERY_PAIRS, ROTATED)
    low, high = _load_halves(queries, lows, highs, inside & is_query)
    if query_norm is not None:
        low, high = _normalise(low, high, query_norm, lows, highs, inside, epsilon, HEADS.size)
    tl.debug_barrier()  # several threads may hold one element, and all must read it before one overwrites it
    low, high = low * cosines - high * sines, high * cosines + low * sines
    if query_scales is not None:
        scale = tl.load(query_scales + position)
        low, high = low * scale, high * scale
    tl.store(queries + lows, low, inside & is_query)
    tl.store(queries + highs, high, inside & is_query)

    if cache is not None:
        if SHAPE.repeats > 1:
            if kv_head % SHAPE.repeats != 0:
                return
            kv_head //= SHAPE.repeats
        key_lows, key_highs, is_key = _pair_up(KEY_PAIRS, ROTATED, HEADS.size)
        if KEY_PAIRS != QUERY_PAIRS:
            cosines, sines = _load_own_angles(angles, shifts, is_shifted, SECTIONS, KEY_PAIRS, ROTATED)
        key, number = token + (HEADS.queries + kv_head) * HEADS.size, tl.load(slots + row)
        slot = cache + (number * SHAPE.layer.slot_size + number // SHAPE.layer.block_size * SHAPE.layer.block_gap)

        low, high = _load_halves(key, key_lows, key_highs, is_key)
        if key_norm is not None:
            low, high = _normalise(low, high, key_norm, key_lows, key_highs, is_key, epsilon, HEADS.size)
        low, high = low * cosines - high * sines, high * cosines + low * sines
        _cache(slot, kv_head, low, high, key_lows, key_highs, is_key, SHAPE)
        if not HEADS.latent:
            low, high = _load_halves(key + HEADS.kv * HEADS.size, key_lows, key_highs, is_key)
            if VALUE_NORM:
                low, high = _normalise(low, high, None, key_lows, key_highs, is_key, epsilon, HEADS.size)
            _cache(slot, HEADS.kv + kv_head, low, high, key_lows, key_highs, is_key, SHAPE)


@triton.jit
def _pair_up(PAIRS: tl.constexpr, ROTATED: tl.constexpr, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The columns of both halves, and which pairs aren't padding."""
    pairs = tl.arange(0, PAIRS)[None, :]
    if ROTATED == SIZE:
        lows, highs = pairs, pairs + SIZE // 2
    else:
        is_rotated = pairs < ROTATED // 2
        lows, highs = (
            tl.where(is_rotated, 0, ROTATED // 2) + pairs,
            tl.where(is_rotated, ROTATED // 2, SIZE // 2) + pairs,
        )
    return lows, highs, pairs < SIZE // 2


@triton.jit
def _load_own_angles(
    angles: tl.tensor,
    shifts: tl.tensor,
    is_shifted: tl.tensor,
    SECTIONS: tl.constexpr,
    PAIRS: tl.constexpr,
    ROTATED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each pair's cosine and sine, from its own axis's row of the table."""
    if shifts is None:
        cosines, sines = _load_angles(angles, PAIRS, ROTATED)
    else:
        pairs = tl.arange(0, PAIRS)[None, :]
        cosines, sines = _load_angles(angles + tl.load(shifts, is_shifted != 0, 0) * ROTATED, PAIRS, ROTATED)
        for axis in tl.static_range(1, 3):
            row = angles + tl.load(shifts + axis, is_shifted != 0, 0) * ROTATED
            own_cosines, own_sines = _load_angles(row, PAIRS, ROTATED)
            is_own = (pairs % 3 == axis) & (pairs < 3 * SECTIONS[axis - 1])
            cosines, sines = tl.where(is_own, own_cosines, cosines), tl.where(is_own, own_sines, sines)
    return cosines, sines


@triton.jit
def _load_angles(angles: tl.tensor, PAIRS: tl.constexpr, ROTATED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    pairs = tl.arange(0, PAIRS)[None, :]
    is_rotated = pairs < ROTATED // 2
    return tl.load(angles + pairs, is_rotated, 1.0), tl.load(angles + ROTATED // 2 + pairs, is_rotated, 0.0)


@triton.jit
def _load_halves(head: tl.tensor, lows: tl.tensor, highs: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(head + lows, inside, 0.0).to(tl.float32), tl.load(head + highs, inside, 0.0).to(tl.float32)


@triton.jit
def _normalise(
    low: tl.tensor,
    high: tl.tensor,
    weights: tl.tensor,
    lows: tl.tensor,
    highs: tl.tensor,
    inside: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """An RMS norm, whose weights may be None."""
    scale = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / SIZE + epsilon)
    if weights is None:
        low, high = low * scale, high * scale
    else:
        low_weights, high_weights = _load_halves(weights, lows, highs, inside)
        low, high = low * (scale * low_weights), high * (scale * high_weights)
    return low, high


@triton.jit
def _cache(
    slot: tl.tensor,
    vector: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    lows: tl.tensor,
    highs: tl.tensor,
    inside: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = SHAPE.layer.heads
    if SHAPE.layer.fp8:
        scale = tl.maximum(tl.max(tl.maximum(tl.abs(low), tl.abs(high))), fp8.MIN_PEAK) / fp8.LARGEST
        tl.store(fp8.scale_at(slot, vector, HEADS), scale)
        low, high = fp8.to_e4m3(low / scale), fp8.to_e4m3(high / scale)
    tl.store(slot + vector * HEADS.size + lows, low, inside)
    tl.store(slot + vector * HEADS.size + highs, high, inside)
