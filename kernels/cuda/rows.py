"""The kernels that work on one token at a time. They read and write 16-bit values and compute in float32."""

import triton
import triton.language as tl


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
) -> None:
    """Grid: (rows, KV heads). The cache is [slots, keys or values, KV heads, size]. Either norm may be None."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = qkv + row * ((GROUP + 2) * KV_HEADS * SIZE)
    half = tl.arange(0, PADDED_HALF)[None, :]
    inside = half < SIZE // 2
    angles += tl.load(positions + row) * SIZE
    cosines, sines = tl.load(angles + half, inside, 0.0), tl.load(angles + SIZE // 2 + half, inside, 0.0)

    members = tl.arange(0, PADDED_GROUP)[:, None]
    queries = token + (kv_head * GROUP + members) * SIZE + half
    _rotate(queries, queries, inside & (members < GROUP), half, cosines, sines, query_norm, epsilon, SIZE)

    key = token + (KV_HEADS * GROUP + kv_head) * SIZE + half
    cached_key = cache + (tl.load(slots + row) * 2 * KV_HEADS + kv_head) * SIZE + half
    _rotate(cached_key, key, inside, half, cosines, sines, key_norm, epsilon, SIZE)

    value, cached_value = key + KV_HEADS * SIZE, cached_key + KV_HEADS * SIZE
    tl.store(cached_value, tl.load(value, inside), inside)
    tl.store(cached_value + SIZE // 2, tl.load(value + SIZE // 2, inside), inside)


@triton.jit
def _rotate(
    target: tl.tensor,
    source: tl.tensor,
    inside: tl.tensor,
    half: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + SIZE // 2, inside, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / SIZE + epsilon)
        low *= scale * tl.load(norm + half, half < SIZE // 2, 0.0)
        high *= scale * tl.load(norm + SIZE // 2 + half, half < SIZE // 2, 0.0)
    tl.debug_barrier()  # several threads may hold one element, and all must read it before one overwrites it
    tl.store(target, low * cosines - high * sines, inside)
    tl.store(target + SIZE // 2, high * cosines + low * sines, inside)
