"""Amounts by priority, and their running totals."""

import bisect


class Tally:
    """Plain lists: clients may use thousands of priorities, and summing a slice is far quicker than any loop."""

    def __init__(self) -> None:
        self._priorities: list[int] = []
        self._amounts: list[int] = []

    def add(self, priority: int, amount: int) -> None:
        at = bisect.bisect_left(self._priorities, priority)
        if self._priorities[at : at + 1] != [priority]:
            self._priorities.insert(at, priority)
            self._amounts.insert(at, 0)
        self._amounts[at] += amount
        if not self._amounts[at]:
            del self._priorities[at], self._amounts[at]

    def up_to(self, priority: int) -> int:
        """The total of that priority and the better ones."""
        return sum(self._amounts[: bisect.bisect_right(self._priorities, priority)])
