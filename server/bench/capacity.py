"""The search for the highest rate that passes."""

import math
from dataclasses import dataclass, field

from headway.bench.trial import Trial


@dataclass
class Search:
    """Doubles or halves until one rate has passed and one has failed, and then bisects."""

    first_rate: float
    min_rate: float
    precision: float
    max_trials: int
    trials: list[Trial] = field(default_factory=list)

    @property
    def best(self) -> Trial | None:
        """The trial that passed at the highest rate."""
        return max((trial for trial in self.trials if trial.passed), key=lambda trial: trial.rate, default=None)

    @property
    def lowest_failed_rate(self) -> float | None:
        return min((trial.rate for trial in self.trials if not trial.passed), default=None)

    @property
    def is_precise(self) -> bool:
        best, failed_rate = self.best, self.lowest_failed_rate
        return best is not None and failed_rate is not None and failed_rate <= best.rate * (1 + self.precision)

    def next_rate(self) -> float | None:
        """The rate to try next, or None when the search is over."""
        if self.is_precise or len(self.trials) >= self.max_trials:
            return None
        best, failed_rate = self.best, self.lowest_failed_rate
        if failed_rate is None:
            return 2 * best.rate if best else self.first_rate
        if best is None:
            # Each halving doubles a trial's length, and no rate helps a target that an idle server misses.
            return max(failed_rate / 2, self.min_rate) if failed_rate > self.min_rate else None
        return math.sqrt(best.rate * failed_rate)  # the precision is a ratio
