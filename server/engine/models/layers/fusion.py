"""Describes a decoder's blocks to the CPU kernels, which then run them all in one call."""

from collections.abc import Sequence

from headway.engine.models.layers.attention import SelfAttention
from headway.engine.models.layers.block import DecoderBlock
from headway.engine.models.layers.mlp import GatedMLP
from headway_kernels.backend import Backend
from headway_kernels.cpu.backend import CpuBackend, FusedLayers, projection_of
from headway_kernels.cpu.descriptors import NativeAttention, NativeLayer, address


def fuse_blocks(backend: Backend, blocks: Sequence[DecoderBlock]) -> FusedLayers | None:
    """The CPU's fast path, with the same bits as `DecoderBlock.forward`. It takes dense blocks that aren't split."""
    if not isinstance(backend, CpuBackend):
        return None
    layers = []
    for block in blocks:
        attention, mlp = block.mixer, block.mlp
        if not isinstance(attention, SelfAttention) or not isinstance(mlp, GatedMLP) or mlp.down.peers:
            return None
        matrices = (
            projection_of(each.matrix, each.loras) for each in (attention.qkv, attention.output, mlp.gate_up, mlp.down)
        )
        norms = address(block.mixer_norm.weight), address(block.mlp_norm.weight)
        layers.append(NativeLayer(*matrices, NativeAttention(attention.constants), *norms, block.mlp_norm.epsilon))
    return backend.fuse(layers)
