"""Unpacks GGUF's quantised blocks into `Quantized`, with the very same codes and scales.

Each function takes a matrix's blocks apart in the order of the fields in ggml's struct for that type.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import IQ4_NL, MXFP4
from numpy.typing import NDArray
from torch import Tensor

from headway_kernels.quantized import Factor, Quantized

Bytes = NDArray[np.uint8]  # [rows, bytes], and contiguous
BLOCK, SUPER_BLOCK = 32, 256  # weights
BYTES_AT_ONCE = 256 << 10


def unpack(rows: Bytes, kind: GGMLQuantizationType) -> Quantized:
    """Works on a few rows at a time. Whole matrices in between would miss the cache, and fault in fresh pages."""
    unpacker, step = UNPACKERS[kind], math.ceil(BYTES_AT_ONCE / rows.shape[1])
    whole = unpacker(rows[:1]).map_outputs(lambda row: row.new_empty(len(rows), row.shape[1]))
    for start in range(0, len(rows), step):
        some = slice(start, start + step)
        whole[(some,)].map_outputs(Tensor.copy_, unpacker(rows[some]))
    return whole


def packed_bits(kind: GGMLQuantizationType) -> float:
    """What a weight takes as `Quantized`, with its share of the scales and offsets."""
    weights, size = GGML_QUANT_SIZES[kind]
    block = unpack(np.zeros((1, size), np.uint8), kind)
    return block.bits + 8 * sum(each.values.nbytes for each in block.scales + block.offsets) / weights


def _q8_0(rows: Bytes) -> Quantized:
    scales, codes = _fields(rows, 2, 32)
    return Quantized(codes=torch.from_numpy(codes).view(torch.int8), bits=8, scales=(_halves(scales, BLOCK),))


def _q4_or_q5(rows: Bytes, *, bits: int, has_offsets: bool) -> Quantized:
    scales, offsets, fifth_bits, nibbles = _fields(rows, 2, 2 * has_offsets, 4 * (bits == 5), 16)
    codes = _spread(nibbles, bits=4, run=16)
    if bits == 5:
        codes |= np.unpackbits(fifth_bits, axis=1, bitorder="little") << 4
    return Quantized(
        codes=torch.from_numpy(codes),
        bits=bits,
        zero_point=0 if has_offsets else 2 ** (bits - 1),
        scales=(_halves(scales, BLOCK),),
        offsets=(_halves(offsets, BLOCK),) if has_offsets else (),
    )


def _q4_k_or_q5_k(rows: Bytes, *, bits: int) -> Quantized:
    scale, minimum, first_scales, first_minimums, rest, fifth_bits, nibbles = _fields(
        rows, 2, 2, 4, 4, 4, 32 * (bits == 5), 128
    )
    codes = _spread(nibbles, bits=4, run=32)
    if bits == 5:
        codes |= _spread(fifth_bits, bits=1, run=32) << 4

    def of_eight_blocks(first: Bytes, low_bits: NDArray[np.integer]) -> NDArray[np.int8]:
        """Numbers of 6 bits. The last four keep their top bits in those that the first four leave free."""
        halves = [each.view(np.uint32) for each in (first & 63, low_bits | first >> 6 << 4)]
        return np.stack(halves, axis=2).reshape(len(rows), -1).view(np.int8)

    return Quantized(
        codes=torch.from_numpy(codes),
        bits=bits,
        scales=(_integers(of_eight_blocks(first_scales, rest & 15), BLOCK), _halves(scale, SUPER_BLOCK)),
        offsets=(_integers(-of_eight_blocks(first_minimums, rest >> 4), BLOCK), _halves(minimum, SUPER_BLOCK)),
    )


def _q6_k(rows: Bytes) -> Quantized:
    nibbles, top_bits, scales, scale = _fields(rows, 128, 64, 16, 2)
    codes = _spread(nibbles, bits=4, run=64)
    codes |= _spread(top_bits, bits=2, run=32) << 4
    factors = _integers(scales.view(np.int8), 16), _halves(scale, SUPER_BLOCK)
    return Quantized(codes=torch.from_numpy(codes), bits=6, zero_point=32, scales=factors)


def _iq4_nl(rows: Bytes) -> Quantized:
    scales, nibbles = _fields(rows, 2, 16)
    return _by_table(nibbles, IQ4_NL.kvalues, _halves(scales, BLOCK))


def _iq4_xs(rows: Bytes) -> Quantized:
    scale, top_bits, low_bits, nibbles = _fields(rows, 2, 2, 4, 128)
    scales = (_spread(low_bits, bits=4, run=1) | _spread(top_bits, bits=2, run=1) << 4).view(np.int8) - np.int8(32)
    return _by_table(nibbles, IQ4_NL.kvalues, _integers(scales, BLOCK), _halves(scale, SUPER_BLOCK))


def _mxfp4(rows: Bytes) -> Quantized:
    exponents, nibbles = _fields(rows, 1, 16)
    scales = torch.from_numpy(MXFP4.e8m0_to_fp32_half(exponents)).bfloat16()  # powers of two, so this is exact
    return _by_table(nibbles, MXFP4.kvalues, Factor(scales, BLOCK))


def _by_table(nibbles: Bytes, table: tuple[int, ...], *scales: Factor) -> Quantized:
    return Quantized(codes=torch.from_numpy(_spread(nibbles, bits=4, run=16)), bits=4, table=table, scales=scales)


def _fields(rows: Bytes, *sizes: int) -> list[Bytes]:
    """For each field of a block, by its size in bytes: that field of all of a row's blocks, side by side."""
    blocks = rows.view([(str(number), f"V{size}") for number, size in enumerate(sizes)])
    return [blocks[str(number)].copy().view(np.uint8) if size else rows[:, :0] for number, size in enumerate(sizes)]


