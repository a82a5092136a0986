"""Chooses a batch's tokens with plain torch operations, and skips those that no row needs."""

import math

import numpy as np
import torch
from torch import Tensor

from headway.sampling.batched import Columns, SamplingTensors
from headway.sampling.sequence import RowSettings
from headway.sampling.token_table import BANNED, IN_OUTPUT, IN_PROMPT

SORT_BEYOND = 1024  # so many of the best tokens are selected; for more, the whole vocabulary is sorted


def choose_tokens(logits: Tensor, tensors: SamplingTensors, on_host: Columns) -> Tensor:
    """A `ChooseTokens`."""
    uses_table, is_guided, is_random = on_host.table_row.any(), on_host.mask_row.any(), on_host.temperature.any()
    if not (uses_table or is_guided or is_random):
        return logits.argmax(dim=1)
    scores = logits.to(torch.float32, copy=True)
    columns = RowSettings(*tensors.settings.float().split(1, dim=1))
    if uses_table:
        scores = _adjusted(scores, tensors, columns, on_host)
    if is_guided:
        _apply_grammars(scores, tensors.masks, columns.mask_row)
    return _draw(scores, tensors.settings, columns, on_host)[:, 0] if is_random else scores.argmax(dim=1)


def _adjusted(scores: Tensor, tensors: SamplingTensors, columns: RowSettings[Tensor], on_host: Columns) -> Tensor:
    """The scores with biases, penalties and bans."""
    rows = columns.table_row[:, 0].long()
    if on_host.biased.any():
        scores += tensors.biases.index_select(0, rows)
    marks = tensors.marks.index_select(0, rows)
    if longest_draft := int(on_host.drafted.max()):
        back = torch.arange(longest_draft, device=marks.device)
        draft_rows = torch.arange(len(marks), device=marks.device)[:, None] - back
        amounts = (back < columns.drafted).int() * IN_OUTPUT
        marks.scatter_add_(1, tensors.last_token_ids[draft_rows.clamp(min=0)], amounts)
    if (on_host.repetition_penalty != 1).any():
        penalty = columns.repetition_penalty
        scores = torch.where(marks >= IN_PROMPT, torch.where(scores > 0, scores / penalty, scores * penalty), scores)
    if on_host.frequency_penalty.any() or on_host.presence_penalty.any():
        in_output = marks // IN_OUTPUT
        scores -= in_output * columns.frequency_penalty + (in_output > 0) * columns.presence_penalty
    if on_host.banning.any():
        scores.masked_fill_(marks & (columns.banning.int() * BANNED) > 0, -math.inf)
    return scores


def _apply_grammars(scores: Tensor, masks: Tensor, mask_rows: Tensor) -> None:
    shifts = torch.arange(8, dtype=torch.uint8, device=masks.device)
    is_forbidden = (masks[:, :, None] >> shifts & 1 == 0).flatten(1)[:, : scores.shape[1]]
    own = is_forbidden.index_select(0, (mask_rows[:, 0].long() - 1).clamp(min=0))
    scores.masked_fill_(own & (mask_rows > 0), -math.inf)


def _draw(scores: Tensor, settings: Tensor, columns: RowSettings[Tensor], on_host: Columns) -> Tensor:
    peak, best = scores.max(dim=1, keepdim=True)
    weights = (scores - peak).div_(columns.temperature).exp_()
    weights *= weights >= columns.least_weight
    is_cut = (on_host.temperature > 0) & ((on_host.top_k < scores.shape[1]) | (on_host.top_p < 1))
    if is_cut.any():
        depth = min(np.max(on_host.top_k, where=is_cut, initial=1), scores.shape[1])
        cut = _lowest_kept(scores, weights, int(depth), columns, _exact(settings, "top_p"))
        if not is_cut.all():
            cut.masked_fill_((columns.top_k >= scores.shape[1]) & (_exact(settings, "top_p") == 1), -math.inf)
        weights *= scores >= cut
    totals = weights.cumsum(dim=1, dtype=torch.float64)
    target = totals[:, -1:] * _exact(settings, "uniform")
    drawn = torch.searchsorted(totals, target, right=True).clamp_(max=scores.shape[1] - 1)
    # In a greedy or broken row, every weight is 0 or NaN. And a parallel sum may step up at a weight of 0, by rounding.
    return torch.where(weights.gather(1, drawn) > 0, drawn, best)


def _lowest_kept(scores: Tensor, weights: Tensor, depth: int, columns: RowSettings[Tensor], top_p: Tensor) -> Tensor:
    """The score at which top-k and top-p cut each row, which must be among its best `depth`."""
    descending = (scores.topk(depth) if depth <= SORT_BEYOND else scores.sort(descending=True)).values
    kth = columns.top_k.clamp(max=descending.shape[1]).long() - 1
    total = (weights * (scores >= descending.gather(1, kth))).sum(dim=1, keepdim=True, dtype=torch.float64)
    totals = (descending - descending[:, :1]).div_(columns.temperature).exp_().cumsum(dim=1, dtype=torch.float64)
    return descending.gather(1, torch.searchsorted(totals, total * top_p).clamp_(max=kth))


def _exact(settings: Tensor, name: str) -> Tensor:
    """A column that float32 would round too much."""
    return settings.narrow(1, RowSettings._fields.index(name), 1)
