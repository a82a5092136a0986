"""An engine process's heartbeat and current work, in shared memory. A message could be lost with the process."""

import array
import mmap
import os
import tempfile
from collections.abc import Sequence
from typing import BinaryIO

MAX_IDS = 4096
PULSE, EXPECTED_MS, STEPPING = range(3)  # places, counted in integers; a list of ids begins with its length
COMPILING = STEPPING + 1 + MAX_IDS
SIZE_BYTES = 8 * (COMPILING + 1 + MAX_IDS)


def new_shared_file() -> BinaryIO:
    """A file for a heartbeat. It has no name, so nothing is left to clean up."""
    file = os.fdopen(os.memfd_create("headway"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()  # noqa: SIM115
    file.truncate(SIZE_BYTES)
    return file


class SharedHeartbeat:
    def __init__(self, descriptor: int = -1) -> None:
        """Without the descriptor of a shared file, nobody else can read it."""
        self._cells = memoryview(mmap.mmap(descriptor, SIZE_BYTES)).cast("q")

    @property
    def pulse(self) -> int:
        """A count that rises as long as the engine makes progress."""
        return self._cells[PULSE]

    @property
    def expected_s(self) -> float:
        """How long the work in hand should take."""
        return self._cells[EXPECTED_MS] / 1000

    @property
    def at_work(self) -> frozenset[int]:
        """The ids of the sequences that are being worked on."""
        lists = (self._cells[start + 1 : start + 1 + self._cells[start]] for start in (STEPPING, COMPILING))
        return frozenset(sequence_id for ids in lists for sequence_id in ids)

    def beat(self) -> None:
        self._cells[PULSE] += 1

    def note_work(self, sequence_ids: Sequence[int], expected_s: float = 0) -> None:
        self._write(STEPPING, sequence_ids[:MAX_IDS])
        self._cells[EXPECTED_MS] = round(1000 * expected_s)
        self.beat()

    def note_compiling(self, sequence_ids: Sequence[int]) -> None:
        """Notes the sequences whose grammars are being compiled, on threads beside the steps."""
        self._write(COMPILING, sequence_ids[:MAX_IDS])

    def _write(self, start: int, ids: Sequence[int]) -> None:
        self._cells[start + 1 : start + 1 + len(ids)] = array.array("q", ids)
        self._cells[start] = len(ids)
