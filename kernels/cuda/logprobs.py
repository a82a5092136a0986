"""A token's logprob and rank, and its row's likeliest tokens. None depends on the other rows or their number."""

import torch
import triton
import triton.language as tl
from torch import Tensor

GROUP = tl.constexpr(128)  # neighbouring tokens
GROUPS_AT_ONCE = tl.constexpr(64)
INFINITY = tl.constexpr(float("inf"))
LOW_BITS, NO_KEY = tl.constexpr(2**31 - 1), tl.constexpr(-(2**63))


def score_table(logits: Tensor, token_ids: Tensor, alternatives: int) -> Tensor:
    """For each row, in float64: its token, that one's logprob and rank, the likeliest tokens, and their logprobs."""
    rows, vocab_size = logits.shape
    alternatives = min(alternatives, vocab_size)
    groups = max(1 << (-(-vocab_size // GROUP.value) - 1).bit_length(), GROUPS_AT_ONCE.value)
    table, best_keys = (
        logits.new_empty(rows, 3 + 2 * alternatives, dtype=torch.float64),
        token_ids.new_empty(rows, groups),
    )
    inputs = logits.contiguous(), token_ids.contiguous(), alternatives
    score_rows[rows,](table, best_keys, *inputs, vocab_size, groups, num_warps=16)
    return table


@triton.jit(do_not_specialize=["alternatives"])
def score_rows(
    table: tl.tensor,
    best_keys: tl.tensor,
    logits: tl.tensor,
    token_ids: tl.tensor,
    alternatives: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
) -> None:
    """Grid: (rows,). `best_keys` is scratch space, with an entry for each group."""
    row = tl.program_id(0).to(tl.int64)
    table += row * (3 + 2 * alternatives)
    best_keys += row * PADDED_GROUPS
    logits += row * VOCAB_SIZE
    token_id = tl.load(token_ids + row)
    own = tl.load(logits + token_id).to(tl.float32)
    groups, members = tl.arange(0, PADDED_GROUPS), tl.arange(0, GROUP)
    strip = tl.arange(0, GROUPS_AT_ONCE)[:, None] * GROUP + members[None, :]

    likelier = tl.full(strip.shape, 0, tl.int32)
    for start in range(0, VOCAB_SIZE, GROUPS_AT_ONCE * GROUP):
        values, keys = _load_with_keys(logits, start + strip, VOCAB_SIZE)
        likelier += (values > own).to(tl.int32)
        tl.store(best_keys + start // GROUP + tl.arange(0, GROUPS_AT_ONCE), tl.max(keys, 1))
    tl.debug_barrier()  # other threads read the keys
    bests = tl.load(best_keys + groups, groups * GROUP < VOCAB_SIZE, NO_KEY)
    peak = tl.load(logits + _token_of(tl.max(bests, 0))).to(tl.float32)

    totals = tl.full(strip.shape, 0.0, tl.float32)
    for start in range(0, VOCAB_SIZE, GROUPS_AT_ONCE * GROUP):
        totals += tl.exp(tl.load(logits + start + strip, start + strip < VOCAB_SIZE, -INFINITY).to(tl.float32) - peak)
    log_total = tl.log(tl.sum(totals))
    tl.store(table, token_id)
    tl.store(table + 1, own - peak - log_total)
    tl.store(table + 2, tl.sum(likelier) + 1)

    place = 0
    while place < alternatives:  # take the best of all groups, and put the next of its group in its place
        best = tl.max(bests, 0)
        likeliest = _token_of(best)
        tl.store(table + 3 + place, likeliest)
        tl.store(table + 3 + alternatives + place, tl.load(logits + likeliest).to(tl.float32) - peak - log_total)
        _, own_keys = _load_with_keys(logits, likeliest // GROUP * GROUP + members, VOCAB_SIZE)
        bests = tl.where(bests == best, tl.max(tl.where(own_keys < best, own_keys, NO_KEY), 0), bests)
        place += 1


@triton.jit
def _load_with_keys(logits: tl.tensor, tokens: tl.tensor, VOCAB_SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The tokens' logits, and integers in the same order. Of equal logits, the first token has the highest key."""
    values = tl.load(logits + tokens, tokens < VOCAB_SIZE, -INFINITY).to(tl.float32)
    bits = values.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & LOW_BITS), bits)
    return values, tl.where(tokens < VOCAB_SIZE, (ordered.to(tl.int64) << 32) + (~tokens & LOW_BITS), NO_KEY)


@triton.jit
def _token_of(key: tl.tensor) -> tl.tensor:
    return (~key & LOW_BITS).to(tl.int32)
