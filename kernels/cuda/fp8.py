"""Conversions to and from e4m3, and the scales of the 8-bit KV cache, whose layout `headway_kernels.fp8` defines.

The conversions are bit operations, because GPUs before sm_89 have no e4m3 type.
"""

import triton
import triton.language as tl

from headway_kernels import fp8

LARGEST = tl.constexpr(fp8.LARGEST)
MIN_PEAK = tl.constexpr(fp8.MIN_PEAK)
SHORTFALL = tl.constexpr(256)


@triton.jit
def scale_at(slot: tl.tensor, vector: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    return (slot + HEADS.cached_vectors * HEADS.size).to(tl.pointer_type(tl.float32)) + vector


@triton.jit
def from_e4m3(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Exactly the values over SHORTFALL: that is what a code's fields read as in float16's places."""
    bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
    return bits.to(tl.float16, bitcast=True).to(DTYPE)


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
