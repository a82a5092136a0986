"""Crash isolation: notes whom the engine is working on, and runs the suspects of a crash by themselves."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace

from headway.engine.process.heartbeat import SharedHeartbeat
from headway.engine.runner.base import Draws, Runner, Scorings, StepResults
from headway.scheduling.plan import StepPlan


class IsolatingRunner:
    """Wraps a runner, notes in the heartbeat which sequences it works on, and runs a crash's suspects by themselves.

    A suspect is scheduled like any sequence, but its chunk is computed apart from the rest of the step.
    While there are suspects, collect each step before submitting the next.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.heartbeat = SharedHeartbeat()
        self.suspects: dict[int, int] = {}  # each with the length at which it is cleared
        self._in_flight: deque[tuple[StepPlan, StepResults | None]] = deque()

    def submit(self, plan: StepPlan, draws: Draws, scorings: Scorings, between_layers: Callable[[], None]) -> None:
        def beat() -> None:
            self.heartbeat.beat()
            between_layers()

        if self.suspects:
            self._in_flight.append((plan, self._run_apart(plan, draws, scorings, beat)))
        else:
            self.note_work_on(plan, *(earlier for earlier, _ in self._in_flight))
            self.runner.submit(plan, draws, scorings, beat)
            self._in_flight.append((plan, None))

    def collect(self) -> StepResults:
        _, results = self._in_flight.popleft()
        return results or self.runner.collect()

    def reset(self) -> None:
        self.suspects.clear()
        self._in_flight.clear()
        self.runner.reset()

    def is_running(self, sequence_id: int) -> bool:
        return any(sequence_id in plan.sequence_ids for plan, _ in self._in_flight)

    def note_pause(self) -> None:
        """Notes the end of a step. Until the next, only those that are still in flight can be to blame."""
        self.note_work_on(*(plan for plan, _ in self._in_flight))

    def _run_apart(self, plan: StepPlan, draws: Draws, scorings: Scorings, beat: Callable[[], None]) -> StepResults:
        others = tuple(chunk for chunk in plan.chunks if chunk.sequence_id not in self.suspects)
        suspects = [chunk for chunk in plan.chunks if chunk.sequence_id in self.suspects]
        parts = [replace(plan, chunks=others), *(replace(plan, chunks=(chunk,), transfers=()) for chunk in suspects)]
        pooled: dict[int, bytes] = {}
        whole = StepResults({}, [], defaultdict(float), pooled=pooled)
        for part in filter(None, parts):
            ids = self.note_work_on(part)
            own_draws = {each: draws[each] for each in ids if each in draws}
            self.runner.submit(part, own_draws, {each: scorings[each] for each in ids if each in scorings}, beat)
            samples, scores, sampling_s, was_resumed, own_pooled = self.runner.collect()
            whole = whole._replace(was_resumed=whole.was_resumed or was_resumed)
            whole.sampling_s.update(sampling_s)
            whole.samples.update(samples)
            pooled.update(own_pooled)
            whole.scores.extend(scores)
        self.note_work_on(plan)
        for chunk in suspects:
            if chunk.end - chunk.drafted + chunk.samples >= self.suspects[chunk.sequence_id]:
                del self.suspects[chunk.sequence_id]
        return whole

    def note_work_on(self, *plans: StepPlan) -> list[int]:
        ids = list(itertools.chain.from_iterable(plan.sequence_ids for plan in plans))
        self.heartbeat.note_work(ids, sum(plan.expected_s for plan in plans))
        return ids
