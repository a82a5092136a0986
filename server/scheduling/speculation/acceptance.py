"""Learns how often a draft model's guesses are right: for each sequence, and by how sure the model was."""

from collections.abc import Iterable
from dataclasses import dataclass

from headway.scheduling.plan import CONFIDENCE_BANDS, Guess, band_of
from headway.scheduling.sequence import Sequence

FIRST_CHANCE = 0.75  # hopeful, since only drafts that run can correct it
PRIOR_GUESSES = 8  # what a prior counts for
# What a guess still counts for, one step later. So where drafts have stopped, they are tried again in the end.
OWN_MEMORY, USUAL_MEMORY = 0.98, 0.998


@dataclass(slots=True)
class Tally:
    """Guesses, and the right ones among them. Both fade with every step."""

    memory: float
    guesses: float = 0
    right: float = 0
    step: int = 0  # of the latest guess

    def chance(self, prior: float, step: int) -> float:
        weight = self.memory ** (step - self.step)
        return (weight * self.right + PRIOR_GUESSES * prior) / (weight * self.guesses + PRIOR_GUESSES)

    def add(self, step: int, *, is_right: bool) -> None:
        weight = self.memory ** (step - self.step)
        self.guesses, self.right, self.step = weight * self.guesses + 1, weight * self.right + is_right, step


class Record:
    """A tally of all guesses, and one for each band of confidence."""

    def __init__(self, memory: float) -> None:
        self.overall = Tally(memory)
        self.bands = [Tally(memory) for _ in range(CONFIDENCE_BANDS)]


class Acceptance:
    """The chance that a guess is right if all before it are. A sequence starts from what the others have shown."""

    def __init__(self) -> None:
        self._step = 0
        self._usual = Record(USUAL_MEMORY)
        self._own: dict[Sequence, Record] = {}

    def count_step(self) -> None:
        self._step += 1

    def at_least(self, least: float, sequences: Iterable[Sequence]) -> dict[Sequence, float]:
        """Those whose chance is that high, each with its chance."""
        usual, own, step = self._usual.overall.chance(FIRST_CHANCE, self._step), self._own, self._step
        chances = ((each, own[each].overall.chance(usual, step) if each in own else usual) for each in sequences)
        return {sequence: chance for sequence, chance in chances if chance >= least}

    def by_confidence(self, sequence: Sequence) -> tuple[float, ...]:
        """Its chance in each band. At first, the draft model is taken at its word."""
        tallies = enumerate(self._usual.bands)
        usual = [tally.chance((band + 1) / CONFIDENCE_BANDS, self._step) for band, tally in tallies]
        if not (own := self._own.get(sequence)):
            return tuple(usual)
        return tuple([tally.chance(prior, self._step) for tally, prior in zip(own.bands, usual, strict=True)])

    def learn(self, sequence: Sequence, guesses: Iterable[Guess], sampled: list[int]) -> None:
        """The samples show whether each guess was right, up to the first that wasn't. One needn't have been checked."""
        own = self._own[sequence] = self._own.get(sequence) or Record(OWN_MEMORY)
        for guess, token_id in zip(guesses, sampled, strict=False):
            for record in (own, self._usual):
                for tally in (record.overall, record.bands[band_of(guess.confidence)]):
                    tally.add(self._step, is_right=guess.token_id == token_id)
            if guess.token_id != token_id:
                break

    def forget(self, sequence: Sequence) -> None:
        self._own.pop(sequence, None)