def _spread(packed: Bytes, *, bits: int, run: int) -> Bytes:
    """Gives each code a byte. In a run of bytes, the lowest bits of all hold the first codes, and so on upwards."""
    whole_run = np.dtype(f"V{run}")  # moved as one item, which is several times quicker
    codes = np.empty((len(packed), packed.shape[1] // run, 8 // bits), whole_run)
    for place in range(8 // bits):
        codes[:, :, place] = (packed >> place * bits & 2**bits - 1).view(whole_run)
    return codes.reshape(len(packed), -1).view(np.uint8)


def _halves(stored: Bytes, group_size: int) -> Factor:
    return Factor(torch.from_numpy(stored.view(np.float16)), group_size)


def _integers(values: NDArray[np.int8], group_size: int) -> Factor:
    return Factor(torch.from_numpy(values), group_size)


UNPACKERS: dict[GGMLQuantizationType, Callable[[Bytes], Quantized]] = {
    GGMLQuantizationType.Q8_0: _q8_0,
    GGMLQuantizationType.Q4_0: partial(_q4_or_q5, bits=4, has_offsets=False),
    GGMLQuantizationType.Q4_1: partial(_q4_or_q5, bits=4, has_offsets=True),
    GGMLQuantizationType.Q5_0: partial(_q4_or_q5, bits=5, has_offsets=False),
    GGMLQuantizationType.Q5_1: partial(_q4_or_q5, bits=5, has_offsets=True),
    GGMLQuantizationType.Q4_K: partial(_q4_k_or_q5_k, bits=4),
    GGMLQuantizationType.Q5_K: partial(_q4_k_or_q5_k, bits=5),
    GGMLQuantizationType.Q6_K: _q6_k,
    GGMLQuantizationType.IQ4_NL: _iq4_nl,
    GGMLQuantizationType.IQ4_XS: _iq4_xs,
    GGMLQuantizationType.MXFP4: _mxfp4,
}
