"""Copies KV blocks between the device and swap: in line with the steps, or on a stream of their own.

Both copiers take the cache as `pages`, of the shape [planes, blocks, words]. A block has a page in each plane.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headway.scheduling.plan import Transfer
from headway_kernels.gpu import Gpu

SLAB_BYTES = 256 << 20  # torch rounds a pinned allocation up to a power of two, so swap is taken in such pieces
STAGING_PARTS = 8  # one is filled while others are emptied


class HostBlocks:
    """Swap's memory. A block's pages lie together there."""

    def __init__(self, count: int, shape: torch.Size, gpu: Gpu | None) -> None:
        block_bytes = shape.numel() * torch.int64.itemsize
        self._in_a_slab = max(1, SLAB_BYTES // block_bytes)
        self._slabs = []
        for first in range(0, count, self._in_a_slab):
            size = min(self._in_a_slab, count - first) * block_bytes
            slab = gpu.allocate_on_host(size) if gpu else torch.empty(size, dtype=torch.uint8)
            self._slabs.append(slab.view(torch.int64).view(-1, *shape))

    def __getitem__(self, number: int) -> Tensor:
        return self._slabs[number // self._in_a_slab][number % self._in_a_slab]

    def runs(self, numbers: list[int]) -> list[Tensor]:
        """These blocks in this order, with neighbours joined into one tensor."""
        runs, start = [], 0
        for end, (number, following) in enumerate(itertools.pairwise([*numbers, -1]), start=1):
            if following != number + 1 or following % self._in_a_slab == 0:
                slab, first = divmod(numbers[start], self._in_a_slab)
                runs.append(self._slabs[slab][first : first + end - start])
                start = end
        return runs


class Copier:
    """Copies block by block. On a GPU, that is in the compute stream."""

    def __init__(self, pages: Tensor, host: HostBlocks) -> None:
        self._rows = pages.flatten(0, 1)
        self._rows_of = torch.arange(len(self._rows), device=pages.device).view(len(pages), -1).T.contiguous()
        self._host = host

    @torch.inference_mode()
    def copy(self, transfers: Sequence[Transfer]) -> None:
        # By index: torch would split a strided copy into a launch for every 2 GiB of cache that it spans.
        for transfer in transfers:
            rows, host_block = self._rows_of[transfer.block], self._host[transfer.host_block]
            if transfer.to_host:
                host_block.copy_(self._rows.index_select(0, rows), non_blocking=True)
            else:
                self._rows.index_copy_(0, rows, host_block.to(rows.device, non_blocking=True))


@dataclass(slots=True)
class StagingPart:
    blocks: Tensor
    emptied: Any  # an event, after which it may be filled again


class StreamCopier:
    """Copies batches of blocks through a staging buffer on the device, so that steps run beside the slow part.

    Only the compute stream touches the cache, and only the copy stream touches swap. So each sees its blocks' reads
    and writes in the plans' order, whether or not a step follows. They meet only in the staging buffer, and hand each
    part of it over with an event. The copy stream allocates nothing.
    """

    def __init__(self, pages: Tensor, host: HostBlocks, gpu: Gpu, staging_blocks: int) -> None:
        planes, stride, words = pages.shape
        self._rows = pages.flatten(0, 1)
        self._first_rows = np.arange(planes) * stride
        self._host = host
        self._upload = gpu.upload
        self._compute_stream, self._copy_stream = gpu.open_streams()
        staging = pages.new_empty(staging_blocks, planes, words)
        self._copy_stream.keep(staging)
        allocated = self._compute_stream.record()  # work that is still queued there may have had this memory
        self._batch_blocks = max(1, staging_blocks // STAGING_PARTS)
        parts = staging.split(self._batch_blocks)[: staging_blocks // self._batch_blocks]
        self._parts = deque(StagingPart(blocks, allocated) for blocks in parts)

    @torch.inference_mode()
    def copy(self, transfers: Sequence[Transfer]) -> None:
        batches = list(_batches(transfers, self._batch_blocks))
        blocks = np.array([transfer.block for batch in batches for transfer in batch])
        all_rows = self._upload(torch.from_numpy(blocks[:, None] + self._first_rows))
        for batch, rows in zip(batches, all_rows.split([len(batch) for batch in batches]), strict=True):
            part = self._parts[0]
            self._parts.rotate(-1)
            staged, on_host = part.blocks[: len(batch)], self._host.runs([each.host_block for each in batch])
            move = self._move_out if batch[0].to_host else self._move_in
            part.emptied = move(rows.flatten(), staged, on_host, part.emptied)

    def _move_out(self, rows: Tensor, staged: Tensor, on_host: list[Tensor], emptied: Any) -> Any:
        compute, copy = self._compute_stream, self._copy_stream
        compute.wait(emptied)
        compute.run(partial(torch.index_select, self._rows, 0, rows, out=staged.flatten(0, 1)))
        copy.wait(compute.record())
        copy.run(partial(_copy_each, on_host, _cut_like(on_host, staged)))
        return copy.record()

    def _move_in(self, rows: Tensor, staged: Tensor, on_host: list[Tensor], emptied: Any) -> Any:
        compute, copy = self._compute_stream, self._copy_stream
        copy.wait(emptied)
        copy.run(partial(_copy_each, _cut_like(on_host, staged), on_host))
        compute.wait(copy.record())
        compute.run(partial(self._rows.index_copy_, 0, rows, staged.flatten(0, 1)))
        return compute.record()


def _batches(transfers: Sequence[Transfer], size: int) -> Iterator[list[Transfer]]:
    """Groups that have the same effect. In each, all go one way, to different blocks, in the host's order."""
    for to_host, same_way in itertools.groupby(transfers, key=attrgetter("to_host")):
        last_to_each = {each.host_block if to_host else each.block: each for each in same_way}
        in_order = sorted(last_to_each.values(), key=attrgetter("host_block"))
        yield from (in_order[first : first + size] for first in range(0, len(in_order), size))


def _cut_like(runs: list[Tensor], staged: Tensor) -> Sequence[Tensor]:
    return staged.split_with_sizes([run.shape[0] for run in runs])


def _copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking=True)
