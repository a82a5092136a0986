"""The `Backend` for NVIDIA GPUs. No launch depends on a tensor's contents, so any step can be captured in a graph."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakTensorKeyDictionary

from headway_kernels.backend import EncoderLayer, Experts, Matrix, MatrixStack, Routes
from headway_kernels.cuda import delta, encoders, mixtures, rows
from headway_kernels.cuda.attention.launcher import PagedAttention
from headway_kernels.cuda.products.codes import CodeMatrix
from headway_kernels.cuda.products.fp8_matmul import MIN_CAPABILITY, Fp8Matmul, Fp8Matrix
from headway_kernels.cuda.products.groups import Groups, group_alike, group_by_matrix
from headway_kernels.cuda.products.lora import CudaLoraSlots
from headway_kernels.cuda.products.matmul import InvariantMatmul
from headway_kernels.cuda.products.stacks import Stack, StackMatmul
from headway_kernels.cuda.products.tiles import MixedMatrix, TileLauncher
from headway_kernels.cuda.products.weight_only import WeightOnlyMatmul
from headway_kernels.cuda.sizes import divide_up, power_of_two_from, warps_for
from headway_kernels.encoder_layers import AttentionSlice, FullAttention, LayerNorm, Nonlinearity
from headway_kernels.encoder_loop import EncoderLoop
from headway_kernels.gpu import Gpu
from headway_kernels.layers import SILU, Activation, Attention, GatedDelta, Heads, Routing
from headway_kernels.metadata import AttentionMetadata
from headway_kernels.quantized import Weight, as_float32, join_alike

ACTIVATION_TILE = 1024


class CudaBackend:
    """Activations and plain weights have one 16-bit type. So has the cache, unless it is an `fp8_cache`.

    If `deterministic`, a token's results have the same bits in any batch. With `splits_by_length`, the keys of single
    queries are split by their number, and otherwise by the batch's size.
    """

    def __init__(
        self,
        gpu: Gpu,
        dtype: torch.dtype,
        *,
        deterministic: bool = False,
        splits_by_length: bool = False,
        fp8_cache: bool = False,
    ) -> None:
        self.description = f"{'batch-invariant ' * deterministic}Triton kernels on {gpu.name}"
        self.description += ", FP8 KV cache" * fp8_cache
        self.device = gpu.device
        self._gpu = gpu
        self._dtype = dtype
        self._deterministic = deterministic
        self._attention = PagedAttention(
            gpu, dtype, deterministic=deterministic, splits_by_length=splits_by_length, fp8_cache=fp8_cache
        )
        self._matmul = InvariantMatmul(gpu) if deterministic else None
        launcher = TileLauncher(gpu, dtype, deterministic=deterministic)
        self._weight_only, self._fp8_matmul = WeightOnlyMatmul(launcher), Fp8Matmul(launcher)
        self._stacks = StackMatmul(launcher)
        self._widened_routers = WeakTensorKeyDictionary()  # by their codes

    def pack(self, *weights: Weight, bias: Tensor | None = None) -> Matrix:
        runs = join_alike(weights)
        widths = [each.shape[0] for each in runs]
        # Each gets a copy, since kernels are compiled for their arguments' alignment.
        biases = [None] * len(runs) if bias is None else [own.to(self._dtype, copy=True) for own in bias.split(widths)]
        first, *others = map(self._pack_part, runs, biases)
        if not others:
            return first
        return MixedMatrix(first.data.new_empty(0), first.in_features, sum(widths), parts=(first, *others))

    def pack_gated(self, gate: Weight, up: Weight, bias: Tensor | None = None, activation: Activation = SILU) -> Matrix:
        return replace(self.pack(gate, up, bias=bias), out_features=gate.shape[0], activation=activation)

    def pack_for_encoder(self, *weights: Weight, bias: Tensor | None = None, exact: bool = False) -> Matrix:
        return self.pack(*weights, bias=bias)

    def join_encoder_layers(self, layers: Sequence[EncoderLayer]) -> EncoderLoop:
        return EncoderLoop(self, layers)

    def stack(self, matrices: Sequence[Matrix]) -> Stack:
        return self._stacks.pack(matrices)

    def allocate_lora(self, inputs: int, widths: Sequence[int], slots: int, max_rank: int) -> CudaLoraSlots:
        return CudaLoraSlots(self._gpu, self._dtype, inputs, widths, slots, max_rank)

    def bytes_per_weight(self, bits: float) -> float:
        return bits / 8

    def kv_bytes_per_slot(self, heads: Heads) -> int:
        return self._attention.slot_bytes(heads)

    def allocate_cache(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        if isinstance(table, CodeMatrix):
            return self._weight_only.embed(token_ids, table)
        if isinstance(table, Fp8Matrix):
            return self._fp8_matmul.embed(token_ids, table)
        return functional.embedding(token_ids, table.data)

    def linear(self, x: Tensor, matrix: Matrix, addend: Tensor | None = None) -> Tensor:
        out = self._multiply(x, matrix)
        return out if addend is None else out.add_(addend)

    def gated_linear(self, x: Tensor, matrix: Matrix, addend: Tensor | None = None) -> Tensor:
        return _activated(self.linear(x, matrix, addend), matrix.activation)

    def activated_linear(self, x: Tensor, matrix: Matrix, nonlinearity: Nonlinearity) -> Tensor:
        out, size = self.linear(x, matrix), matrix.out_features
        if nonlinearity != Nonlinearity.NONE:
            grid = len(out), divide_up(size, ACTIVATION_TILE)
            encoders.apply_nonlinearity[grid](out, size, ACTIVATION_TILE, nonlinearity.name)
        return out

    def linear_by_head(self, x: Tensor, stack: MatrixStack) -> Tensor:
        assert isinstance(stack, Stack)
        heads = x.reshape(len(x) * len(stack.numbers), -1)
        return self._multiply_stack(heads, stack, group_alike(stack.numbers, len(x))).view(len(x), -1)

    def apply_gate(self, x: Tensor, gates: Tensor, activation: Activation) -> None:
        (count, size), step = x.shape, int(gates.shape[1] > 1)
        grid = count, divide_up(size, ACTIVATION_TILE)
        rows.apply_gate[grid](x, gates, x.stride(0), gates.stride(0), step, size, ACTIVATION_TILE, activation)

    def route(self, x: Tensor, router: Matrix, routing: Routing) -> Routes:
        weight = router.data
        if isinstance(router, CodeMatrix | Fp8Matrix):  # it is small, so the first step widens it for good
            if weight not in self._widened_routers:
                self._widened_routers[weight] = self.embed(torch.arange(router.out_features, device=x.device), router)
            weight = self._widened_routers[weight]
        return mixtures.route(x.contiguous(), weight, router.bias, routing)

    def mix_experts(self, x: Tensor, experts: Experts, routes: Routes) -> Tensor:
        gate_up, down = experts
        assert isinstance(gate_up, Stack)
        assert isinstance(down, Stack)
        groups = group_by_matrix(routes.experts, len(down.numbers))
        outputs = self._multiply_stack(self._multiply_stack(x, gate_up, groups), down, groups)
        return mixtures.weighted_sum(outputs, routes.weights.contiguous())

    def add_rms_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float) -> None:
        (count, size), padded = x.shape, power_of_two_from(x.shape[1])
        rows.add_rms_norm[count,](x, residual, weight, epsilon, x.stride(0), size, padded, num_warps=warps_for(padded))

    def layer_norm(self, x: Tensor, norm: LayerNorm, residual: Tensor | None = None) -> Tensor:
        (count, size), padded, out = x.shape, power_of_two_from(x.shape[1]), x.new_empty(x.shape)
        inputs = x.contiguous(), None if residual is None else residual.contiguous(), norm.weight, norm.bias
        encoders.layer_norm[count,](out, *inputs, norm.epsilon, size, padded, num_warps=warps_for(padded))
        return out

    def attend_fully(
        self, out: Tensor, qkv: Tensor, layer: FullAttention, row_starts: Tensor, only: AttentionSlice | None = None
    ) -> None:
        encoders.attend_fully(out, qkv, layer, row_starts, only)

    def rotate_and_cache(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: AttentionMetadata) -> None:
        self._attention.rotate_and_cache(qkv, cache, layer, batch)

    def attend(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: AttentionMetadata) -> Tensor:
        return self._attention.attend(qkv, cache, layer, batch)

    def gated_delta(self, projected: Tensor, cache: Tensor, layer: GatedDelta, batch: AttentionMetadata) -> Tensor:
        return delta.gated_delta(projected, cache, layer, batch, deterministic=self._deterministic)

    def _pack_part(self, weight: Weight, bias: Tensor | None) -> Matrix:
        if self._dtype == torch.float32:  # which only the interpreter offers. Codes decode to 16 bits alone
            weight = as_float32(weight).to(self.device)
        if not isinstance(weight, Tensor):
            in_fp8 = self._gpu.capability >= MIN_CAPABILITY and Fp8Matmul.takes(weight)
            return (self._fp8_matmul if in_fp8 else self._weight_only).pack(weight, bias)
        matrix = Matrix(weight.to(self._dtype).contiguous(), weight.shape[1], weight.shape[0], bias)
        if self._matmul:
            self._matmul.prepare(matrix)
        return matrix

    def _multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        if isinstance(matrix, CodeMatrix):
            return self._weight_only.linear(x, matrix)
        if isinstance(matrix, Fp8Matrix):
            return self._fp8_matmul.linear(x, matrix)
        if isinstance(matrix, MixedMatrix):
            return torch.cat([self._multiply(x, part) for part in matrix.parts], dim=1)
        return self._matmul.linear(x, matrix) if self._matmul else functional.linear(x, matrix.data, matrix.bias)

    def _multiply_stack(self, x: Tensor, stack: Stack, groups: Groups) -> Tensor:
        out = self._stacks.multiply(x.contiguous(), stack, groups)
        return _activated(out, stack.late_activation) if stack.late_activation else out


def _activated(gate_up: Tensor, activation: Activation) -> Tensor:
    count, size = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(count, size)
    rows.gated_activation[count, divide_up(size, ACTIVATION_TILE)](out, gate_up, size, ACTIVATION_TILE, activation)
    return out
