"""The back end in plain torch: the oracle for the others, and the fallback where nothing was compiled."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from headway_kernels import fp8
from headway_kernels.backend import EncoderLayer, Experts, LowRank, Matrix, MatrixStack, Routes
from headway_kernels.encoder_layers import AttentionSlice, FullAttention, LayerNorm, Nonlinearity, bounds_of
from headway_kernels.encoder_loop import EncoderLoop
from headway_kernels.layers import SILU, UNIT_EPSILON, Activation, Attention, GatedDelta, Heads, Routing
from headway_kernels.metadata import NO_STATE, AttentionMetadata
from headway_kernels.quantized import Weight, as_float32

NONLINEARITIES: dict[Nonlinearity, Callable[[Tensor], Tensor]] = {
    Nonlinearity.NONE: lambda x: x,
    Nonlinearity.GELU: functional.gelu,
    Nonlinearity.GELU_TANH: partial(functional.gelu, approximate="tanh"),
    Nonlinearity.RELU: functional.relu,
    Nonlinearity.SILU: functional.silu,
}


@dataclass(frozen=True)
class ListedStack:
    """A `MatrixStack` that is a plain list."""

    matrices: Sequence[Matrix]

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.matrices)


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

    def pack_gated(self, gate: Weight, up: Weight, bias: Tensor | None = None, activation: Activation = SILU) -> Matrix:
        return replace(self.pack(gate, up, bias=bias), out_features=gate.shape[0], activation=activation)

    def pack_for_encoder(self, *weights: Weight, bias: Tensor | None = None, exact: bool = False) -> Matrix:
        return self.pack(*weights, bias=bias)

    def join_encoder_layers(self, layers: Sequence[EncoderLayer]) -> EncoderLoop:
        return EncoderLoop(self, layers)

    def stack(self, matrices: Sequence[Matrix]) -> ListedStack:
        return ListedStack(matrices)

    def allocate_lora(self, inputs: int, widths: Sequence[int], slots: int, max_rank: int) -> "ReferenceLoraSlots":
        return ReferenceLoraSlots(widths)

    def bytes_per_weight(self, bits: float) -> float:
        return torch.float32.itemsize

    def kv_bytes_per_slot(self, heads: Heads) -> int:
        if self._kv_dtype == fp8.DTYPE:
            return fp8.slot_bytes(heads)
        return heads.cached_vectors * heads.size * self._kv_dtype.itemsize

    def allocate_cache(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8)

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        return table.data[token_ids]

    def linear(self, x: Tensor, matrix: Matrix, addend: Tensor | None = None) -> Tensor:
        out = functional.linear(x, matrix.data, matrix.bias)
        return out if addend is None else out + addend

    def gated_linear(self, x: Tensor, matrix: Matrix, addend: Tensor | None = None) -> Tensor:
        gate, up = self.linear(x, matrix, addend).chunk(2, dim=1)
        return _activate(gate, up, matrix.activation)

    def activated_linear(self, x: Tensor, matrix: Matrix, nonlinearity: Nonlinearity) -> Tensor:
        return NONLINEARITIES[nonlinearity](self.linear(x, matrix))

    def linear_by_head(self, x: Tensor, stack: MatrixStack) -> Tensor:
        matrices = _listed(stack)
        return torch.cat(list(map(self.linear, x.chunk(len(matrices), dim=1), matrices)), dim=1)

    def apply_gate(self, x: Tensor, gates: Tensor, activation: Activation) -> None:
        x.copy_(_activate(gates, x, activation))

    def route(self, x: Tensor, router: Matrix, routing: Routing) -> Routes:
        logits = self.linear(x, router)
        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(dim=1)
        merits = scores if routing.bias is None else scores + routing.bias
        if routing.top_groups < routing.groups:
            grouped = merits.unflatten(1, (routing.groups, -1))
            losers = _best_first(grouped.topk(2).values.sum(dim=2))[:, routing.top_groups :]
            merits = grouped.scatter(1, losers[:, :, None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
        experts = _best_first(merits)[:, : routing.top_k].contiguous()
        weights = scores.gather(1, experts)
        if routing.normalise:
            weights /= weights.sum(dim=1, keepdim=True) + 1e-20
        return Routes(experts, weights if routing.scales is None else weights * routing.scales[experts])

    def mix_experts(self, x: Tensor, experts: Experts, routes: Routes) -> Tensor:
        gate_ups, downs = _listed(experts.gate_up), _listed(experts.down)
        outputs = x.new_empty(*routes.experts.shape, downs[0].out_features)
        for number in routes.experts.unique().tolist():
            rows, ranks = torch.where(routes.experts == number)
            outputs[rows, ranks] = self.linear(self.gated_linear(x[rows], gate_ups[number]), downs[number])
        return (outputs * routes.weights[:, :, None]).sum(dim=1)

    def add_rms_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float) -> None:
        x.copy_(functional.rms_norm(x if residual is None else residual.add_(x), weight.shape, weight, epsilon))

    def layer_norm(self, x: Tensor, norm: LayerNorm, residual: Tensor | None = None) -> Tensor:
        total = x if residual is None else x + residual
        return functional.layer_norm(total, norm.weight.shape, norm.weight, norm.bias, norm.epsilon)

    def attend_fully(
        self, out: Tensor, qkv: Tensor, layer: FullAttention, row_starts: Tensor, only: AttentionSlice | None = None
    ) -> None:
        first_row, end_row, first_head, end_head = bounds_of(only, len(qkv), layer)
        heads = slice(first_head, end_head)
        queries, keys, values = qkv.unflatten(1, (3, layer.heads, -1))[:, :, heads].unbind(1)
        for start, stop in itertools.pairwise(row_starts.tolist()):
            first, end = max(start, first_row), min(stop, end_row)
            if first >= end:
                continue
            scores = torch.einsum("qhd,khd->hqk", queries[first:end], keys[start:stop]) * layer.score_scale
            if layer.distance_bias is not None:
                distances = torch.arange(first, end)[:, None] - torch.arange(start, stop)
                scores += layer.distance_bias[heads, distances.clamp(-layer.reach, layer.reach) + layer.reach]
            mixed = torch.einsum("hqk,khd->qhd", scores.softmax(dim=2), values[start:stop])
            out.unflatten(1, (layer.heads, -1))[first:end, heads] = mixed

    def rotate_and_cache(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: AttentionMetadata) -> None:
        _, queries, keys, values = _split_heads(qkv, layer)
        cosines, sines = _angles_of(layer, batch)[:, None].chunk(2, dim=2)
        for heads, norm in ((queries, layer.query_norm), (keys, layer.key_norm)):
            if norm is not None:
                heads.copy_(functional.rms_norm(heads, norm.shape, norm, layer.epsilon))
            rotated = heads[:, :, : layer.angles.shape[1]]
            low, high = rotated.chunk(2, dim=2)
            rotated.copy_(torch.cat([low * cosines - high * sines, high * cosines + low * sines], dim=2))
        if layer.query_scales is not None:
            queries *= layer.query_scales[batch.positions, None, None]
        if layer.value_norm:
            values = functional.rms_norm(values, values.shape[2:], None, layer.epsilon)
        if not layer.shares_kv:
            slots = batch.slots // batch.block_size, batch.slots % batch.block_size
            cache.unflatten(1, (batch.block_size, -1))[slots] = self._encode(torch.cat([keys, values], 1), layer.heads)

    def attend(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: AttentionMetadata) -> Tensor:
        lengths, (gates, queries, *_) = batch.row_starts.diff().tolist(), _split_heads(qkv, layer)
        slots, outputs = cache.unflatten(1, (batch.block_size, -1)), []
        by_row = queries, batch.positions, batch.last_visible(layer.both_ways)
        for own, positions, last, table in zip(*(x.split(lengths) for x in by_row), batch.block_tables, strict=True):
            first = max(0, int(positions[0]) + 1 - layer.window) if layer.window else 0
            past = torch.arange(first, int(positions[-1]) + 1)
            vectors = self._decode(slots[table[past // batch.block_size], past % batch.block_size], layer.heads)
            is_hidden = (past > last[:, None]) | (positions[:, None] - past >= (layer.window or len(past)))
            outputs.append(_attend(own, vectors, is_hidden, layer))
        return torch.cat(outputs) * gates.flatten(1).sigmoid() if layer.gated else torch.cat(outputs)

    def gated_delta(self, projected: Tensor, cache: Tensor, layer: GatedDelta, batch: AttentionMetadata) -> Tensor:
        assert batch.states
        heads, (blocks, reads, writes) = layer.heads, batch.states
        in_block, numbers = heads.rows_in(cache.shape[1]), layer.first_row + torch.arange(heads.state_rows)
        rows = cache.view(torch.float32)[:, : in_block * heads.value_size].unflatten(1, (in_block, -1))
        outputs = []
        for read, (first, end) in zip(reads.tolist(), itertools.pairwise(batch.row_starts.tolist()), strict=True):
            state = torch.zeros(heads.state_rows, heads.value_size)
            if read != NO_STATE:
                state = rows[blocks[read, numbers // in_block], numbers % in_block]
            for row, write in zip(projected[first:end], writes[first:end].tolist(), strict=True):
                outputs.append(_delta_step(state, row, layer))
                if write != NO_STATE:
                    rows[blocks[write, numbers // in_block], numbers % in_block] = state
        return torch.stack(outputs)

    def _encode(self, vectors: Tensor, heads: Heads) -> Tensor:
        """The slots for [tokens, keys and then values, size]."""
        if self._kv_dtype == fp8.DTYPE:
            return fp8.encode(vectors, heads)
        largest = torch.finfo(self._kv_dtype).max
        return vectors.clamp(-largest, largest).to(self._kv_dtype).flatten(1).view(torch.uint8)

    def _decode(self, slots: Tensor, heads: Heads) -> Tensor:
        if self._kv_dtype == fp8.DTYPE:
            return fp8.decode(slots, heads)
        return slots.view(self._kv_dtype).float().view(len(slots), -1, heads.size)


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


def _listed(stack: MatrixStack) -> Sequence[Matrix]:
    assert isinstance(stack, ListedStack)
    return stack.matrices


def _activate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    share = torch.sigmoid(gate * (activation.slope + activation.cubic * gate * gate))
    return (share if activation.only_sigmoid else gate * share) * (up + activation.offset)


def _best_first(merits: Tensor) -> Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)


def _split_heads(qkv: Tensor, layer: Attention) -> list[Tensor]:
    size = layer.heads.size
    return [part.unflatten(1, (part.shape[1] // size, size)) for part in qkv.split(list(layer.row_parts), dim=1)]


def _angles_of(layer: Attention, batch: AttentionMetadata) -> Tensor:
    if not layer.sections or batch.rotary_shifts is None:
        return layer.angles[batch.positions]
    axes = torch.zeros(layer.angles.shape[1] // 2, dtype=torch.int64)
    for axis, pairs in enumerate(layer.sections, start=1):
        axes[axis : 3 * pairs : 3] = axis
    return layer.angles.gather(0, batch.positions[:, None] + batch.rotary_shifts[:, axes.repeat(2)])


def _attend(queries: Tensor, vectors: Tensor, is_hidden: Tensor, layer: Attention) -> Tensor:
    """For one sequence. `is_hidden` is [queries, keys]."""
    heads = layer.heads
    keys, values = vectors[:, : heads.kv], vectors[:, -heads.kv :, -heads.value_size :]
    scores = torch.einsum("qhgd,khd->hgqk", queries.unflatten(1, (heads.kv, -1)), keys) * layer.score_scale
    if layer.softcap:
        scores = layer.softcap * torch.tanh(scores / layer.softcap)
    scores.masked_fill_(is_hidden, -torch.inf)
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks.view(heads.kv, -1, 1, 1).expand(-1, -1, len(queries), 1)], dim=3)
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(dim=3)[..., : len(keys)], values).flatten(1)


def _delta_step(state: Tensor, row: Tensor, layer: GatedDelta) -> Tensor:
    """Takes the state past one token, in place, and returns that token's output."""
    heads, (inputs, gates, b, a) = layer.heads, row.split(list(layer.row_parts))
    matrices = state[: heads.values * heads.key_size].unflatten(0, (heads.values, -1))
    earlier = state.flatten()[matrices.numel() :][: (heads.taps - 1) * heads.channels].view(-1, heads.channels)
    latest = torch.cat([earlier, inputs[None]])
    earlier.copy_(latest[1:])
    mixed, key_width = functional.silu((latest * layer.convolution).sum(dim=0)), heads.keys * heads.key_size
    both, values = mixed[: 2 * key_width].view(2, heads.keys, 1, -1), mixed[2 * key_width :].view(heads.values, 1, -1)
    both = both * torch.rsqrt(both.square().sum(dim=3, keepdim=True) + UNIT_EPSILON)
    queries, keys = both.repeat_interleave(heads.values // heads.keys, dim=1)

    matrices *= torch.exp(layer.decay_rates * functional.softplus(a + layer.decay_biases))[:, None, None]
    matrices += keys.mT * (b.sigmoid()[:, None, None] * (values - keys @ matrices))
    outputs = functional.rms_norm(queries @ matrices / heads.key_size**0.5, layer.norm.shape, layer.norm, layer.epsilon)
    return outputs.flatten() * functional.silu(gates)
