"""The limit on how many LoRA adapters the running sequences use at once, and who gives way to whom under it."""

import math
from collections.abc import Iterable

from headway.scheduling.plan import Limits
from headway.scheduling.policy.ranking import Ranking
from headway.scheduling.sequence import Sequence

MAX_PASSED_OVER = 64  # in one plan, so that it never goes through a long queue


class LoraPolicy:
    """An adapter is resident while a sequence that has a slot uses it.

    A sequence that needs one more displaces an adapter that only worse priorities use. If there is none, it waits, and
    others go past it. Once as many have as there are slots, the resident adapters take no more, so that one comes free.
    """

    def __init__(self, ranking: Ranking, limits: Limits) -> None:
        self._ranking = ranking
        self._limits = limits
        self._users: dict[int, list[Sequence]] | None = None  # by resident adapter
        self._first_blocked: Sequence | None = None
        self._overtakers = 0  # of that one
        self._passed_over = 0

    @property
    def has_looked_far(self) -> bool:
        return self._passed_over >= MAX_PASSED_OVER

    def begin_plan(self) -> None:
        self._users, self._passed_over = None, 0

    def is_in_the_way_of(self, sequence: Sequence) -> bool:
        """Whether the limit keeps it waiting."""
        self._users = None
        return self._victims_for(sequence) is None

    def victims_for(self, sequence: Sequence) -> Iterable[Sequence] | None:
        """The running sequences that have to yield before it gets a slot, or None if it has to wait."""
        if (victims := self._victims_for(sequence)) is None:
            if not self._passed_over and sequence is not self._first_blocked:
                self._first_blocked, self._overtakers = sequence, 0
            self._passed_over += 1
        return victims

    def note_started(self, sequence: Sequence) -> None:
        self._users = None
        self._overtakers += bool(sequence.lora_id and self._passed_over)

    def _victims_for(self, sequence: Sequence) -> Iterable[Sequence] | None:
        if sequence.has_slot or not sequence.lora_id:
            return ()
        users = self._resident()
        if sequence.lora_id in users:
            return None if self._passed_over and self._overtakers >= self._limits.slots else ()
        if len(users) < self._limits.max_loras:
            return ()
        worst = max(users.values(), key=lambda own: (_best_priority(own), -len(own)))
        return worst if sequence.level < _best_priority(worst) else None

    def _resident(self) -> dict[int, list[Sequence]]:
        if self._users is None:
            self._users = {}
            for each in self._ranking.running:
                if each.lora_id:
                    self._users.setdefault(each.lora_id, []).append(each)
        return self._users


def _best_priority(sequences: Iterable[Sequence]) -> float:
    return min((each.priority for each in sequences), default=math.inf)
