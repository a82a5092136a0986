"""A queue that is sorted by a key. Every operation is logarithmic, so a long backlog doesn't slow a step."""

from collections.abc import Iterator
from typing import Generic, TypeVar

from sortedcontainers import SortedList

Item = TypeVar("Item")
Place = tuple[float, ...]


class SortedQueue(Generic[Item]):
    """Items in the order of their places, which must all differ. An item keeps its place until it is `put` again."""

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

    def last_before(self, place: Place) -> Item | None:
        index = self._entries.bisect_left((place,))  # type: ignore[arg-type]  # it sorts before any item there
        return self._entries[index - 1][1] if index else None

    def first_due(self, now_s: float) -> Item | None:
        """The first item, if its time has come. Use it where places begin with a time."""
        return self.first() if self.places and self._entries[0][0][0] <= now_s else None
