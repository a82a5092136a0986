"""The back end in plain torch: the oracle for the others, and the fallback where nothing was compiled."""

import torch
from torch import Tensor
from torch.nn import functional

from headway_kernels.backend import Attention, Batch, Heads, Matrix

KV_TYPE = torch.float16


class ReferenceBackend:
    """Computes in float32. torch's products depend on the batch's shape, so the last bits of an answer do too."""

    def __init__(self, threads: int) -> None:
        torch.set_num_threads(threads)
        self.description = f"torch reference, {threads} thread{'s' * (threads > 1)}"

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return Matrix(weight.float(), weight.shape[1], weight.shape[0], None if bias is None else bias.float())

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        return Matrix(torch.cat([gate, up]).float(), gate.shape[1], gate.shape[0])

    def bytes_per_weight(self, dtype: torch.dtype) -> int:
        return torch.float32.itemsize

    def kv_bytes_per_slot(self, heads: Heads) -> int:
        return 2 * heads.kv * heads.size * KV_TYPE.itemsize

    def allocate_kv(self, heads: Heads, slots: int) -> Tensor:
        return torch.empty(slots, 2, heads.kv, heads.size, dtype=KV_TYPE)

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        return table.data[token_ids]

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return functional.linear(x, matrix.data, matrix.bias)

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        gate, up = functional.linear(x, matrix.data).chunk(2, dim=1)
        return functional.silu(gate) * up

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> None:
        residual += x
        x.copy_(functional.rms_norm(residual, weight.shape, weight, epsilon))

    def rotate_and_cache(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: Batch) -> None:
        queries, keys, values = _split_heads(qkv, layer.heads)
        cosines, sines = layer.angles[batch.positions, None].chunk(2, dim=2)
        for heads, norm in ((queries, layer.query_norm), (keys, layer.key_norm)):
            if norm is not None:
                heads.copy_(functional.rms_norm(heads, norm.shape, norm, layer.epsilon))
            low, high = heads.chunk(2, dim=2)
            heads.copy_(torch.cat([low * cosines - high * sines, high * cosines + low * sines], dim=2))
        largest = torch.finfo(KV_TYPE).max
        cache[batch.slots] = torch.stack([keys, values], dim=1).clamp(-largest, largest).to(KV_TYPE)

    def attend(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: Batch) -> Tensor:
        lengths = batch.row_starts.diff().tolist()
        queries = _split_heads(qkv, layer.heads)[0].split(lengths)
        outputs = []
        for query, positions, table in zip(queries, batch.positions.split(lengths), batch.block_tables, strict=True):
            past = torch.arange(int(positions[-1]) + 1)
            slots = table[past // batch.block_size] * batch.block_size + past % batch.block_size
            keys, values = cache[slots].float().permute(1, 2, 0, 3)
            distance = positions[:, None] - past
            visible = (distance >= 0) & (distance < (layer.window or len(past)))
            output = functional.scaled_dot_product_attention(
                query.transpose(0, 1), keys, values, visible, enable_gqa=True
            )
            outputs.append(output.transpose(0, 1).flatten(1))
        return torch.cat(outputs)


def _split_heads(qkv: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    return tuple(qkv.view(len(qkv), -1, heads.size).split([heads.queries, heads.kv, heads.kv], dim=1))
