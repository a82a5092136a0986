"""The kernels that work on one token at a time. They read and write 16-bit values and compute in float32."""

import math

import triton
import triton.language as tl

NO_LIMIT = tl.constexpr(math.inf)


@triton.jit
def add_rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    """Grid: (rows,). STRIDE is that of `x`. The residual may be None."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_SIZE)
    inside = columns < SIZE
    total = tl.load(x + (row * STRIDE + columns), inside, 0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + (row * SIZE + columns), inside, 0.0).to(tl.float32)
        tl.store(residual + (row * SIZE + columns), total, inside)
    scale = tl.rsqrt(tl.sum(total * total, 0) / SIZE + epsilon)
    tl.store(x + (row * STRIDE + columns), total * scale * tl.load(weight + columns, inside, 0.0), inside)


@triton.jit
def gated_activation(
    out: tl.tensor, gate_up: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr, ACTIVATION: tl.constexpr
) -> None:
    """Grid: (rows, tiles of a row)."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < SIZE
    gate = tl.load(gate_up + 2 * row * SIZE + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * SIZE + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * SIZE + columns, activate(gate, up, ACTIVATION), inside)


@triton.jit
def apply_gate(
    x: tl.tensor,
    gates: tl.tensor,
    STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    GATE_STEP: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Grid: (rows, tiles of a row). With a GATE_STEP of 0, a row has one gate."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < SIZE
    gate = tl.load(gates + row * GATE_STRIDE + columns * GATE_STEP, inside, 0.0).to(tl.float32)
    up = tl.load(x + row * STRIDE + columns, inside, 0.0).to(tl.float32)
    tl.store(x + row * STRIDE + columns, activate(gate, up, ACTIVATION), inside)


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The formula of `Activation`, without the terms that it doesn't use."""
    if ACTIVATION.limit < NO_LIMIT:
        gate = tl.minimum(gate, ACTIVATION.limit)
        up = tl.maximum(tl.minimum(up, ACTIVATION.limit), -ACTIVATION.limit)
    if ACTIVATION.offset != 0:
        up += ACTIVATION.offset
    if ACTIVATION.cubic != 0:
        share = tl.sigmoid(gate * (ACTIVATION.slope + ACTIVATION.cubic * gate * gate))
    else:
        share = tl.sigmoid(gate * ACTIVATION.slope)
    return (share if ACTIVATION.only_sigmoid else gate * share) * up
