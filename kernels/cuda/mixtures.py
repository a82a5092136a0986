"""A mixture's kernels other than its experts' products: the router, and the weighted sum of the experts' outputs."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from headway_kernels.backend import Routes
from headway_kernels.cuda.products.matmul import sum_plain
from headway_kernels.cuda.sizes import divide_up, power_of_two_from, warps_for
from headway_kernels.layers import Routing

# A router has few outputs, so its sums are split. Tiles and splits are the same for any batch, and so are a row's bits.
TILE_ROWS = tl.constexpr(32)
TILE_EXPERTS = tl.constexpr(64)
SPLIT_INPUTS = tl.constexpr(512)
ADDED_TILE = 1024
LOWEST = tl.constexpr(float("-inf"))


@dataclass(frozen=True)
class Choice:
    """All that `choose_experts` is compiled for. It holds the experts as [groups, members]."""

    top_k: int
    normalise: bool
    sigmoid: bool
    splits: int
    top_groups: int
    groups: int
    members: int
    padded_groups: int
    padded_members: int


def route(x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing) -> Routes:
    """The router's weight is plain. Its logits are never rounded to 16 bits, which would make experts tie."""
    rows, (count, inputs) = len(x), weight.shape
    splits = divide_up(inputs, SPLIT_INPUTS.value)
    parts = x.new_empty(rows, splits, count, dtype=torch.float32)
    grid = divide_up(rows, TILE_ROWS.value), divide_up(count, TILE_EXPERTS.value), splits
    score_experts[grid](parts, x, weight, rows, count, inputs, num_stages=5)

    groups = routing.groups if routing.top_groups < routing.groups else 1
    sizes = groups, count // groups, power_of_two_from(groups), power_of_two_from(count // groups)
    choice = Choice(routing.top_k, routing.normalise, routing.sigmoid, splits, routing.top_groups, *sizes)
    routes = Routes(x.new_empty(rows, routing.top_k, dtype=torch.int64), parts.new_empty(rows, routing.top_k))
    choose_experts[rows,](*routes, parts, bias, routing.bias, routing.scales, choice, num_warps=warps_for(count // 2))
    return routes


def weighted_sum(outputs: Tensor, weights: Tensor) -> Tensor:
    """`outputs` has a row for each of the weights."""
    (rows, top_k), size = weights.shape, outputs.shape[1]
    out = outputs.new_empty(rows, size)
    add_experts[rows, divide_up(size, ADDED_TILE)](out, outputs, weights, top_k, size, ADDED_TILE)
    return out


@triton.jit(do_not_specialize=["rows"])
def score_experts(
    parts: tl.tensor, x: tl.tensor, weight: tl.tensor, rows: tl.tensor, EXPERTS: tl.constexpr, INPUTS: tl.constexpr
) -> None:
    """Leaves parts of the logits as [rows, splits, experts]. Grid: (tiles of rows, tiles of experts, splits)."""
    own_rows = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[None, :]).to(tl.int64)
    experts, split = tl.program_id(1) * TILE_EXPERTS + tl.arange(0, TILE_EXPERTS)[:, None], tl.program_id(2)
    first, is_row, is_expert = split * SPLIT_INPUTS, own_rows < rows, experts < EXPERTS
    terms = tl.minimum(INPUTS - first, SPLIT_INPUTS)
    sums = sum_plain(weight + first, experts * INPUTS, is_expert, x + first, own_rows * INPUTS, is_row, terms, 1)
    tl.store(parts + (own_rows * tl.num_programs(2) + split) * EXPERTS + experts, sums, is_row & is_expert)


@triton.jit
def choose_experts(
    experts: tl.tensor,
    weights: tl.tensor,
    parts: tl.tensor,
    logit_bias: tl.tensor,
    choice_bias: tl.tensor,
    scales: tl.tensor,
    CHOICE: tl.constexpr,
) -> None:
    """Grid: (rows,). The biases and the scales may be None."""
    COUNT: tl.constexpr = CHOICE.groups * CHOICE.members
    row = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, CHOICE.padded_groups)[:, None], tl.arange(0, CHOICE.padded_members)[None, :]
    numbers, exists = groups * CHOICE.members + members, (groups < CHOICE.groups) & (members < CHOICE.members)
    logits = tl.full(numbers.shape, 0, tl.float32)
    for split in tl.static_range(tl.constexpr(CHOICE.splits)):
        logits += tl.load(parts + (row * CHOICE.splits + split) * COUNT + numbers, exists, 0.0)
    if logit_bias is not None:
        logits += tl.load(logit_bias + numbers, exists, 0.0).to(tl.float32)
    if CHOICE.sigmoid:
        scores = tl.sigmoid(logits)
    else:
        logits = tl.where(exists, logits, LOWEST)
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)

    merits = scores if choice_bias is None else scores + tl.load(choice_bias + numbers, exists, 0.0)
    merits = tl.where(exists & (merits == merits), merits, LOWEST)  # padding rows may hold NaN
    if CHOICE.groups > 1:
        merits = tl.where(_rank_groups(merits, groups, members) < CHOICE.top_groups, merits, LOWEST)
    ranks, is_free = tl.full(numbers.shape, 0, tl.int32), exists
    for rank in range(CHOICE.top_k):
        is_best = is_free & (merits == tl.max(merits))
        is_taken = is_best & (numbers == tl.min(tl.where(is_best, numbers, COUNT)))
        ranks, merits, is_free = (
            tl.where(is_taken, rank, ranks),
            tl.where(is_taken, LOWEST, merits),
            is_free & ~is_taken,
        )

    is_chosen = exists & ~is_free
    if CHOICE.normalise:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
    if scales is not None:
        scores *= tl.load(scales + numbers, exists, 0.0)
    tl.store(experts + row * CHOICE.top_k + ranks, numbers, is_chosen)
    tl.store(weights + row * CHOICE.top_k + ranks, scores, is_chosen)


@triton.jit
def add_experts(
    out: tl.tensor, outputs: tl.tensor, weights: tl.tensor, TOP_K: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Grid: (rows, tiles of a row)."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.full([TILE], 0, tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = row * TOP_K + rank
        total += tl.load(outputs + pair * SIZE + columns, columns < SIZE, 0.0).to(tl.float32) * tl.load(weights + pair)
    tl.store(out + row * SIZE + columns, total, columns < SIZE)


@triton.jit
def _rank_groups(merits: tl.tensor, groups: tl.tensor, members: tl.tensor) -> tl.tensor:
    """For each group, how many come before it by the sum of their best two."""
    best = tl.max(merits, 1)[:, None]
    first_best = tl.min(tl.where(merits == best, members, merits.shape[1]), 1)[:, None]
    own = best + tl.max(tl.where(members == first_best, LOWEST, merits), 1)[:, None]
    is_ahead = (tl.trans(own) > own) | ((tl.trans(own) == own) & (tl.trans(groups) < groups))
    return tl.sum(is_ahead.to(tl.int32), 1)[:, None]
