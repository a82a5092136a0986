"""Computes prompt logprobs: those of a prompt's own tokens."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from headway.sampling.sampler import Sample
from headway.scheduling.plan import Chunk

ROWS_AT_ONCE = 64  # the logits of a whole step would take gigabytes


@dataclass(frozen=True, slots=True)
class Scoring:
    """A part of a chunk, whose tokens are each followed by one of `token_ids`."""

    start: int
    token_ids: Sequence[int]
    alternatives: int


Scorings = dict[int, Scoring]  # by sequence id


def scored_rows(chunks: Sequence[Chunk], scorings: Scorings) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Sequence ids, each with a few of the step's rows, and a column of the tokens that follow those."""
    first_rows = itertools.accumulate((len(chunk.token_ids) for chunk in chunks), initial=0)
    for chunk, first_row in zip(chunks, first_rows, strict=False):
        if scoring := scorings.get(chunk.sequence_id):
            rows = torch.arange(len(scoring.token_ids)) + (first_row + scoring.start - chunk.start)
            token_ids = torch.tensor(scoring.token_ids)[:, None]
            for some in zip(rows.split(ROWS_AT_ONCE), token_ids.split(ROWS_AT_ONCE), strict=True):
                yield chunk.sequence_id, *some


def read_scores(table: Tensor) -> list[Sample]:
    samples = []
    for token_id, logprob, rank, *top in table.tolist():
        pairs = zip(map(int, top[: len(top) // 2]), top[len(top) // 2 :], strict=True)
        samples.append(Sample(int(token_id), logprob, tuple(pairs), int(rank)))
    return samples


def score_table(logits: Tensor, token_ids: Tensor, alternatives: int) -> Tensor:
    """One tensor for `read_scores`, so that it takes one download. Nothing here waits for the device."""
    logprobs = logits.log_softmax(dim=1, dtype=torch.float32)
    own, top = logprobs.gather(1, token_ids), logprobs.topk(min(alternatives, logprobs.shape[1]))
    ranks = (logprobs > own).sum(dim=1, keepdim=True, dtype=torch.int32) + 1
    return torch.cat([column.double() for column in (token_ids, own, ranks, top.indices, top.values)], dim=1)
