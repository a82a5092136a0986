"""A sorted collection. Every operation is logarithmic, so a long backlog doesn't slow a step."""

from collections.abc import Iterator
from typing import Generic, TypeVar

from sortedcontainers import SortedList

Item = TypeVar("Item")
Place = tuple[float, ...]


class SortedQueue(Generic[Item]):
    """An item keeps the place that it was put in, however it changes later. No two items may have the same place."""

    def __init__(self) -> None:
        self.places: dict[Item, Place] = {}
        self._entries: SortedList[tuple[Place, Item]] = SortedList()

    def __len__(self) -> int:
        return len(self.places)

    def __iter__(self) -> Iterator[Item]:
        return (item for _, item in self._entries)

    def __reversed__(self) -> Iterator[Item]:
        return (item for _, item in reversed(self._entries))

    def put(self, item: Item, place: Place) -> None:
        self.discard(item)
        self.places[item] = place
        self._entries.add((place, item))

    def discard(self, item: Item) -> None:
        if item in self.places:
            self._entries.remove((self.places.pop(item), item))

    def first(self) -> Item:
        return self._entries[0][1]

    def last(self) -> Item:
        return self._entries[-1][1]

    def first_due(self, now_s: float) -> Item | None:
        """For places that begin with a time."""
        return self.first() if self.places and self._entries[0][0][0] <= now_s else None
