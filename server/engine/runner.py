"""Turns a step's plan into tensors, runs the model on them and samples."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from headway.engine.models.llama import Llama
from headway.sampling.sampler import Draw, Sample, sample
from headway.scheduling.plan import StepPlan
from headway.scheduling.sequence import PLACEHOLDER
from headway_kernels.backend import Batch


class Runner:
    """Steps are collected in the order of their submission. On the CPU, `submit` does all the work."""

    def __init__(self, model: Llama, caches: list[Tensor], block_size: int) -> None:
        self._model = model
        self._caches = caches
        self._block_size = block_size
        self._latest: dict[int, Sample] = {}
        self._uncollected: deque[dict[int, Sample]] = deque()

    @torch.inference_mode()
    def submit(self, plan: StepPlan, draws: dict[int, Draw]) -> None:
        """`draws` has an entry for each chunk that samples, in the plan's order."""
        token_ids: list[int] = []
        sampled_rows = []
        for chunk in plan:
            token_ids += self._filled(chunk.sequence_id, chunk.token_ids)
            if chunk.samples:
                sampled_rows.append(len(token_ids) - 1)
        batch = make_batch(plan, self._block_size)
        logits = self._model.forward(_integers(token_ids), batch, self._caches, _integers(sampled_rows))
        self._latest = {
            sequence_id: sample(row, replace(draw, token_ids=self._filled(sequence_id, draw.token_ids)))
            for (sequence_id, draw), row in zip(draws.items(), logits.numpy(), strict=True)
        }
        self._uncollected.append(self._latest)

    def collect(self) -> dict[int, Sample]:
        return self._uncollected.popleft()

    def reset(self) -> None:
        self._uncollected.clear()

    def _filled(self, sequence_id: int, token_ids: Sequence[int]) -> Sequence[int]:
        if token_ids[-1] != PLACEHOLDER:
            return token_ids
        return [*token_ids[:-1], self._latest[sequence_id].token_id]


def make_batch(plan: StepPlan, block_size: int) -> Batch:
    positions: list[int] = []
    slots: list[int] = []
    row_starts = [0]
    tables = np.zeros((len(plan), max(len(chunk.blocks) for chunk in plan)), np.int64)
    for chunk, table in zip(plan, tables, strict=True):
        span = range(chunk.start, chunk.end)
        positions += span
        slots += (chunk.blocks[position // block_size] * block_size + position % block_size for position in span)
        row_starts.append(len(positions))
        table[: len(chunk.blocks)] = chunk.blocks
    return Batch(_integers(positions), _integers(slots), _integers(row_starts), torch.from_numpy(tables), block_size)


def _integers(values: list[int]) -> Tensor:
    return torch.from_numpy(np.array(values, np.int64))
