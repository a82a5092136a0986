"""Finds stop strings in a text that is still growing."""

import bisect
import os
from collections.abc import Iterable

from headway.text import well_formed


class Stops:
    """Sorted, so that a look-up costs about the same for any number of them."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = sorted(map(well_formed, texts))

    def __bool__(self) -> bool:
        return bool(self._texts)

    def at_start_of(self, text: str, longer_than: int) -> str | None:
        """The shortest one."""
        found = None
        while len(text) > longer_than and (place := bisect.bisect_right(self._texts, text)):
            # Any other stop that begins the text also begins this nearest one.
            nearest = self._texts[place - 1]
            if not nearest.startswith(text[: longer_than + 1]):
                break
            if text.startswith(nearest):
                found = nearest
            text = os.path.commonprefix([text, nearest[:-1]])  # noqa: RUF071 (these are no paths)
        return found

    def may_follow_from(self, text: str) -> bool:
        place = bisect.bisect_right(self._texts, text)
        return place < len(self._texts) and self._texts[place].startswith(text)


class StopScanner:
    """Holds back text that may turn out to begin a stop string."""

    def __init__(self, stops: Stops, *, keep_stop: bool = False) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""
        self.found: str | None = None

    def add(self, new: str, *, may_stop: bool = True) -> str:
        """The text that is now safe to release. Once `found`, nothing more should be added."""
        if not self._stops:
            return new
        text, old, self._held = self._held + new, len(self._held), ""
        for start in range(len(text)) if may_stop else ():
            if stop := self._stops.at_start_of(text[start:], longer_than=max(old - start, 0)):
                self.found = stop
                return text[:start] + stop * self._keep_stop
        for start in range(len(text)):
            if self._stops.may_follow_from(text[start:]):
                self._held = text[start:]
                return text[:start]
        return text

    def flush(self) -> str:
        return self._held
