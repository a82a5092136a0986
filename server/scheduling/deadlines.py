"""What the passing of time does to the order: first tokens become hopeless, and buffered streams' leads run out."""

import math

from headway.scheduling.budget import StepBudget
from headway.scheduling.cost import StepCost
from headway.scheduling.queue import Queue
from headway.scheduling.ranking import Ranking
from headway.scheduling.sequence import Sequence

# Under overload, the earliest deadline is always one that can barely be met. Without caution, each would just miss.
CAUTION = 1.25
MARGIN_STEPS = 3  # the step under way, one that is planned behind it, and the stream's own


class Deadlines:
    """Each sequence says when it next needs a look, so a step never goes through those that wait."""

    def __init__(self, ranking: Ranking, cost: StepCost, step_tokens: int) -> None:
        self._ranking = ranking
        self._cost = cost
        self._step_tokens = step_tokens
        self._reviews: Queue[Sequence] = Queue()

    @property
    def margin_s(self) -> float:
        """The lead at which a buffered stream returns to its place. It leaves that place at twice as much."""
        return MARGIN_STEPS * self._cost.alone_s(0, self._step_tokens, self._step_tokens)

    def watch(self, sequence: Sequence) -> None:
        """Review it before the next plan. Call it for a new sequence, and after any change to one."""
        if sequence.targets.any:
            self._reviews.put(sequence, (-math.inf, sequence.id))

    def forget(self, sequence: Sequence) -> None:
        self._reviews.discard(sequence)

    def review_due(self, now_s: float) -> None:
        while sequence := self._reviews.first_due(now_s):
            self._review(sequence, now_s)

    def note_plan(self, budget: StepBudget) -> None:
        """A prompt that didn't fit shows how much of a step there is for prompts."""
        cut = next(reversed(budget.grants), None)
        if cut and cut not in budget.reserved and budget.grants[cut] < cut.uncomputed:
            prompts = (each for each in budget.grants if each.level == cut.level and not each.decoding)
            prompts_s = sum(self._cost.chunk_s(each.computed, budget.grants[each]) for each in prompts)
            self._ranking.lanes[cut].tier.prompt_stretch = budget.seconds / prompts_s

    def note_token(self, sequence: Sequence, now_s: float, *, is_first: bool) -> None:
        targets = sequence.targets
        if is_first:
            sequence.on_target = targets.gap_s < math.inf and now_s <= sequence.arrival_s + targets.first_token_s
        if is_first or targets.paced or not sequence.has_slot:
            self._review(sequence, now_s)

    def _review(self, sequence: Sequence, now_s: float) -> None:
        self._reviews.discard(sequence)
        if not (lane := self._ranking.lanes.get(sequence)):
            return
        work_s = self._cost.alone_s(sequence.computed, sequence.uncomputed, self._step_tokens)
        cautious_s = work_s * CAUTION * lane.tier.prompt_stretch
        next_s = math.inf
        if sequence.released_s is None:
            next_s = sequence.due_s - (work_s if sequence.computed else cautious_s)
            sequence.on_target = now_s < next_s < math.inf
        elif sequence.targets.paced:
            return_s = sequence.due_s - cautious_s - self.margin_s
            sequence.ahead = now_s < return_s - (0 if sequence.ahead else self.margin_s)
            next_s = return_s if sequence.ahead else math.inf
        if now_s < next_s < math.inf:
            self._reviews.put(sequence, (next_s, sequence.id))
        if not sequence.has_slot or lane.tier.level != sequence.level:
            self._ranking.file(sequence)
