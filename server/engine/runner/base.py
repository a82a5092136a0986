"""What runs a step's plan, and how a plan becomes tensors."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from headway.engine.runner.scoring import Scorings
from headway.sampling.sampler import Draw, Sample
from headway.scheduling.plan import Chunk, StepPlan
from headway_kernels.backend import AttentionMetadata

# By sequence id: one for the token after its last, and one for the token after each that is drafted.
Draws = dict[int, list[Draw]]
Samples = dict[int, list[Sample]]


class Results(NamedTuple):
    samples: Samples
    scores: list[tuple[int, list[Sample]]]  # of prompts' tokens, in their order, with the sequence's id


class Runner(Protocol):
    def submit(self, plan: StepPlan, draws: Draws, scorings: Scorings, between_layers: Callable[[], None]) -> None:
        """Start a step. `draws` has an entry for each chunk that samples, in the plan's order.

        A runner that computes the step right here calls `between_layers`. If that raises, there is nothing to collect.
        """

    def collect(self) -> Results:
        """Wait for the oldest step that wasn't collected yet."""

    def reset(self) -> None:
        """Forget the steps that weren't collected."""


def make_batch(chunks: Sequence[Chunk], block_size: int) -> AttentionMetadata:
    positions: list[int] = []
    slots: list[int] = []
    row_starts = [0]
    tables = np.zeros((len(chunks), max(len(chunk.blocks) for chunk in chunks)), np.int64)
    for chunk, table in zip(chunks, tables, strict=True):
        span = range(chunk.start, chunk.end)
        positions += span
        slots += (chunk.blocks[position // block_size] * block_size + position % block_size for position in span)
        row_starts.append(len(positions))
        table[: len(chunk.blocks)] = chunk.blocks
    return AttentionMetadata(
        integers(positions), integers(slots), integers(row_starts), torch.from_numpy(tables), block_size
    )


def sampled_rows(chunks: Sequence[Chunk]) -> Tensor:
    rows: list[int] = []
    for chunk, end in zip(chunks, itertools.accumulate(len(chunk.token_ids) for chunk in chunks), strict=True):
        if chunk.samples:
            rows += range(end - 1 - chunk.drafted, end)
    return integers(rows)


def by_sequence(samples: Iterable[Sample], draws: Draws) -> Samples:
    """From the order of the rows."""
    rest = iter(samples)
    return {sequence_id: list(itertools.islice(rest, len(own))) for sequence_id, own in draws.items()}


def integers(values: list[int]) -> Tensor:
    return torch.from_numpy(np.array(values, np.int64))
