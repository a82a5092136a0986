"""The back end in plain torch: the oracle for the others, and the fallback where nothing was compiled."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from headway_kernels import fp8
from headway_kernels.backend import Attention, AttentionMetadata, Heads, LowRank, Matrix
from headway_kernels.quantized import Weight, as_float32


class ReferenceBackend:
    """Computes in float32. torch's products depend on the batch's shape, so the last bits of an answer do too."""

    device = torch.device("cpu")

    def __init__(self, threads: int, kv_dtype: torch.dtype = torch.float16) -> None:
        torch.set_num_threads(threads)
        self._kv_dtype = kv_dtype
        self.description = f"torch reference, {threads} thread{'s' * (threads > 1)}"
        self.description += ", FP8 KV cache" * (kv_dtype == fp8.DTYPE)

    def pack(self, *weights: Weight, bias: Tensor | None = None) -> Matrix:
        whole = torch.cat([as_float32(each) for each in weights])
        return Matrix(whole, whole.shape[1], whole.shape[0], None if bias is None else bias.float())

    def pack_gated(self, gate: Weight, up: Weight) -> Matrix:
        return replace(self.pack(gate, up), out_features=gate.shape[0])

    def allocate_lora(self, inputs: int, widths: Sequence[int], slots: int, max_rank: int) -> "ReferenceLoraSlots":
        return ReferenceLoraSlots(widths)

    def bytes_per_weight(self, bits: float) -> float:
        return torch.float32.itemsize

    def kv_bytes_per_slot(self, heads: Heads) -> int:
        if self._kv_dtype == fp8.DTYPE:
            return fp8.slot_bytes(heads)
        return 2 * heads.kv * heads.size * self._kv_dtype.itemsize

    def allocate_kv(self, heads: Heads, slots: int) -> Tensor:
        if self._kv_dtype == fp8.DTYPE:
            return torch.empty(slots, fp8.slot_bytes(heads), dtype=torch.uint8)
        return torch.empty(slots, 2, heads.kv, heads.size, dtype=self._kv_dtype)

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        return table.data[token_ids]

    def linear(self, x: Tensor, matrix: Matrix, addend: Tensor | None = None) -> Tensor:
        out = functional.linear(x, matrix.data, matrix.bias)
        return out if addend is None else out + addend

    def gated_linear(self, x: Tensor, matrix: Matrix, addend: Tensor | None = None) -> Tensor:
        gate, up = self.linear(x, matrix, addend).chunk(2, dim=1)
        return functional.silu(gate) * up

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> None:
        residual += x
        x.copy_(functional.rms_norm(residual, weight.shape, weight, epsilon))

    def rotate_and_cache(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: AttentionMetadata) -> None:
        queries, keys, values = _split_heads(qkv, layer.heads)
        cosines, sines = layer.angles[batch.positions, None].chunk(2, dim=2)
        for heads, norm in ((queries, layer.query_norm), (keys, layer.key_norm)):
            if norm is not None:
                heads.copy_(functional.rms_norm(heads, norm.shape, norm, layer.epsilon))
            low, high = heads.chunk(2, dim=2)
            heads.copy_(torch.cat([low * cosines - high * sines, high * cosines + low * sines], dim=2))
        cache[batch.slots] = self._encode(torch.stack([keys, values], dim=1), layer.heads)

    def attend(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: AttentionMetadata) -> Tensor:
        lengths = batch.row_starts.diff().tolist()
        queries = _split_heads(qkv, layer.heads)[0].split(lengths)
        outputs = []
        for query, positions, table in zip(queries, batch.positions.split(lengths), batch.block_tables, strict=True):
            past = torch.arange(int(positions[-1]) + 1)
            slots = table[past // batch.block_size] * batch.block_size + past % batch.block_size
            keys, values = self._decode(cache[slots], layer.heads).unbind(dim=1)
            scores = torch.einsum("qhgd,khd->hgqk", query.unflatten(1, (layer.heads.kv, -1)), keys)
            scores *= layer.heads.size**-0.5
            if layer.softcap:
                scores = layer.softcap * torch.tanh(scores / layer.softcap)
            distance = positions[:, None] - past
            visible = (distance >= 0) & (distance < (layer.window or len(past)))
            weights = scores.masked_fill(~visible, -torch.inf).softmax(dim=3)
            outputs.append(torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1))
        return torch.cat(outputs)

    def _encode(self, vectors: Tensor, heads: Heads) -> Tensor:
        if self._kv_dtype == fp8.DTYPE:
            return fp8.encode(vectors, heads)
        largest = torch.finfo(self._kv_dtype).max
        return vectors.clamp(-largest, largest).to(self._kv_dtype)

    def _decode(self, slots: Tensor, heads: Heads) -> Tensor:
        return fp8.decode(slots, heads) if self._kv_dtype == fp8.DTYPE else slots.float()


class ReferenceLoraSlots:
    """`LoraSlots` that multiply adapter by adapter, and part by part."""

    def __init__(self, widths: Sequence[int]) -> None:
        self._widths = list(widths)
        self._held: dict[int, Sequence[LowRank | None]] = {}

    def pack(self, parts: Sequence[LowRank | None]) -> Sequence[LowRank | None]:
        return parts

    def put(self, slot: int, packed: Sequence[LowRank | None] | None) -> None:
        self._held[slot] = packed or [None] * len(self._widths)

    def apply(self, x: Tensor, row_slots: Tensor) -> Tensor:
        out = x.new_zeros(len(x), sum(self._widths))
        for slot, parts in self._held.items():
            rows = row_slots == slot
            for part, own in zip(parts, out.split(self._widths, dim=1), strict=True):
                if part:
                    own[rows] = x[rows] @ part.a.float().T @ part.b.float().T
        return out


def _split_heads(qkv: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    return tuple(qkv.view(len(qkv), -1, heads.size).split([heads.queries, heads.kv, heads.kv], dim=1))
