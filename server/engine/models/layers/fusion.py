"""Describes a decoder's blocks to the CPU kernels, which then run them all in one call."""

from collections.abc import Sequence
from ctypes import addressof

from headway.engine.models.layers.attention import SelfAttention
from headway.engine.models.layers.block import DecoderBlock, Mixer
from headway.engine.models.layers.delta import GatedDeltaNet
from headway.engine.models.layers.linear import Linear
from headway.engine.models.layers.mlp import GatedMLP, MixtureOfExperts
from headway.engine.models.layers.norm import RMSNorm
from headway_kernels.backend import Backend
from headway_kernels.cpu.backend import CpuBackend, FusedLayers, projection_of
from headway_kernels.cpu.descriptors import (
    NativeAttention,
    NativeDelta,
    NativeLayer,
    NativeMixer,
    NativeMixture,
    NativeMlp,
    NativeNorm,
    NativeProjection,
    NativeRouting,
    address,
    packed,
    stacked,
)


class NotFusableError(Exception):
    """A block has a layer that native/layer.h doesn't know, or one that is split among ranks."""


def fuse_blocks(backend: Backend, blocks: Sequence[object]) -> FusedLayers | None:
    """The CPU's fast path, with the same bits as `DecoderBlock.forward`, or None if it can't take these blocks.

    It goes by exact types, since a subclass may compute something else.
    """
    if not isinstance(backend, CpuBackend):
        return None
    try:
        return backend.fuse([_layer(block) for block in blocks])
    except NotFusableError:
        return None


def _layer(block: object) -> NativeLayer:
    if type(block) is not DecoderBlock:
        raise NotFusableError
    common = _norm(block.mixer_norm), _norm(block.mlp_norm), _mixer(block.mixer)
    if type(block.mlp) is MixtureOfExperts:
        return NativeLayer(*common, mixture=_mixture(block.mlp))
    return NativeLayer(*common, mlp=_mlp(block.mlp))


def _mixer(mixer: Mixer) -> NativeMixer:
    if type(mixer) is SelfAttention:
        return NativeMixer(*_projections(mixer.qkv, mixer.output), attention=NativeAttention(mixer.constants))
    if type(mixer) is GatedDeltaNet:
        return NativeMixer(*_projections(mixer.inputs, mixer.output), delta=NativeDelta(mixer.constants))
    raise NotFusableError


def _mlp(mlp: object) -> NativeMlp:
    if type(mlp) is not GatedMLP:
        raise NotFusableError
    return NativeMlp(*_projections(mlp.gate_up, mlp.down))


def _mixture(mixture: MixtureOfExperts) -> NativeMixture:
    if mixture.peers:
        raise NotFusableError
    return NativeMixture(
        addressof(packed(mixture.router).native),
        NativeRouting(mixture.routing, mixture.router.out_features),
        *(stacked(each).native for each in mixture.experts),
        _mlp(mixture.shared) if mixture.shared else NativeMlp(),
        addressof(packed(mixture.shared_gate).native) if mixture.shared_gate else None,
    )


def _projections(*layers: Linear) -> list[NativeProjection]:
    if any(each.peers for each in layers):
        raise NotFusableError
    return [projection_of(each.matrix, each.loras) for each in layers]


def _norm(norm: RMSNorm) -> NativeNorm:
    return NativeNorm(address(norm.weight), norm.epsilon)
