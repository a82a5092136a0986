"""The gated delta layer, in three kernels: the convolution, the recurrence, and the gated norm.

The recurrence takes a token at a time, in a prompt too, so its arithmetic doesn't depend on where a chunk ends. The
columns of a state don't affect each other, so one warp keeps a few of them in its registers and waits for no other.
All that doesn't depend on the state is done before or after, for all tokens at once.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from headway_kernels import layers, metadata
from headway_kernels.cuda.sizes import divide_up, power_of_two_from
from headway_kernels.layers import DeltaHeads, GatedDelta
from headway_kernels.metadata import AttentionMetadata

NO_STATE = tl.constexpr(metadata.NO_STATE)
UNIT_EPSILON = tl.constexpr(layers.UNIT_EPSILON)
SEQUENCES_AT_ONCE = tl.constexpr(256)
TOKENS_AHEAD = tl.constexpr(4)  # whose loads are under way
STATE_COLUMNS = 16  # of one program. With fewer, a decode would use only a part of each access to memory


@dataclass(frozen=True)
class DeltaShape:
    """All that the kernels are compiled for."""

    heads: DeltaHeads
    row_size: int  # of the layer's input
    block_stride: int  # in float32
    block_rows: int
    state_blocks: int
    columns: int

    @property
    def group(self) -> int:
        """How many value heads share a head of queries and keys."""
        return self.heads.values // self.heads.keys

    @property
    def padded_key_size(self) -> int:
        return power_of_two_from(self.heads.key_size)

    @property
    def padded_value_size(self) -> int:
        return power_of_two_from(self.heads.value_size)


def gated_delta(
    projected: Tensor, cache: Tensor, layer: GatedDelta, batch: AttentionMetadata, *, deterministic: bool
) -> Tensor:
    assert batch.states
    heads, rows, sequences, memory = layer.heads, len(projected), len(batch.states.reads), cache.view(torch.float32)
    layout = memory.stride(0), heads.rows_in(cache.shape[1]), batch.states.blocks.shape[1]
    shape = DeltaShape(heads, sum(layer.row_parts), *layout, STATE_COLUMNS)
    states = memory, *batch.states, batch.row_starts, layer.first_row
    mixed, rates, readings = (
        memory.new_empty(rows, width) for width in (heads.channels, 2 * heads.values, heads.values * heads.value_size)
    )
    out = projected.new_empty(readings.shape)
    options = {"num_warps": 1, "enable_fp_fusion": not deterministic}  # unrolled turns of a loop might be fused unalike

    constants = layer.convolution, layer.decay_rates, layer.decay_biases
    convolve[rows, heads.keys](mixed, rates, projected, *constants, *states, sequences, shape, **options)
    grid = divide_up(heads.value_size, shape.columns), heads.values, sequences
    recur[grid](readings, mixed, rates, *states, shape, **options)
    gate_readings[rows, heads.values](out, readings, projected, layer.norm, layer.epsilon, shape, **options)
    return out


@triton.jit(do_not_specialize=["first_state_row", "sequences"])
def convolve(
    mixed: tl.tensor,
    rates: tl.tensor,
    projected: tl.tensor,
    weights: tl.tensor,
    decay_rates: tl.tensor,
    decay_biases: tl.tensor,
    memory: tl.tensor,
    blocks: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    row_starts: tl.tensor,
    first_state_row: tl.tensor,
    sequences: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Grid: (rows, key heads). Leaves queries, keys and values in `mixed`, and a head's decay and gain in `rates`."""
    HEADS: tl.constexpr = SHAPE.heads
    row, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    sequence = -1
    for first in range(0, sequences, SEQUENCES_AT_ONCE):
        numbers = first + tl.arange(0, SEQUENCES_AT_ONCE)
        sequence += tl.sum((tl.load(row_starts + numbers, numbers < sequences, row + 1) <= row).to(tl.int32), 0)
    earlier_rows, read, write = row - tl.load(row_starts + sequence), tl.load(reads + sequence), tl.load(writes + row)
    history = memory, blocks, read, write, first_state_row + HEADS.values * HEADS.key_size
    projected += row * SHAPE.row_size
    mixed += row * HEADS.channels

    key_columns, is_key = tl.arange(0, SHAPE.padded_key_size), tl.arange(0, SHAPE.padded_key_size) < HEADS.key_size
    for part in tl.static_range(2):
        key_channels = (part * HEADS.keys + key_head) * HEADS.key_size + key_columns
        vector = _convolve(projected, weights, earlier_rows, history, key_channels, is_key, SHAPE)
        tl.store(mixed + key_channels, vector * tl.rsqrt(tl.sum(vector * vector, 0) + UNIT_EPSILON), is_key)

    columns, inside = tl.arange(0, SHAPE.padded_value_size), tl.arange(0, SHAPE.padded_value_size) < HEADS.value_size
    for head in range(key_head * SHAPE.group, (key_head + 1) * SHAPE.group):
        channels = 2 * HEADS.keys * HEADS.key_size + head * HEADS.value_size + columns
        tl.store(
            mixed + channels, _convolve(projected, weights, earlier_rows, history, channels, inside, SHAPE), inside
        )
        b = tl.load(projected + SHAPE.row_size - 2 * HEADS.values + head).to(tl.float32)
        a = tl.load(projected + SHAPE.row_size - HEADS.values + head).to(tl.float32) + tl.load(decay_biases + head)
        tl.store(rates + 2 * (row * HEADS.values + head), tl.exp(tl.load(decay_rates + head) * _softplus(a)))
        tl.store(rates + 2 * (row * HEADS.values + head) + 1, tl.sigmoid(b))


