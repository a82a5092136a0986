"""Reads and writes the 8-bit KV cache, whose layout `headway_kernels.fp8` defines.

The conversions are bit operations, because GPUs before sm_89 have no e4m3 type. In a slot, the keys are the vectors
from 0 on, and the values those from KV_HEADS on.
"""

import triton
import triton.language as tl

from headway_kernels import fp8

LARGEST = tl.constexpr(fp8.LARGEST)
MIN_PEAK = tl.constexpr(fp8.MIN_PEAK)


@triton.jit
def load(
    slots: tl.tensor, vector: tl.tensor, written: tl.tensor, DTYPE: tl.constexpr, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One vector from each of the slots that these pointers begin, and its scale. What isn't `written` is zero.

    The caller scales its products instead of the vectors, which then fit a 16-bit type exactly.
    """
    columns = tl.arange(0, SHAPE.padded_size)[None, :]
    codes = tl.load(slots[:, None] + vector * SHAPE.size + columns, written[:, None] & (columns < SHAPE.size), 0)
    scales = tl.load(_scale_at(slots, vector, SHAPE.kv_heads, SHAPE.size), written, 0.0)
    # With its sign, exponent and mantissa in float16's places, a code reads as a 256th of its value.
    bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
    return bits.to(tl.float16, bitcast=True).to(DTYPE), 256 * scales


@triton.jit
def store(
    slot: tl.tensor,
    vector: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    half: tl.tensor,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Writes a vector that comes as two float32 halves, padded with zeros. `half` numbers their columns."""
    scale = tl.maximum(tl.max(tl.maximum(tl.abs(low), tl.abs(high))), MIN_PEAK) / LARGEST
    tl.store(_scale_at(slot, vector, KV_HEADS, SIZE), scale)
    codes = slot + vector * SIZE + half
    tl.store(codes, to_e4m3(low / scale), half < SIZE // 2)
    tl.store(codes + SIZE // 2, to_e4m3(high / scale), half < SIZE // 2)


@triton.jit
def _scale_at(slot: tl.tensor, vector: tl.tensor, KV_HEADS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    return (slot + 2 * KV_HEADS * SIZE).to(tl.pointer_type(tl.float32)) + vector


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    """Rounds to the nearest code, and ties to the even one."""
    magnitude = tl.abs(x)
    bits = magnitude.to(tl.int32, bitcast=True)
    # 20 bits of the mantissa go, and the exponent's bias falls from 127 to 7.
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Below 2^-6, codes count steps of 2^-9, and so do the last bits of a float32 near 2^14.
    subnormal = (magnitude + 2.0**14).to(tl.int32, bitcast=True) & 0xF
    return (tl.where(magnitude < 2.0**-6, subnormal, normal) | tl.where(x < 0, 0x80, 0)).to(tl.uint8)
