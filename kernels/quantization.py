"""Rounds weights to int8, with no calibration data."""

import torch
from torch import Tensor

PIECE = 1 << 18  # weights at a time, so that the float32 copies stay in cache
TINY = 1e-20


def quantize(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Integers, and scales for the inputs and the outputs: weight[o, i] ≈ integers[o, i] * inputs[i] * outputs[o].

    An input with large weights would coarsen every output's steps, so its scale takes up part of its size. Only the
    square root: such inputs tend to be large themselves, and then their rounding matters more.
    """
    rows = max(1, PIECE // weight.shape[1])
    power = torch.zeros(weight.shape[1])
    for piece in weight.split(rows):
        squares = piece.float().square()
        power += squares.mean(dim=1).clamp(min=TINY).reciprocal() @ squares
    inputs = (power / len(weight)).clamp(min=1e-4) ** 0.25

    integers, outputs = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight))
    for piece, whole, scales in zip(weight.split(rows), integers.split(rows), outputs.split(rows), strict=True):
        evened = piece / inputs
        scales.copy_(evened.abs().amax(dim=1).clamp(min=TINY) / 127)
        whole.copy_(evened.div_(scales[:, None]).round_())
    return integers, inputs, outputs


def rounded(weight: Tensor) -> Tensor:
    """What the int8 weights stand for, in float32."""
    integers, inputs, outputs = quantize(weight)
    return integers * inputs * outputs[:, None]
