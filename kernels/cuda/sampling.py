"""Chooses each row's token in two launches, without sorting. The rules are those of server/sampling/sampler.py.

The first kernel applies biases, penalties and masks, and notes the best score in each group of tokens. The second finds
where top-k and top-p cut by bisection, and reads only the groups that reach the cut that it is trying. No size and no
order of summation depends on the batch, so neither does a row's token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

GROUP = tl.constexpr(128)  # neighbouring tokens
ADJUSTED_GROUPS = tl.constexpr(16)  # by one program
WEIGHED_GROUPS = tl.constexpr(64)  # at a time
INFINITY, LOWEST = tl.constexpr(float("inf")), tl.constexpr(-3.4e38)

# The columns of `RowSettings`, and the marks of the `TokenTable`, both in server/sampling/.
SETTINGS = tl.constexpr(15)
TEMPERATURE, LEAST_WEIGHT, TOP_K, TOP_P, REPETITION, FREQUENCY, PRESENCE, BIASED = map(tl.constexpr, range(8))
UNIFORM, DRAFTED, BANNING, TABLE_ROW, MASK_ROW = map(tl.constexpr, range(10, 15))
BANNED, IN_PROMPT, IN_OUTPUT = map(tl.constexpr, (1, 2, 4))


def choose_tokens(
    logits: Tensor, settings: Tensor, marks: Tensor, biases: Tensor, masks: Tensor, last_token_ids: Tensor
) -> Tensor:
    """A token for each row. The arguments after the logits are the `SamplingTensors` of server/sampling/batched.py."""
    rows, vocab_size = logits.shape
    tiles = -(-vocab_size // (ADJUSTED_GROUPS.value * GROUP.value))
    groups = tiles * ADJUSTED_GROUPS.value
    scores = logits.new_empty(rows, groups * GROUP.value, dtype=torch.float32)
    maxima, sums, listed = scores.new_empty(rows, groups), scores.new_empty(rows, groups), marks.new_empty(rows, groups)
    token_ids = last_token_ids.new_empty(rows)
    inputs = logits.contiguous(), settings, marks, biases, masks, last_token_ids
    adjust_logits[rows, tiles](scores, maxima, *inputs, vocab_size, groups, num_warps=8)
    padded_groups = 1 << (groups - 1).bit_length()
    draw_tokens[rows,](token_ids, scores, maxima, sums, listed, settings, groups, padded_groups, num_warps=16)
    return token_ids


@triton.jit
def adjust_logits(
    scores: tl.tensor,
    maxima: tl.tensor,
    logits: tl.tensor,
    settings: tl.tensor,
    marks: tl.tensor,
    biases: tl.tensor,
    masks: tl.tensor,
    last_token_ids: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Grid: (rows, tiles of a row). Writes the scores, padded with -inf to whole groups, and each group's best."""
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * ADJUSTED_GROUPS + tl.arange(0, ADJUSTED_GROUPS)
    tokens = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    inside = tokens < VOCAB_SIZE
    settings += row * SETTINGS
    values = tl.load(logits + row * VOCAB_SIZE + tokens, inside, -INFINITY).to(tl.float32)

    table_row = tl.load(settings + TABLE_ROW).to(tl.int64)
    if table_row > 0:
        if tl.load(settings + BIASED) > 0:
            values += tl.load(biases + table_row * VOCAB_SIZE + tokens, inside, 0.0)
        own_marks = tl.load(marks + table_row * VOCAB_SIZE + tokens, inside, 0)
        back = tl.load(settings + DRAFTED).to(tl.int32)
        while back > 0:
            back -= 1
            own_marks += (tokens == tl.load(last_token_ids + row - back).to(tl.int32)).to(tl.int32) * IN_OUTPUT
        values = _penalised(values, own_marks, settings)

    mask_row = tl.load(settings + MASK_ROW).to(tl.int64)
    if mask_row > 0:
        bits = tl.load(masks + (mask_row - 1) * ((VOCAB_SIZE + 7) // 8) + tokens // 8, inside, 0).to(tl.int32)
        values = tl.where((bits >> (tokens % 8)) & 1 == 1, values, -INFINITY)

    values = tl.where(values == values, values, INFINITY)  # NaN wins, as in NumPy's argmax
    tl.store(scores + row * (GROUPS * GROUP) + tokens, values)
    tl.store(maxima + row * GROUPS + groups, tl.max(values, 1))


@triton.jit
def _penalised(values: tl.tensor, marks: tl.tensor, settings: tl.tensor) -> tl.tensor:
    repetition = tl.where(marks >= IN_PROMPT, tl.load(settings + REPETITION).to(tl.float32), 1.0)
    values = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
    frequency, presence = tl.load(settings + FREQUENCY).to(tl.float32), tl.load(settings + PRESENCE).to(tl.float32)
    values -= tl.where(marks >= IN_OUTPUT, (marks // IN_OUTPUT) * frequency + presence, 0.0)
    return tl.where(marks & (tl.load(settings + BANNING).to(tl.int32) * BANNED) != 0, -INFINITY, values)


@triton.jit
def draw_tokens(
    token_ids: tl.tensor,
    scores: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    listed: tl.tensor,
    settings: tl.tensor,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
) -> None:
    """Grid: (rows,). `sums` and `listed` are scratch space, with an entry for each group."""
    row = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, PADDED_GROUPS), tl.arange(0, GROUP)
    scores += row * (GROUPS * GROUP)
    settings += row * SETTINGS
    bests = tl.load(maxima + row * GROUPS + groups, groups < GROUPS, -INFINITY)
    peak, temperature = tl.max(bests, 0), tl.load(settings + TEMPERATURE).to(tl.float32)

    if (temperature == 0) | (tl.abs(peak) == INFINITY):
        group = tl.min(tl.where(bests == peak, groups, GROUPS), 0)
        member = tl.min(tl.where(tl.load(scores + group * GROUP + members) == peak, members, GROUP), 0)
    else:
        memory = scores, sums + row * GROUPS, listed + row * GROUPS
        least_weight = tl.load(settings + LEAST_WEIGHT).to(tl.float32)
        weighing = peak, 1 / temperature, least_weight  # what turns a score into a weight
        # A little below the score of the least weight, so that rounding here decides nothing.
        cut = tl.maximum(peak + temperature * (tl.log(least_weight) - 0.01), LOWEST)
        top_k, top_p = tl.load(settings + TOP_K), tl.load(settings + TOP_P)
        if top_k < GROUPS * GROUP:  # at an infinite temperature, each token weighs 1
            cut = _highest_cut(memory, bests, groups, (peak, 0.0, 0.0), cut, top_k)
        if top_p < 1:
            weights, _, _ = _weigh_groups(memory, bests, groups, weighing, cut)
            cut = _highest_cut(memory, bests, groups, weighing, cut, top_p * tl.sum(weights, 0))

        weights, _, _ = _weigh_groups(memory, bests, groups, weighing, cut)
        target = tl.load(settings + UNIFORM) * tl.sum(weights, 0)
        group = _first_past(weights, groups, target)
        target -= tl.sum(tl.where(groups < group, weights, 0.0), 0)
        own_weights = _weights_of(tl.load(scores + group * GROUP + members), weighing, cut)
        member = _first_past(own_weights.to(tl.float64), members, target)
    tl.store(token_ids + row, group * GROUP + member)


@triton.jit
def _highest_cut(
    memory: tl.tuple, bests: tl.tensor, groups: tl.tensor, weighing: tl.tuple, low: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """The highest score such that those from there up weigh `wanted`, or else `low`.

    Each bound moves on to a score that the row has, so ties pass together, and few rounds are needed.
    """
    high = weighing[0]
    while low < high:
        middle = low * 0.5 + high * 0.5
        middle = tl.where((low < middle) & (middle < high), middle, high)
        if tl.sum(_weights_of(bests, weighing, middle).to(tl.float64), 0) >= wanted:  # no need to read the others
            low = tl.min(tl.where(bests >= middle, bests, INFINITY), 0)
        else:
            weights, next_up, next_down = _weigh_groups(memory, bests, groups, weighing, middle)
            is_enough = tl.sum(weights, 0) >= wanted
            low, high = tl.where(is_enough, next_up, low), tl.where(is_enough, high, next_down)
    return low


@triton.jit
def _weigh_groups(
    memory: tl.tuple, bests: tl.tensor, groups: tl.tensor, weighing: tl.tuple, cut: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each group's weight from `cut` up, the lowest score that is kept, and the highest that isn't."""
    scores, sums, listed = memory
    reaches = bests >= cut
    places = tl.cumsum(reaches.to(tl.int32), 0)
    tl.store(listed + places - 1, groups, reaches)
    tl.debug_barrier()  # other threads read the list

    lowest_kept = tl.full((WEIGHED_GROUPS, GROUP), INFINITY, tl.float32)
    highest_dropped = -lowest_kept
    start, count = 0, tl.max(places, 0)
    while start < count:
        entries = start + tl.arange(0, WEIGHED_GROUPS)
        is_listed = entries < count
        some = tl.load(listed + entries, is_listed, 0)
        values = tl.load(scores + some[:, None] * GROUP + tl.arange(0, GROUP)[None, :], is_listed[:, None], -INFINITY)
        tl.store(sums + some, tl.sum(_weights_of(values, weighing, cut), 1), is_listed)
        lowest_kept = tl.minimum(lowest_kept, tl.where(values >= cut, values, INFINITY))
        highest_dropped = tl.maximum(highest_dropped, tl.where(values >= cut, -INFINITY, values))
        start += WEIGHED_GROUPS
    tl.debug_barrier()  # and the sums

    next_down = tl.maximum(tl.max(highest_dropped), tl.max(tl.where(reaches, -INFINITY, bests), 0))
    return tl.load(sums + groups, reaches, 0.0).to(tl.float64), tl.min(lowest_kept), next_down


@triton.jit
def _weights_of(values: tl.tensor, weighing: tl.tuple, cut: tl.tensor) -> tl.tensor:
    peak, inverse_temperature, least_weight = weighing
    weights = tl.exp((tl.maximum(values, cut) - peak) * inverse_temperature)
    return tl.where((values >= cut) & (weights >= least_weight), weights, 0.0)


@triton.jit
def _first_past(weights: tl.tensor, indices: tl.tensor, target: tl.tensor) -> tl.tensor:
    """Where the running sum passes `target`. However the sums round, that is an index with some weight."""
    last = tl.max(tl.where(weights > 0, indices, 0), 0)
    return tl.min(tl.where((tl.cumsum(weights, 0) > target) & (weights > 0), indices, last), 0)
