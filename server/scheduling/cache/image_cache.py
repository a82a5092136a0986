"""Keeps count of the images whose features the engine has, and of those that it has begun to encode."""

from collections import OrderedDict
from collections.abc import Iterable

from headway.scheduling.plan import Encoding, ImageSpan
from headway.scheduling.sequence import Sequence

MAX_UNFINISHED = 8  # each holds its pixels and a tower's activations


class ImageCache:
    """Features stay until newer ones need their room, so an image that comes again isn't encoded again.

    Those that running or starved sequences have yet to read are never evicted. So for a while, the cache may hold more
    than its capacity, which is in placeholder tokens.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._encoded: OrderedDict[bytes, int] = OrderedDict()  # their tokens. The least recently used comes first
        self._unfinished: dict[bytes, tuple[Sequence, ImageSpan]] = {}  # each with the last sequence to work on it

    def first_missing(self, sequence: Sequence, tokens: int) -> ImageSpan | None:
        """The first image that has to be encoded before the sequence can compute its next tokens."""
        for image in sequence.images:
            if image.overlaps(sequence.computed, sequence.computed + tokens):
                if image.key not in self._encoded:
                    return image
                self._encoded.move_to_end(image.key)
        return None

    def plan(self, sequence: Sequence, image: ImageSpan, seconds: float, running: Iterable[Sequence]) -> Encoding:
        """Gives an image this much time. If too many are unfinished and none is of a worse priority, one of those."""
        unfinished = self._unfinished
        dropped = [key for key, (owner, _) in unfinished.items() if owner.is_gone and key != image.key]
        if image.key not in unfinished and len(unfinished) - len(dropped) == MAX_UNFINISHED:
            by_claim = sorted(unfinished.values(), key=lambda each: each[0].claim)
            worst, its_image = by_claim[-1]
            if worst.claim[0] > sequence.claim[0]:
                dropped.append(its_image.key)
            else:
                sequence, image = by_claim[0]
        for key in dropped:
            del unfinished[key]
        unfinished[image.key] = sequence, image
        dropped += self._make_room(image.tokens, (sequence, *running))
        return Encoding(sequence.id, image.key, seconds, sequence.level, tuple(dropped))

    def note_encoded(self, key: bytes) -> None:
        _, image = self._unfinished.pop(key)
        self._encoded[key] = image.tokens

    def _make_room(self, tokens: int, readers: Iterable[Sequence]) -> list[bytes]:
        if (excess := sum(self._encoded.values()) + tokens - self._capacity) <= 0:
            return []
        evicted = []
        needed = {image.key for each in readers for image in each.images if each.computed < image.end}
        for key in [key for key in self._encoded if key not in needed]:
            evicted.append(key)
            if (excess := excess - self._encoded.pop(key)) <= 0:
                break
        return evicted
