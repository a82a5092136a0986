"""The KV cache in 8 bits, as bytes. `cuda/fp8.py` reads and writes the same layout.

A slot holds e4m3 codes as [keys and then values, size], and then a float32 scale for each of those vectors.
"""

import math

import torch
from torch import Tensor

from headway_kernels.layers import Heads

DTYPE = torch.float8_e4m3fn
LARGEST = 448.0
MIN_PEAK = 1e-20  # so that a vector of zeros has a scale to divide by
ALIGNMENT_BYTES = 16  # of a GPU's widest load


def slot_bytes(heads: Heads) -> int:
    return math.ceil(heads.cached_vectors * (heads.size + torch.float32.itemsize) / ALIGNMENT_BYTES) * ALIGNMENT_BYTES


def encode(vectors: Tensor, heads: Heads) -> Tensor:
    """The slots for float32 [tokens, keys and then values, size]. A vector's largest element stays exact."""
    slots = torch.zeros(len(vectors), slot_bytes(heads), dtype=torch.uint8)
    codes, scales = _fields(slots, heads)
    scales.copy_(vectors.abs().amax(dim=2, keepdim=True).clamp(min=MIN_PEAK) / LARGEST)
    codes.copy_(vectors / scales)
    return slots


def decode(slots: Tensor, heads: Heads) -> Tensor:
    codes, scales = _fields(slots, heads)
    return codes.float() * scales


def _fields(slots: Tensor, heads: Heads) -> tuple[Tensor, Tensor]:
    vectors = heads.cached_vectors
    codes = slots[:, : vectors * heads.size].view(DTYPE)
    scales = slots[:, vectors * heads.size :].view(torch.float32)[:, :vectors]
    return codes.unflatten(1, (vectors, heads.size)), scales[:, :, None]
