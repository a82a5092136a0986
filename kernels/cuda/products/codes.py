"""The GPU's layout of quantised weights for weight-only products: how to pack it, and how a kernel decodes it.

All of it is 32-bit words, as [chunks, outputs, words], because Triton prefetches nothing narrower. A word's two halves
belong to neighbouring terms. So one shift and one mask decode two codes, into the register that a matrix unit takes.

- `data` has the codes' low 4 bits, or all 8. `high_bits` has the rest of 5-bit and 6-bit codes.
- `factors` has a scale and an offset in each word, or else two scales. They have the activations' type, and whatever
  would leave its range has moved into the float32 `output_scales`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from headway_kernels.backend import Matrix
from headway_kernels.cuda.products.tiles import CHUNK, CHUNK_TERMS, in_chunks
from headway_kernels.quantized import Factor, Quantized

MIN_GROUP_SIZE = 16
MAX_GROUP_SIZE = 64  # two scales fill a word. With one group in a chunk, the compiler also wastes instructions
DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # the table of MXFP4 and NVFP4
BOTH = tl.constexpr(0x10001)  # times a 16-bit pattern, it is that pattern in both halves of a word


@dataclass(frozen=True)
class Encoding:
    """All that the kernels have to be compiled for."""

    bits: int
    is_float: bool  # e4m3, or with 4 bits twice e2m1
    zero_point: int
    table: int  # 16 values, each a byte above -128, with the first one lowest. 0 for no table
    factor_words: int  # for each chunk and output
    has_offsets: bool

    @property
    def chunk_bytes(self) -> int:
        """For one output."""
        return CHUNK_TERMS * self.bits // 8 + 4 * self.factor_words


@dataclass(frozen=True, slots=True, kw_only=True)
class CodeMatrix(Matrix):
    encoding: Encoding
    terms: int
    high_bits: Tensor | None
    factors: Tensor | None
    output_scales: Tensor
    input_scales: Tensor | None  # [terms], at most 1
    order: Tensor | None  # [terms]: the input that each takes
    places: Tensor | None  # [inputs]: the term that takes each

    @property
    def nbytes(self) -> int:
        others = self.high_bits, self.factors, self.output_scales, self.input_scales, self.order, self.places
        return self.data.nbytes + sum(each.nbytes for each in others if each is not None)


def pack_codes(weight: Quantized, bias: Tensor | None, dtype: torch.dtype, device: torch.device) -> CodeMatrix:
    outputs, inputs = weight.shape
    if weight.group_size % MIN_GROUP_SIZE:
        weight = weight.regrouped(MIN_GROUP_SIZE)
    # Centred codes leave small offsets, which lose less when they are rounded.
    is_centred = weight.offsets and weight.bits < 8 and not weight.table
    zero_point = 2 ** (weight.bits - 1) if is_centred else weight.zero_point
    factors, output_scales = _pack_factors(weight, zero_point, dtype)
    if weight.output_scales is not None:
        output_scales = output_scales * weight.output_scales
    if (input_scales := weight.input_scales) is not None:  # so that no activation overflows
        largest = input_scales.abs().max()
        input_scales, output_scales = input_scales / largest, output_scales * largest

    is_float = weight.is_fp8 or weight.table == DOUBLED_E2M1
    table = int.from_bytes(bytes(value + 128 for value in weight.table), "little") if weight.table else 0
    factor_words = 0 if factors is None else factors.shape[2]
    codes, order = in_chunks(weight.codes.view(torch.uint8)), weight.order

    def moved(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.to(device)

    return CodeMatrix(
        (_pack_bits(codes, 8) if weight.bits == 8 else _pack_bits(codes & 15, 4)).to(device),
        inputs,
        outputs,
        bias,
        encoding=Encoding(weight.bits, is_float, zero_point, table, factor_words, bool(weight.offsets)),
        terms=weight.codes.shape[1],
        high_bits=moved(_pack_bits(codes >> 4, weight.bits - 4) if 4 < weight.bits < 8 else None),
        factors=moved(factors),
        output_scales=output_scales.to(device),
        input_scales=moved(input_scales),
        order=moved(None if order is None else order.int()),
        places=moved(None if order is None else order.argsort()[-inputs:].int()),
    )


def multiply_out(weight: Quantized, factors: Sequence[Factor], group_size: int) -> Tensor:
    """The product of these factors in float32, as [outputs, groups]. It is 1 if there are none."""
    outputs, terms = weight.codes.shape
    firsts = torch.arange(0, terms, group_size, device=weight.codes.device)
    ones = torch.ones(outputs, len(firsts), device=firsts.device)
    return math.prod((each.values[:, firsts // each.group_size].float() for each in factors), start=ones)


def _pack_factors(weight: Quantized, zero_point: int, dtype: torch.dtype) -> tuple[Tensor | None, Tensor]:
    """The words, and a scale for each output that goes with them."""
    if not (weight.group_size or weight.offsets):
        return None, multiply_out(weight, weight.scales, weight.codes.shape[1])[:, 0]
    group_size = math.gcd(weight.group_size, MAX_GROUP_SIZE)
    factors = multiply_out(weight, weight.scales, group_size)
    if weight.offsets:
        offsets = multiply_out(weight, weight.offsets, group_size) + (zero_point - weight.zero_point) * factors
        factors = torch.stack([factors, offsets], dim=2).flatten(1)
    # A power of two costs no bits. The largest factor becomes 32 to 64, so that 448 times it still fits float16.
    output_scales = (factors.abs().amax(dim=1).clamp(min=2.0**-100).log2().floor() - 5).exp2()
    width = CHUNK_TERMS // group_size * (2 if weight.offsets else 1)
    return in_chunks((factors / output_scales[:, None]).to(dtype), width).view(torch.int32), output_scales


def _pack_bits(codes: Tensor, bits: int) -> Tensor:
    """A chunk's first terms take the lowest bits of all the words' halves, the next terms the next bits, and so on."""
    # [chunks, outputs, a half's bytes, a byte's fields, halves]
    fields: Tensor = codes.unflatten(2, (2, 8 // bits, -1))
    packed = sum((fields[:, :, :, field] << field * bits for field in range(1, 8 // bits)), start=fields[:, :, :, 0])
    return packed.transpose(2, 3).flatten(2).contiguous().view(torch.int32)


@triton.jit
def decode(
    codes: tl.tensor,
    high_bits: tl.tensor,
    factors: tl.tensor,
    at: tl.tensor,
    DTYPE: tl.constexpr,
    ENCODING: tl.constexpr,
) -> tl.tensor:
    """Weights as [outputs, a chunk's terms], without input and output scales. `at` is chunk * outputs + output."""
    pairs = _load_pairs(codes, at, 8 if ENCODING.bits == 8 else 4)
    if high_bits is not None:
        pairs |= _load_pairs(high_bits, at, ENCODING.bits - 4) << 4
    weights = _values(pairs, DTYPE, ENCODING)
    if factors is not None:
        words = _load_words(factors, at, ENCODING.factor_words)
        if ENCODING.has_offsets:
            scales, offsets = _halves(words, DTYPE)
            weights = tl.fma(weights, _for_each_term(scales), _for_each_term(offsets))
        else:
            weights *= _for_each_term(_side_by_side(words, DTYPE))
    return weights


@triton.jit
def _values(pairs: tl.tensor, DTYPE: tl.constexpr, ENCODING: tl.constexpr) -> tl.tensor:
    """By bit operations, since a GPU converts integers to floats slowly, and before sm_89 has no e4m3 type."""
    MANTISSA: tl.constexpr = DTYPE.fp_mantissa_width
    # The float whose last bit is worth 1. With a small integer in its mantissa, it is larger by that integer.
    BASE: tl.constexpr = ((DTYPE.exponent_bias + MANTISSA) << MANTISSA) * BOTH
    if ENCODING.is_float:
        # With its fields in the wider type's places, a code reads as its value over a power of two.
        SIGN: tl.constexpr = 1 << (ENCODING.bits - 1)
        magnitudes = (pairs & ((SIGN - 1) * BOTH)) << (MANTISSA - (3 if ENCODING.bits == 8 else 1))
        signs = (pairs & (SIGN * BOTH)) << (16 - ENCODING.bits)
        POWER: tl.constexpr = 2.0 ** (DTYPE.exponent_bias - (7 if ENCODING.bits == 8 else 0))
        values = _side_by_side(signs | magnitudes, DTYPE) * tl.full([1, 1], POWER, DTYPE)
    elif ENCODING.table != 0 or ENCODING.bits == 8:
        if ENCODING.table != 0:
            pairs = (_look_up(pairs & 15, ENCODING) | (_look_up(pairs >> 16, ENCODING) << 16)) ^ (128 * BOTH)
        # bfloat16's mantissa has only 7 bits, so the sign's 128 is taken off separately.
        values = _side_by_side(pairs & (127 * BOTH) | BASE, DTYPE) - _side_by_side(pairs & (128 * BOTH) | BASE, DTYPE)
    else:
        values = _side_by_side(pairs | BASE, DTYPE) - tl.full([1, 1], 2**MANTISSA + ENCODING.zero_point, DTYPE)
    return values


@triton.jit
def _look_up(codes: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    low, high = tl.full([1, 1], ENCODING.table % 2**64, tl.uint64), tl.full([1, 1], ENCODING.table >> 64, tl.uint64)
    return (tl.where(codes < 8, low, high) >> ((codes & 7) * 8)).to(tl.uint32) & 255


@triton.jit
def _load_pairs(plane: tl.tensor, at: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The reverse of `_pack_bits`, with two terms' bits at the bottom of each word's halves."""
    shifts = (tl.arange(0, 16 // BITS) * BITS).to(tl.uint32)
    fields = _load_words(plane, at, CHUNK * BITS // 32)[:, None, :] >> shifts[None, :, None]
    return tl.reshape(fields & ((2**BITS - 1) * BOTH), [at.shape[0], CHUNK // 2])


@triton.jit
def _load_words(plane: tl.tensor, at: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    return tl.load(plane + (at[:, None] * WORDS + tl.arange(0, WORDS)[None, :])).to(tl.uint32, bitcast=True)


@triton.jit
def _halves(words: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return words.to(tl.uint16).to(DTYPE, bitcast=True), (words >> 16).to(tl.uint16).to(DTYPE, bitcast=True)


@triton.jit
def _side_by_side(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    low, high = _halves(words, DTYPE)
    return tl.reshape(tl.join(low, high), [words.shape[0], 2 * words.shape[1]])


@triton.jit
def _for_each_term(factors: tl.tensor) -> tl.tensor:
    each = tl.broadcast_to(factors[:, :, None], [factors.shape[0], factors.shape[1], CHUNK // factors.shape[1]])
    return tl.reshape(each, [factors.shape[0], CHUNK])
