"""Rounds matrices to fewer bits as they load, with no calibration data."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from headway_kernels import fp8
from headway_kernels.quantized import Factor, Quantized

GROUP_SIZE = 32
PIECE = 1 << 18  # weights that are rounded at a time, so that the float32 copies stay in cache
GPU_PIECE = 1 << 26  # there, each piece costs several launches
TINY = 1e-20


def quantize_int8(weight: Tensor, threads: int = 1) -> Quantized:
    """With a scale for each input and one for each output."""
    inputs = _input_scales(weight, threads, strength=0.5)

    def round_rows(piece: Tensor) -> tuple[Tensor, ...]:
        evened = piece / inputs
        outputs = evened.abs().amax(dim=1).clamp(min=TINY) / 127
        return evened.div_(outputs[:, None]).round_().char(), outputs

    codes, outputs = _in_pieces(round_rows, weight, threads)
    return Quantized(codes=codes, bits=8, input_scales=inputs, output_scales=outputs)


def quantize_fp8(weight: Tensor, threads: int = 1) -> Quantized:
    """With a scale for each output."""

    def round_rows(piece: Tensor) -> tuple[Tensor, ...]:
        outputs = piece.abs().amax(dim=1).float().clamp(min=TINY) / fp8.LARGEST
        return (piece / outputs[:, None]).to(fp8.DTYPE).view(torch.uint8), outputs

    codes, outputs = _in_pieces(round_rows, weight, threads)
    return Quantized(codes=codes.view(fp8.DTYPE), bits=8, output_scales=outputs)


def quantize_groups(weight: Tensor, threads: int = 1, *, bits: int) -> Quantized:
    """Also with a scale for each group of an output's weights.

    That scale is signed, so that the weight of the largest magnitude gets the code -2^(bits - 1), and is kept almost
    exactly. Scales with a smaller squared error would clip it, and make the model worse.
    """
    inputs, lowest = _input_scales(weight, threads, strength=0.8), -(2 ** (bits - 1))

    def round_rows(piece: Tensor) -> tuple[Tensor, ...]:
        evened = functional.pad(piece / inputs, [0, -len(inputs) % GROUP_SIZE]).unflatten(1, (-1, GROUP_SIZE))
        least, most = evened.amin(dim=2), evened.amax(dim=2)
        steps = torch.where(most > -least, most, least) / lowest
        outputs = steps.abs().amax(dim=1).clamp(min=TINY)  # this keeps the groups' scales within float16
        groups = (steps / outputs[:, None]).half()
        stored = (groups * outputs[:, None]).masked_fill_(groups == 0, 1)
        codes = evened.div_(stored[:, :, None]).round_().clamp_(lowest, -lowest - 1).sub_(lowest).byte()
        return codes.flatten(1)[:, : len(inputs)], outputs, groups

    codes, outputs, groups = _in_pieces(round_rows, weight, threads)
    scales = (Factor(groups, GROUP_SIZE),)
    return Quantized(
        codes=codes, bits=bits, zero_point=-lowest, scales=scales, input_scales=inputs, output_scales=outputs
    )


class Rounding(NamedTuple):
    """A value of --quantization that rounds a checkpoint of plain numbers. Its functions take a number of threads."""

    name: str
    bits: float  # with the scales
    round: Callable[[Tensor, int], Quantized]
    round_finely: Callable[[Tensor, int], Quantized] | None  # for embeddings, unless they stay as they are


ROUNDINGS = {
    "int8": Rounding("int8", 8, quantize_int8, quantize_int8),
    "int4": Rounding("int4", 5, partial(quantize_groups, bits=4), partial(quantize_groups, bits=6)),
    "fp8": Rounding("fp8", 9, quantize_fp8, None),
}


def _input_scales(weight: Tensor, threads: int, strength: float) -> Tensor:
    """The size of each input's weights, to the power of `strength`.

    An input with large weights would coarsen the steps of all the others, so its scale takes up part of its size. Not
    all of it: such inputs tend to be large themselves, and then their rounding matters more.
    """

    def relative_squares(piece: Tensor) -> tuple[Tensor, ...]:
        squares = piece.float().square()
        return (squares.mean(dim=1).clamp(min=TINY).reciprocal()[None] @ squares,)

    (sums,) = _in_pieces(relative_squares, weight, threads)
    return (sums.sum(dim=0) / len(weight)).clamp(min=1e-4) ** (strength / 2)


def _in_pieces(function: Callable[[Tensor], tuple[Tensor, ...]], weight: Tensor, threads: int) -> list[Tensor]:
    """Its results for runs of rows, joined. The runs are the same for any number of threads, and so are the bits."""
    size = PIECE if weight.is_cpu else GPU_PIECE
    with ThreadPoolExecutor(threads) as pool:
        results = pool.map(function, weight.split(max(1, size // weight.shape[1])))
        return [torch.cat(parts) for parts in zip(*results, strict=True)]
