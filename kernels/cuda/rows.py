"""The kernels that work on one token at a time. They read and write 16-bit values and compute in float32."""

import triton
import triton.language as tl

from headway_kernels.cuda import fp8


@triton.jit
def add_rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    """Grid: (rows,)."""
    columns = tl.arange(0, PADDED_SIZE)
    inside = columns < SIZE
    at = tl.program_id(0).to(tl.int64) * SIZE + columns
    total = tl.load(x + at, inside, 0.0).to(tl.float32) + tl.load(residual + at, inside, 0.0).to(tl.float32)
    tl.store(residual + at, total, inside)
    scale = tl.rsqrt(tl.sum(total * total, 0) / SIZE + epsilon)
    tl.store(x + at, total * scale * tl.load(weight + columns, inside, 0.0), inside)


@triton.jit
def gated_activation(out: tl.tensor, gate_up: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> None:
    """Grid: (rows, tiles of a row)."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < SIZE
    gate = tl.load(gate_up + 2 * row * SIZE + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * SIZE + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * SIZE + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def rotate_and_cache(
    qkv: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    angles: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    epsilon: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    FP8_SLOT_BYTES: tl.constexpr,
) -> None:
    """Grid: (rows, KV heads). A 16-bit cache is [slots, keys or values, KV heads, size]. A norm may be None."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = qkv + row * ((GROUP + 2) * KV_HEADS * SIZE)
    half = tl.arange(0, PADDED_HALF)[None, :]
    inside = half < SIZE // 2
    angles += tl.load(positions + row) * SIZE
    cosines, sines = tl.load(angles + half, inside, 0.0), tl.load(angles + SIZE // 2 + half, inside, 0.0)

    members = tl.arange(0, PADDED_GROUP)[:, None]
    queries = token + (kv_head * GROUP + members) * SIZE + half
    is_query = inside & (members < GROUP)
    low, high = _rotate(queries, is_query, half, cosines, sines, query_norm, epsilon, SIZE)
    _store_halves(queries, low, high, is_query, SIZE)

    key, slot = token + (KV_HEADS * GROUP + kv_head) * SIZE + half, tl.load(slots + row)
    value = key + KV_HEADS * SIZE
    low, high = _rotate(key, inside, half, cosines, sines, key_norm, epsilon, SIZE)
    if FP8_SLOT_BYTES:
        fp8.store(cache + slot * FP8_SLOT_BYTES, kv_head, low, high, half, KV_HEADS, SIZE)
        low, high = _load_halves(value, inside, SIZE)
        fp8.store(cache + slot * FP8_SLOT_BYTES, KV_HEADS + kv_head, low, high, half, KV_HEADS, SIZE)
    else:
        cached_key = cache + (slot * 2 * KV_HEADS + kv_head) * SIZE + half
        _store_halves(cached_key, low, high, inside, SIZE)
        cached_value = cached_key + KV_HEADS * SIZE
        tl.store(cached_value, tl.load(value, inside), inside)
        tl.store(cached_value + SIZE // 2, tl.load(value + SIZE // 2, inside), inside)


@triton.jit
def _rotate(
    source: tl.tensor,
    inside: tl.tensor,
    half: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    low, high = _load_halves(source, inside, SIZE)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / SIZE + epsilon)
        low *= scale * tl.load(norm + half, half < SIZE // 2, 0.0)
        high *= scale * tl.load(norm + SIZE // 2 + half, half < SIZE // 2, 0.0)
    tl.debug_barrier()  # several threads may hold one element, and all must read it before one overwrites it
    return low * cosines - high * sines, high * cosines + low * sines


@triton.jit
def _load_halves(source: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + SIZE // 2, inside, 0.0).to(tl.float32)


@triton.jit
def _store_halves(target: tl.tensor, low: tl.tensor, high: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr) -> None:
    tl.store(target, low, inside)
    tl.store(target + SIZE // 2, high, inside)
