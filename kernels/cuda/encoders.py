"""The kernels that encoders and vision towers add: the layer norm, activations without a gate, and full attention."""

import math

import triton
import triton.language as tl
from torch import Tensor

from headway_kernels.cuda.sizes import divide_up, power_of_two_from
from headway_kernels.encoder_layers import AttentionSlice, FullAttention, bounds_of
from headway_kernels.layers import GELU_TANH

LOG2_E = tl.constexpr(math.log2(math.e))
SQRT_HALF = tl.constexpr(math.sqrt(0.5))
TANH_SLOPE, TANH_CUBIC = tl.constexpr(GELU_TANH.slope), tl.constexpr(GELU_TANH.cubic)
QUERIES = tl.constexpr(64)  # in a tile
LEAST_DOT_SIDE = 16


@triton.jit
def layer_norm(
    out: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    """Grid: (rows,). The residual and the bias may be None."""
    columns = tl.arange(0, PADDED_SIZE)
    places, inside = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    total = tl.load(x + places, inside, 0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + places, inside, 0.0).to(tl.float32)
    centred = tl.where(inside, total - tl.sum(total, 0) / SIZE, 0.0)
    result = centred * tl.rsqrt(tl.sum(centred * centred, 0) / SIZE + epsilon) * tl.load(weight + columns, inside, 0.0)
    if bias is not None:
        result += tl.load(bias + columns, inside, 0.0)
    tl.store(out + places, result, inside)


@triton.jit
def apply_nonlinearity(x: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr, NAME: tl.constexpr) -> None:
    """Grid: (rows, tiles of a row). NAME is that of a `Nonlinearity`."""
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    places, inside = x + tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    values = tl.load(places, inside, 0.0).to(tl.float32)
    if NAME == "GELU":
        values *= 0.5 + 0.5 * tl.erf(values * SQRT_HALF)
    elif NAME == "GELU_TANH":
        values *= tl.sigmoid(values * (TANH_SLOPE + TANH_CUBIC * values * values))
    elif NAME == "SILU":
        values *= tl.sigmoid(values)
    else:
        tl.static_assert(NAME == "RELU")
        values = tl.where(values < 0, 0.0, values)
    tl.store(places, values, inside)


def attend_fully(
    out: Tensor, qkv: Tensor, layer: FullAttention, row_starts: Tensor, only: AttentionSlice | None
) -> None:
    """Tiles of queries and of keys count from their input's first row, so its bits don't depend on the batch."""
    first_row, end_row, first_head, end_head = bounds_of(only, len(qkv), layer)
    if first_row >= end_row or first_head >= end_head:
        return
    if not out.is_contiguous():
        raise ValueError("Attention's output must be contiguous.")
    inputs, padded_size = len(row_starts) - 1, max(power_of_two_from(layer.head_size), LEAST_DOT_SIDE)
    first_tile, end_tile = first_row // QUERIES.value, divide_up(end_row, QUERIES.value) + inputs
    attend_inputs[end_tile - first_tile, end_head - first_head](
        *(out, qkv.contiguous(), layer.distance_bias, row_starts, inputs, first_tile, first_row, end_row, first_head),
        *(layer.score_scale, layer.reach, layer.width, layer.head_size, padded_size),
        KEYS=64 if padded_size <= 64 else 32,
        num_warps=4 if padded_size <= 128 else 8,
        num_stages=2,
    )


@triton.jit(
    do_not_specialize=["inputs", "first_tile", "first_row", "end_row", "first_head"],
    do_not_specialize_on_alignment=["row_starts"],
)
def attend_inputs(
    out: tl.tensor,
    qkv: tl.tensor,
    distance_bias: tl.tensor,
    row_starts: tl.tensor,
    inputs: tl.tensor,
    first_tile: tl.tensor,
    first_row: tl.tensor,
    end_row: tl.tensor,
    first_head: tl.tensor,
    scale: tl.tensor,
    REACH: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Grid: (tiles of queries, heads). The bias may be None."""
    tile, head = first_tile + tl.program_id(0), first_head + tl.program_id(1)
    number = _input_of(tile, row_starts, inputs)
    start = tl.load(row_starts + number).to(tl.int32)
    length = tl.load(row_starts + number + 1).to(tl.int32) - start
    first_query = (tile - start // QUERIES - number) * QUERIES
    if first_query >= tl.minimum(length, end_row - start) or start + first_query + QUERIES <= first_row:
        return

    own, columns = first_query + tl.arange(0, QUERIES)[:, None], tl.arange(0, PADDED_SIZE)[None, :]
    qkv += start.to(tl.int64) * (3 * WIDTH) + head * SIZE
    inside = (own < length) & (columns < SIZE)
    queries = tl.load(qkv + (own.to(tl.int64) * (3 * WIDTH) + columns), inside, 0.0)
    sums = tl.zeros([QUERIES, PADDED_SIZE], tl.float32)
    peaks, totals = tl.full([QUERIES], float("-inf"), tl.float32), tl.zeros([QUERIES], tl.float32)
    for first_key in range(0, length, KEYS):
        others = first_key + tl.arange(0, KEYS)
        places = qkv + (others[:, None].to(tl.int64) * (3 * WIDTH) + columns)
        is_key = (others[:, None] < length) & (columns < SIZE)
        keys, values = tl.load(places + WIDTH, is_key, 0.0), tl.load(places + 2 * WIDTH, is_key, 0.0)
        scores = tl.dot(queries, tl.trans(keys)) * scale
        if distance_bias is not None:
            distances = tl.minimum(tl.maximum(own - others[None, :], -REACH), REACH)
            scores += tl.load(distance_bias + (head * (2 * REACH + 1) + REACH) + distances)
        scores = tl.where(others[None, :] < length, scores * LOG2_E, float("-inf"))
        new_peaks = tl.maximum(peaks, tl.max(scores, 1))
        rescale, weights = tl.exp2(peaks - new_peaks), tl.exp2(scores - new_peaks[:, None])
        sums = tl.dot(weights.to(values.dtype), values, sums * rescale[:, None])
        peaks, totals = new_peaks, totals * rescale + tl.sum(weights, 1)

    rows = start + own
    places = out + head * SIZE + (rows.to(tl.int64) * WIDTH + columns)
    tl.store(places, sums / totals[:, None], inside & (first_row <= rows) & (rows < end_row))


@triton.jit
def _input_of(tile: tl.tensor, row_starts: tl.tensor, inputs: tl.tensor) -> tl.tensor:
    """The first tile of the input i is `row_starts[i] // QUERIES + i`. That leaves room for all, and some to spare."""
    low, high = inputs * 0, inputs
    while high - low > 1:
        middle = (low + high) // 2
        has_begun = tl.load(row_starts + middle) // QUERIES + middle <= tile
        low, high = tl.where(has_begun, middle, low), tl.where(has_begun, high, middle)
    return low
