"""Queues a long step on a GPU in pieces of a few layers, so that the rest can be dropped for more urgent work."""

import itertools
from collections.abc import Callable

from headway_kernels.gpu import Gpu

PIECE_S = 0.0025  # long enough for the host to plan a step or queue a piece meanwhile


class PieceQueue:
    """Keeps at most two pieces on the device: the one that runs, and the next. What is queued can't be taken back."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._wait_for_latest: Callable[[], None] = lambda: None

    def pace(self, step_s: float, parts: int, between_pieces: Callable[[], None]) -> Callable[[], None]:
        """Returns the function to call before queuing each of a step's `parts`, which take about equally long.

        It calls `between_pieces` when all earlier steps have ended, and the device has only one piece left.
        """
        pieces = max(1, min(parts, round(step_s / PIECE_S)))
        firsts, numbers = {parts * piece // pieces for piece in range(1, pieces)}, itertools.count()

        def before_part() -> None:
            if next(numbers) in firsts:
                self.end_piece()
                between_pieces()

        return before_part

    def end_piece(self) -> None:
        """Waits until the device has begun the piece that was queued last."""
        wait_for_previous, self._wait_for_latest = self._wait_for_latest, self._gpu.mark()
        wait_for_previous()
