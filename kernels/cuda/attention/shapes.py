"""What the attention kernels are compiled for: a layer's constants, its cache's layout, and tiles that fit the GPU."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from headway_kernels.cuda.sizes import power_of_two_from
from headway_kernels.layers import Heads

MIN_SIDE = 16  # the least that the matrix units take
MAX_VALUE_SIZE = 512  # a tile's sums have to fit the registers
MAX_REST_SIZE = 64
INVARIANT_TILE_ROWS = 64  # the least that an H100's fast matrix instructions take
# A key's address is itself loaded, from the block table, so it takes five stages to fetch K and V a tile ahead.
PREFETCH_STAGES = 5
PREFETCH_SHARED_BYTES = 160 << 10
ROOMY_CAPABILITY = 90  # for tiles of wide heads. Earlier GPUs have less shared memory, and later ones need more


@dataclass(frozen=True)
class LayerShape:
    """One layer, and its cache. A slot holds keys and then values, each a vector of `heads.size`."""

    heads: Heads
    row_parts: tuple[int, int, int, int]
    scale: float
    window: int
    softcap: float
    block_size: int
    slot_size: int  # like the next, in the cache's elements
    block_gap: int  # between two blocks, where other layers' caches lie
    fp8: bool


@dataclass(frozen=True)
class AttentionShape:
    """A layer as one kernel cuts it up. None of it depends on the batch.

    A KV head that has more queries than a tile has rows counts as `repeats` heads, each with a `group` of them.
    """

    layer: LayerShape
    kv_heads: int
    group: int
    repeats: int
    tile_rows: int
    tile_keys: int
    span: int  # keys, and a multiple of a tile's
    warps: int
    stages: int

    @property
    def padded_size(self) -> int:
        """Of a value."""
        return _padded(self.layer.heads.value_size)

    @property
    def rest(self) -> int:
        """How many numbers a latent key has before its value."""
        return self.layer.heads.size - self.layer.heads.value_size

    @property
    def padded_rest(self) -> int:
        return _padded(self.rest)

    @property
    def row_heads(self) -> int:
        """The width of a row of `qkv`, in heads."""
        return sum(self.layer.row_parts) // self.layer.heads.size

    @property
    def gate_heads(self) -> int:
        return self.layer.row_parts[0] // self.layer.heads.size

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


class Shapes(NamedTuple):
    chunks: AttentionShape
    singles: AttentionShape
    invariant: AttentionShape  # for both


def check_heads(heads: Heads) -> None:
    if heads.value_size > MAX_VALUE_SIZE:
        raise ValueError(f"the CUDA kernels take heads of up to {MAX_VALUE_SIZE} dimensions, not {heads.value_size}")
    if (rest := heads.size - heads.value_size) > MAX_REST_SIZE:
        raise ValueError(f"the CUDA kernels take latent heads with up to {MAX_REST_SIZE} rotary dimensions, not {rest}")


@functools.cache
def choose_shapes(layer: LayerShape, span: int, capability: int, shared_bytes: int) -> Shapes:
    heads, padded_size = layer.heads, _padded(layer.heads.value_size)
    stages = PREFETCH_STAGES if shared_bytes >= PREFETCH_SHARED_BYTES else 3

    def shape(most_rows: int, least_rows: int, tile_keys: int, warps: int) -> AttentionShape:
        group = max(each for each in range(1, most_rows + 1) if heads.group % each == 0)
        rows, repeats = max(power_of_two_from(group), least_rows), heads.group // group
        return AttentionShape(layer, heads.kv * repeats, group, repeats, rows, tile_keys, span, warps, stages)

    if padded_size <= 256:  # these tiles fit the smallest GPU, without prefetching
        rows, keys, invariant_warps = (128, 64, 4) if padded_size <= 128 else (64, 32, 8)
        invariant = shape(rows, INVARIANT_TILE_ROWS, keys, invariant_warps)  # it holds two tiles of sums
        return Shapes(shape(rows, rows, keys, warps=8), shape(rows, MIN_SIDE, keys, warps=4), invariant)
    is_roomy = capability == ROOMY_CAPABILITY
    rows = 64 if is_roomy and not layer.fp8 else 32  # widening FP8 takes registers
    keys = 32 if is_roomy and heads.latent else 16
    chunks = shape(rows, rows, keys, warps=8)
    return Shapes(chunks, replace(chunks, tile_rows=_padded(chunks.group)), shape(MIN_SIDE, MIN_SIDE, keys, warps=8))


def _padded(size: int) -> int:
    return max(power_of_two_from(size), MIN_SIDE)
