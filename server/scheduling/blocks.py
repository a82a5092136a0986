"""The KV cache's blocks: which are free, and which are about to be."""

from collections import deque
from dataclasses import dataclass, field


@dataclass(slots=True)
class _StepInFlight:
    owners: frozenset[int]
    released: list[int] = field(default_factory=list)


class BlockPool:
    """A block that a step in flight names becomes free only when that step ends."""

    def __init__(self, size: int) -> None:
        self.size = size
        # A stack, so that the same few blocks are reused and the rest of the cache never becomes resident.
        self._free = list(reversed(range(size)))
        self._steps: deque[_StepInFlight] = deque()

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def draining(self) -> int:
        return sum(len(step.released) for step in self._steps)

    def take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def release(self, owner: int, blocks: list[int]) -> None:
        for step in reversed(self._steps):
            if owner in step.owners:
                step.released += reversed(blocks)
                return
        self._free += reversed(blocks)

    def begin_step(self, owners: frozenset[int]) -> None:
        self._steps.append(_StepInFlight(owners))

    def end_oldest_step(self) -> None:
        self._free += self._steps.popleft().released
