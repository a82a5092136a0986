"""Samples all of a step's rows on their device, by the rules of sampler.py.

The number of operations doesn't depend on the number of rows, and none of them waits for the device.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from headway.sampling.params import GREEDY_BELOW, bias_arrays, is_greedy
from headway.sampling.sampler import LARGEST, NEGLIGIBLE, Draw, Sample, clamped_repetition_penalty, uniform


class BatchSampler:
    def __init__(self, upload: Callable[[Tensor], Tensor]) -> None:
        self._upload = upload

    def sample(self, logits: Tensor, draws: Sequence[Draw], last_token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the tokens, and one table of everything that `read_samples` needs on the host.

        `last_token_ids` stand in for the ends of the histories, which the host may not know yet.
        """
        scores = logits.to(torch.float32, copy=True)
        if any(draw.params.logit_bias for draw in draws):
            self._add_bias(scores, draws)
        if any(draw.history for draw in draws):
            scores = self._penalised(scores, draws, last_token_ids)
        if any(draw.banned for draw in draws):
            scores.view(-1).index_fill_(0, self._cells([list(draw.banned) for draw in draws], scores), -math.inf)
        if any(draw.allowed for draw in draws):
            self._apply_grammars(scores, draws)
        token_ids = scores.argmax(dim=1, keepdim=True)
        greedy = [is_greedy(draw.params) for draw in draws]
        if not all(greedy):
            token_ids = torch.where(self._column(greedy, bool), token_ids, self._draw(scores, draws))

        columns = [token_ids]
        if counts := [draw.params.logprobs for draw in draws if draw.params.logprobs is not None]:
            logprobs = logits.log_softmax(dim=1, dtype=torch.float32)
            top = logprobs.topk(min(max(counts), logprobs.shape[1]))
            columns += [logprobs.gather(1, token_ids), top.indices, top.values]
        return token_ids[:, 0], torch.cat([column.double() for column in columns], dim=1)

    def _add_bias(self, scores: Tensor, draws: Sequence[Draw]) -> None:
        token_ids, biases = zip(*(bias_arrays(draw.params) for draw in draws), strict=True)
        scores.view(-1).index_add_(0, self._cells(token_ids, scores), self._column(np.concatenate(biases))[:, 0])

    def _apply_grammars(self, scores: Tensor, draws: Sequence[Draw]) -> None:
        masks = {row: np.frombuffer(draw.allowed, np.uint8) for row, draw in enumerate(draws) if draw.allowed}
        rows, packed = self._column(list(masks), np.int64)[:, 0], np.stack(list(masks.values()))
        bits = self._upload(torch.from_numpy(packed))[:, :, None] & self._column([1 << n for n in range(8)], np.uint8).T
        scores[rows] = scores[rows].masked_fill(bits.flatten(1)[:, : scores.shape[1]] == 0, -math.inf)

    def _penalised(self, scores: Tensor, draws: Sequence[Draw], last_token_ids: Tensor) -> Tensor:
        def counts_from(starts: list[int]) -> Tensor:
            spans = list(zip(draws, starts, strict=True))
            cells = self._cells([draw.history[start:-1] for draw, start in spans], scores)
            counts = torch.zeros_like(scores)
            counts.view(-1).index_add_(0, cells, scores.new_ones(cells.shape))
            last_counts = self._column([len(draw.history) > start for draw, start in spans])
            return counts.scatter_add_(1, last_token_ids[:, None], last_counts)

        penalty = self._column([clamped_repetition_penalty(draw.params) for draw in draws])
        penalty = torch.where(counts_from([0] * len(draws)) > 0, penalty, 1)
        scores = torch.where(scores > 0, scores / penalty, scores * penalty)
        generated = counts_from([draw.prompt_length for draw in draws])
        scores -= generated * self._column([draw.params.frequency_penalty for draw in draws])
        return scores - (generated > 0) * self._column([draw.params.presence_penalty for draw in draws])

    def _draw(self, scores: Tensor, draws: Sequence[Draw]) -> Tensor:
        every = [draw.params for draw in draws]
        vocab_size = scores.shape[1]
        peak = scores.amax(dim=1, keepdim=True)
        temperature = self._column([min(max(params.temperature, GREEDY_BELOW), LARGEST) for params in every])
        floor = self._column([max(params.min_p, NEGLIGIBLE) for params in every])

        def weights_of(values: Tensor) -> Tensor:
            weights = ((values - peak) / temperature).exp()
            return torch.where(weights >= floor, weights, 0)

        weights = weights_of(scores)
        top_k = [params.top_k if 0 < params.top_k < vocab_size else vocab_size for params in every]
        if min(top_k) < vocab_size or any(params.top_p < 1 for params in every):
            descending = scores.sort(dim=1, descending=True).values
            kth = descending.gather(1, self._column(top_k, np.int64) - 1)
            totals = torch.where(descending >= kth, weights_of(descending), 0).cumsum(dim=1, dtype=torch.float64)
            wanted = totals[:, -1:] * self._column([params.top_p for params in every], np.float64)
            last_kept = descending.gather(1, _first_true(totals >= wanted))
            weights = torch.where(scores >= torch.maximum(kth, last_kept), weights, 0)

        totals = weights.cumsum(dim=1, dtype=torch.float64)
        target = totals[:, -1:] * self._column([uniform(draw.seed, draw.position) for draw in draws], np.float64)
        # A parallel sum may step up at a weight of 0, by rounding.
        return _first_true((totals > target) & (weights > 0))

    def _column(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> Tensor:
        return self._upload(torch.from_numpy(np.array(values, dtype)[:, None]))

    def _cells(self, token_ids_by_row: Sequence[ArrayLike], scores: Tensor) -> Tensor:
        """Indices into the flattened scores."""
        rows = [np.array(token_ids, np.int64) + row * scores.shape[1] for row, token_ids in enumerate(token_ids_by_row)]
        return self._upload(torch.from_numpy(np.concatenate(rows)))


def read_samples(table: Tensor, draws: Sequence[Draw]) -> list[Sample]:
    samples = []
    for (token_id, *logprobs), draw in zip(table.tolist(), draws, strict=True):
        if draw.params.logprobs is None:
            samples.append(Sample(int(token_id)))
        else:
            chosen, *top = logprobs
            pairs = zip(map(int, top[: len(top) // 2]), top[len(top) // 2 :], strict=True)
            samples.append(Sample(int(token_id), chosen, tuple(pairs)[: draw.params.logprobs]))
    return samples


def _first_true(mask: Tensor) -> Tensor:
    """0 for a row with none, so that even NaN logits give a valid token."""
    return mask.view(torch.uint8).argmax(dim=1, keepdim=True)