@triton.jit(do_not_specialize=["first_state_row"])
def recur(
    readings: tl.tensor,
    mixed: tl.tensor,
    rates: tl.tensor,
    memory: tl.tensor,
    blocks: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    row_starts: tl.tensor,
    first_state_row: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Leaves q S in `readings`. Grid: (runs of a state's columns, value heads, sequences)."""
    HEADS: tl.constexpr = SHAPE.heads
    head, sequence = tl.program_id(1), tl.program_id(2)
    terms = tl.arange(0, SHAPE.padded_key_size)[:, None]
    columns = tl.program_id(0) * SHAPE.columns + tl.arange(0, SHAPE.columns)[None, :]
    is_term, is_column = terms < HEADS.key_size, columns < HEADS.value_size
    state_rows, read = first_state_row + head * HEADS.key_size + terms, tl.load(reads + sequence)
    source = _locate(memory, blocks, read, state_rows, is_term, SHAPE) + columns
    state = tl.load(source, is_term & is_column & (read != NO_STATE), 0.0)

    queries = mixed + head // SHAPE.group * HEADS.key_size + terms
    values = mixed + 2 * HEADS.keys * HEADS.key_size + head * HEADS.value_size + columns
    start, end = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    for row in tl.range(start, end, num_stages=TOKENS_AHEAD):
        token, own = tl.cast(row, tl.int64) * HEADS.channels, tl.cast(row, tl.int64) * HEADS.values + head
        query = tl.load(queries + token, is_term, 0.0)
        key = tl.load(queries + token + HEADS.keys * HEADS.key_size, is_term, 0.0)
        value = tl.load(values + token, is_column, 0.0)
        decay, gain, write = tl.load(rates + 2 * own), tl.load(rates + 2 * own + 1), tl.load(writes + row)

        state *= decay
        state = tl.fma(key, gain * (value - tl.sum(key * state, 0)[None, :]), state)
        tl.store(readings + own * HEADS.value_size + columns, tl.sum(query * state, 0)[None, :], is_column)
        if write != NO_STATE:
            tl.store(_locate(memory, blocks, write, state_rows, is_term, SHAPE) + columns, state, is_term & is_column)


@triton.jit
def gate_readings(
    out: tl.tensor, readings: tl.tensor, projected: tl.tensor, norm: tl.tensor, epsilon: tl.tensor, SHAPE: tl.constexpr
) -> None:
    """Grid: (rows, value heads)."""
    HEADS: tl.constexpr = SHAPE.heads
    row, head, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, SHAPE.padded_value_size)
    own, inside = (row * HEADS.values + head) * HEADS.value_size + columns, columns < HEADS.value_size
    reading = tl.load(readings + own, inside, 0.0) * HEADS.key_size**-0.5
    gates = projected + row * SHAPE.row_size + HEADS.channels + head * HEADS.value_size
    gate = tl.load(gates + columns, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(reading * reading, 0) / HEADS.value_size + epsilon)
    tl.store(out + own, reading * scale * tl.load(norm + columns, inside, 0.0) * gate * tl.sigmoid(gate), inside)


@triton.jit
def _convolve(
    inputs: tl.tensor,
    weights: tl.tensor,
    earlier_rows: tl.tensor,
    history: tl.tuple,
    channels: tl.tensor,
    inside: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """For one row, which has `earlier_rows` of its sequence before it. Older inputs come from the state."""
    HEADS: tl.constexpr = SHAPE.heads
    memory, blocks, read, write, first_state_row = history
    total = tl.full(channels.shape, 0, tl.float32)
    for tap in tl.static_range(tl.constexpr(HEADS.taps)):
        back = HEADS.taps - 1 - tap
        x = tl.load(inputs - back * SHAPE.row_size + channels, inside & (back <= earlier_rows), 0.0).to(tl.float32)
        if (back > earlier_rows) & (read != NO_STATE):
            kept = (tap + earlier_rows.to(tl.int32)) * HEADS.channels + channels
            source = _locate(memory, blocks, read, first_state_row + kept // HEADS.value_size, inside, SHAPE)
            x = tl.load(source + kept % HEADS.value_size, inside, 0.0)
        if (tap > 0) & (write != NO_STATE):
            saved = (tap - 1) * HEADS.channels + channels
            target = _locate(memory, blocks, write, first_state_row + saved // HEADS.value_size, inside, SHAPE)
            tl.store(target + saved % HEADS.value_size, x, inside)
        total += x * tl.load(weights + tap * HEADS.channels + channels, inside, 0.0)
    return total * tl.sigmoid(total)


@triton.jit
def _locate(
    memory: tl.tensor, blocks: tl.tensor, state: tl.tensor, rows: tl.tensor, inside: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Pointers to the starts of these rows of a state."""
    own = tl.load(blocks + state * SHAPE.state_blocks + rows // SHAPE.block_rows, inside & (state != NO_STATE), 0)
    return memory + (own * SHAPE.block_stride + rows % SHAPE.block_rows * SHAPE.heads.value_size)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + exp(x)). The series keeps the digits of a small result, which a long-lived head's decay consists of."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))
