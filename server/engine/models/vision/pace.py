"""How a tower's work is cut into pieces of a few milliseconds, between which other requests can run."""

import math
from collections.abc import Generator, Iterator
from typing import NamedTuple, TypeVar

import torch

Result = TypeVar("Result")
Paced = Generator[None, None, Result]  # work that yields after each piece, and then returns its result

ROWS_PER_THREAD = 48
MAX_CPU_ROWS = 192  # the sums and copies between kernels have one thread, however many the kernels have
CPU_PIECE_WEIGHTS = 2_700_000
ATTENTION_COST = 3  # in products with weights, of a number of a key and one of a value, for one query


class Pace(NamedTuple):
    """A piece is a product of so many `rows` with so many `weights`, or as much work of another kind.

    Pieces go by work and not by the clock, so an image is always cut in the same way, and gets the same bits.
    """

    rows: int
    weights: int
    head_by_head: bool = True  # a CPU's attention is twice as quick when each head's keys lie together

    def stripes(self, count: int) -> Iterator[slice]:
        """So many rows, in runs that each go through a layer at once."""
        return (slice(run.start, run.stop) for run in _runs(count, self.rows))

    def parts(self, outputs: int, inputs: int) -> Iterator[slice]:
        """A matrix's outputs, in runs that each take one piece. Fewer rows instead would wait for memory."""
        return (slice(run.start, run.stop) for run in _runs(outputs, self.weights // inputs, multiple=64))

    def queries(self, patches: int, width: int) -> Iterator[range]:
        """Runs of queries that each take one piece, for heads of this total width."""
        return _runs(patches, self.rows * self.weights // (ATTENTION_COST * patches * width), multiple=32)


GPU_PACE = Pace(rows=8192, weights=1 << 25, head_by_head=False)


def choose_pace(device: torch.device, threads: int) -> Pace:
    return Pace(min(ROWS_PER_THREAD * threads, MAX_CPU_ROWS), CPU_PIECE_WEIGHTS) if device.type == "cpu" else GPU_PACE


def _runs(count: int, most: int, multiple: int = 1) -> Iterator[range]:
    """As few runs as will do, of about the same length. That is a `multiple`, even if `most` is less."""
    runs = math.ceil(count / (max(most // multiple, 1) * multiple))
    length = math.ceil(count / (runs * multiple)) * multiple
    return (range(start, min(start + length, count)) for start in range(0, count, length))
