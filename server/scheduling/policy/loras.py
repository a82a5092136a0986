"""The limit on how many LoRA adapters a step may use, and whose turn it is under that."""

import math

from headway.scheduling.limits import Limits
from headway.scheduling.policy.ranking import Ranking
from headway.scheduling.sequence import Sequence

PATIENCE_S = 0.2  # how long an adapter sits out among equals. On a GPU, each change costs a copy from the host


class LoraTurns:
    """Chooses each step's adapters, better priorities first. Those of one priority take turns.

    Adapters have no say in who gets a slot. A sequence whose adapter isn't chosen keeps its own, and sits the step out.
    """

    def __init__(self, ranking: Ranking, limits: Limits) -> None:
        self._ranking = ranking
        self._max_loras = limits.max_loras
        self._chosen: dict[int, None] = {}  # for the step that is being planned
        self._resident: list[int] = []  # those of the step before. The one that has been there longest comes last
        self._chosen_s: dict[int, float] = {}  # when each running sequence's adapter last had a turn
        self._level = -math.inf
        self._now_s = 0.0

    def begin_plan(self, now_s: float) -> None:
        times_s = self._chosen_s | dict.fromkeys(self._chosen, self._now_s)
        in_use = {each.lora_id for each in self._ranking.running} if times_s else set()
        self._chosen_s = {lora_id: time_s for lora_id, time_s in times_s.items() if lora_id in in_use}
        stayers = [each for each in self._resident if each in self._chosen]
        self._resident = [each for each in self._chosen if each not in stayers] + stayers
        self._chosen, self._level, self._now_s = {}, -math.inf, now_s

    def take_turn(self, sequence: Sequence) -> bool:
        """Returns whether it may be in this step, and if so counts its adapter. Ask in the order of `Candidates`."""
        if not sequence.lora_id:
            return True
        if sequence.level > self._level:
            self._begin_level(sequence.level)
        self._choose(sequence.lora_id)
        return sequence.lora_id in self._chosen

    def _begin_level(self, level: float) -> None:
        self._level = level
        places = {lora_id: place for place, lora_id in enumerate(self._resident)}
        users = (each for each in self._ranking.tiers[level].running() if each.lora_id)
        for each in sorted(users, key=lambda each: (self._due_s(each, places), places.get(each.lora_id, -1))):
            self._choose(each.lora_id)

    def _due_s(self, sequence: Sequence, resident: dict[int, int]) -> float:
        """When it wants a turn. A resident adapter wants one now, so only one that is overdue displaces it."""
        lora_id = sequence.lora_id
        due_s = self._now_s if lora_id in resident else self._chosen_s.get(lora_id, -math.inf) + PATIENCE_S
        if sequence.on_target and sequence.decoding and sequence.due_s < math.inf:
            return min(due_s, sequence.due_s - sequence.targets.gap_s / 2)  # the other half is for the step
        return due_s

    def _choose(self, lora_id: int) -> None:
        if len(self._chosen) < self._max_loras:
            self._chosen[lora_id] = None
