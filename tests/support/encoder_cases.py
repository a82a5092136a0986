"""Random encoder layers and inputs, for the tests of every back end's kernels."""

import itertools
from ctypes import c_int64

import torch

from headway_kernels.backend import EncoderLayer
from headway_kernels.encoder_layers import FullAttention, LayerNorm, Nonlinearity


def starts_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)])


def attend(ops, qkv, layer, lengths, slices=(None,)):
    """What no slice covers is NaN."""
    out = qkv.new_full((len(qkv), layer.width), torch.nan)
    for only in slices:
        ops.attend_fully(out, qkv, layer, starts_of(lengths).to(ops.device), only)
    return out


def random_layers(ops, *, size=40, inner=70, depth=2, exact=False):
    """The same for every back end. Their attention is narrower than the rows."""
    generator = torch.Generator().manual_seed(1)

    def random(*shape):
        return torch.randn(shape, generator=generator).to(ops.device)

    def matrix(outputs, inputs):
        return ops.pack_for_encoder(random(outputs, inputs) / inputs**0.5, bias=random(outputs) / 4, exact=exact)

    def norm():
        return LayerNorm(1 + random(size) / 4, random(size) / 4, 1e-12)

    def layer():
        attention = FullAttention(heads=3, head_size=12, distance_bias=random(3, 11))
        mixer = matrix(3 * attention.width, size), attention, matrix(size, attention.width), norm()
        return EncoderLayer(*mixer, matrix(inner, size), Nonlinearity.GELU, matrix(size, inner), norm())

    return [layer() for _ in range(depth)]


def encode(joined, x, lengths, depth=2):
    hidden, passed = x.clone(), c_int64(0)
    joined.run(hidden, starts_of(lengths).to(x.device), passed, depth, lambda: None)
    assert passed.value == depth
    return hidden
