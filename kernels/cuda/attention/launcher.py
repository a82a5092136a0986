"""Chooses the attention kernels for a step, and launches them."""

import torch
from torch import Tensor

from headway_kernels import fp8
from headway_kernels.cuda.attention import invariant, key_splits, rotary, tiles
from headway_kernels.cuda.attention.shapes import AttentionShape, LayerShape, Shapes, check_heads, choose_shapes
from headway_kernels.cuda.sizes import divide_up, power_of_two_from, warps_for
from headway_kernels.gpu import Gpu
from headway_kernels.layers import Attention, Heads
from headway_kernels.metadata import AttentionMetadata

MAX_SPLITS = 32
SPAN_KEYS = 128  # a shorter split would save less time than its merge takes
INVARIANT_SPAN_KEYS = 512  # longer, because prefetching starts anew with each
MAX_PART_BYTES = 64 << 20
# The compiler could otherwise fuse a multiplication with an addition in one kernel, and not in another.
UNFUSED = {"enable_fp_fusion": False}

Outputs = tuple[Tensor, Tensor | None, Tensor | None]  # what finishing a softmax takes: `out`, the gates and the sinks
Inputs = tuple[Tensor | int | None, ...]  # the other arguments that all attention kernels take


class PagedAttention:
    """The `Backend`'s operations on a KV cache. `CudaBackend` describes the options."""

    def __init__(
        self, gpu: Gpu, dtype: torch.dtype, *, deterministic: bool, splits_by_length: bool, fp8_cache: bool
    ) -> None:
        self._device = gpu.device
        self._capability, self._shared_bytes = gpu.capability, gpu.shared_bytes
        self._deterministic = deterministic
        self._splits_by_length = splits_by_length
        self._span = INVARIANT_SPAN_KEYS if deterministic else SPAN_KEYS
        self._fp8_cache = fp8_cache
        self._element = torch.uint8 if fp8_cache else dtype  # of the cache
        self._programs_wanted = 4 * gpu.multiprocessors
        self._programs_at_once = 2 * gpu.multiprocessors  # by their shared memory

    def slot_bytes(self, heads: Heads) -> int:
        check_heads(heads)
        return fp8.slot_bytes(heads) if self._fp8_cache else heads.cached_vectors * heads.size * self._element.itemsize

    def rotate_and_cache(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: AttentionMetadata) -> None:
        cache, size, rotated = cache.view(self._element), layer.heads.size, layer.angles.shape[1]
        shape = self._shapes(cache, layer, batch).singles
        changed = max(rotated, 2) if layer.query_norm is None and layer.query_scales is None else size  # of a query
        group, query_pairs = power_of_two_from(shape.group), power_of_two_from(changed // 2)
        # A layer has one kernel for steps with and without images, so none is compiled late, and the bits agree.
        is_shifted = batch.rotary_shifts is not None
        shifts = (batch.rotary_shifts if is_shifted else batch.positions) if layer.sections else None
        rotary.rotate_and_cache[len(qkv), shape.kv_heads](
            *(qkv, None if layer.shares_kv else cache, batch.positions, batch.slots, layer.angles),
            *(layer.query_norm, layer.key_norm, layer.query_scales, shifts, int(is_shifted), layer.epsilon),
            *(layer.sections, layer.value_norm, rotated),
            *(changed, query_pairs, power_of_two_from(size // 2), group, shape),
            num_warps=warps_for(group * query_pairs),
        )

    def attend(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: AttentionMetadata) -> Tensor:
        cache, (sequences, table_size) = cache.view(self._element), batch.block_tables.shape
        chunks, singles, both = self._shapes(cache, layer, batch)
        out = qkv.new_empty(len(qkv), layer.heads.queries * layer.heads.value_size)
        outputs = out, qkv if layer.gated else None, layer.sinks
        inputs = qkv, cache, batch.positions, batch.row_starts, batch.block_tables, table_size
        last_keys = batch.last_visible(both_ways=True) if layer.both_ways else None  # a single query's is its own

        if self._deterministic:
            self._attend_invariantly(outputs, (*inputs, last_keys), batch, both)
            return out
        if count := _count_tiles(batch, chunks):
            grid = count, chunks.kv_heads
            tiles.attend_chunks[grid](*outputs, *inputs, last_keys, sequences, chunks, **chunks.options)
        attend_singles = self._split_by_length if self._splits_by_length else self._split_by_batch
        attend_singles(outputs, inputs, batch, singles)
        return out

    def _shapes(self, cache: Tensor, layer: Attention, batch: AttentionMetadata) -> Shapes:
        constants = layer.heads, layer.row_parts, layer.score_scale, layer.window or 0, layer.softcap or 0.0
        layout = cache.shape[1] // batch.block_size, cache.stride(0) - cache.shape[1]
        shape = LayerShape(*constants, batch.block_size, *layout, self._fp8_cache)
        return choose_shapes(shape, self._span, self._capability, self._shared_bytes)

    def _split_by_batch(
        self, outputs: Outputs, inputs: Inputs, batch: AttentionMetadata, shape: AttentionShape
    ) -> None:
        sequences = len(batch.block_tables)
        splits = min(divide_up(self._programs_wanted, sequences * shape.kv_heads), MAX_SPLITS)
        parts = self._allocate_parts(sequences * splits, shape)
        tiles.attend_singles[sequences, shape.kv_heads, splits](*parts, *inputs, shape, **shape.options)
        grid = sequences, shape.layer.heads.queries
        tiles.merge_splits[grid](*outputs, *parts, batch.row_starts, splits, MAX_SPLITS, shape)

    def _split_by_length(
        self, outputs: Outputs, inputs: Inputs, batch: AttentionMetadata, shape: AttentionShape
    ) -> None:
        sequences, shares = len(batch.block_tables), self._count_shares(shape)
        parts = *self._allocate_parts(shares + sequences, shape), self._allocate_ranges(sequences)
        key_splits.attend_splits[(shares + sequences) * shape.kv_heads,](
            *outputs, *parts, *inputs, sequences, shares, shape, **shape.options
        )
        _merge_parts(outputs, parts, batch, shape)

    def _attend_invariantly(
        self, outputs: Outputs, inputs: Inputs, batch: AttentionMetadata, shape: AttentionShape
    ) -> None:
        (sequences, table_size), shares = batch.block_tables.shape, self._count_shares(shape)
        part_bytes = shape.layer.heads.queries * shape.padded_size * torch.float32.itemsize
        max_parts = min(MAX_PART_BYTES // part_bytes, sequences * divide_up(table_size * batch.block_size, shape.span))
        parts = *self._allocate_parts(max_parts, shape), self._allocate_ranges(sequences)
        count = _count_tiles(batch, shape)
        invariant.attend_spans[(count + shares + sequences) * shape.kv_heads,](
            *outputs, *parts, *inputs, sequences, count, shares, max_parts, shape, **shape.options, **UNFUSED
        )
        _merge_parts(outputs, parts, batch, shape)

    def _count_shares(self, shape: AttentionShape) -> int:
        """Into how many shares the single queries' keys are cut, so that one wave of programs takes them all."""
        return max(self._programs_at_once // shape.kv_heads, 1)

    def _allocate_parts(self, count: int, shape: AttentionShape) -> tuple[Tensor, Tensor]:
        """Room for so many unfinished results of all query heads: their sums, and their peaks and totals."""
        heads = count * shape.layer.heads.queries
        sums = torch.empty(heads, shape.padded_size, dtype=torch.float32, device=self._device)
        return sums, sums.new_empty(heads, 2)

    def _allocate_ranges(self, sequences: int) -> Tensor:
        return torch.empty(sequences, 2, dtype=torch.int32, device=self._device)


def _merge_parts(outputs: Outputs, parts: tuple[Tensor, ...], batch: AttentionMetadata, shape: AttentionShape) -> None:
    members = min(power_of_two_from(shape.group), key_splits.MERGED_ELEMENTS // shape.padded_size)
    grid = len(batch.block_tables), shape.kv_heads, divide_up(shape.group, members)
    key_splits.merge_parts[grid](*outputs, *parts, batch.row_starts, members, shape, **UNFUSED)


def _count_tiles(batch: AttentionMetadata, shape: AttentionShape) -> int:
    """Enough tiles of queries for the sequences that have several, however the rows are shared out."""
    count, sequences = len(batch.positions), len(batch.block_tables)
    return count // (shape.tile_rows // shape.group) + sequences if count > sequences else 0
