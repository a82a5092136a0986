"""The engine's loop: plan a step, run it, take in its tokens. It deals in token ids, never in text."""

import time
from collections.abc import Callable
from typing import Protocol

from headway.engine.messages import Add, NewToken, StepReport
from headway.engine.runner import Runner
from headway.sampling.logits import has_penalties
from headway.sampling.sampler import Draw
from headway.scheduling.cost import StepCost
from headway.scheduling.limits import Limits
from headway.scheduling.plan import Chunk, StepPlan
from headway.scheduling.scheduler import Scheduler
from headway.scheduling.sequence import Sequence

WORTH_ABANDONING_S = 0.015  # a step with less than this to go runs to its end


class Listener(Protocol):
    """Someone who is awake while a step runs."""

    def note_started(self, request_ids: tuple[int, ...]) -> None: ...

    def has_arrival_better_than(self, priority: float) -> bool: ...


class _Abandoned(Exception):
    pass


class EngineCore:
    def __init__(self, limits: Limits, cost: StepCost, runner: Runner, *, overlap: bool = False) -> None:
        """With `overlap`, each step is planned while the one before it is still in flight."""
        self._limits = limits
        self._cost = cost
        self._runner = runner
        self._overlap = overlap
        self.reset()

    def reset(self) -> None:
        """Forget every request, whatever state an interrupted step has left it in."""
        self.scheduler = Scheduler(self._limits, self._cost)
        self._requests: dict[int, Add] = {}
        self._may_abandon = not self._overlap
        self._runner.reset()

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work

    def add(self, request: Add) -> None:
        self.scheduler.add(
            Sequence(
                request.request_id,
                request.priority,
                request.arrival_s,
                list(request.token_ids),
                request.prompt_length,
                request.max_length,
                request.stop_token_ids,
                request.targets,
                request.tenant,
                request.cache_scope,
            )
        )
        self._requests[request.request_id] = request

    def abort(self, request_id: int) -> None:
        self.scheduler.remove(request_id)
        self._requests.pop(request_id, None)

    def step(self, listener: Listener | None = None) -> StepReport:
        if plan := self.scheduler.schedule(time.monotonic()):
            self._submit(plan, listener)
        left_running = 1 if plan and plan.may_overlap and self._overlap else 0
        tokens = []
        while self.scheduler.steps_in_flight > left_running:
            tokens += self._finish_oldest_step()
        return StepReport(tokens, self.scheduler.load)

    def _submit(self, plan: StepPlan, listener: Listener | None) -> None:
        if listener and plan.started:
            listener.note_started(plan.started)
        try:
            draws = {chunk.sequence_id: self._draws_for(chunk) for chunk in plan.chunks if chunk.samples}
            self._runner.submit(plan, draws, self._lookout(plan, listener))
            self._may_abandon = not self._overlap
        except _Abandoned:
            self.scheduler.abandon()
            self._may_abandon = False  # never twice running, so that work gets done whatever arrives

    def _lookout(self, plan: StepPlan, listener: Listener | None) -> Callable[[], None]:
        """What the runner calls between layers."""
        until_s = time.monotonic() + plan.expected_s - WORTH_ABANDONING_S

        def look() -> None:
            is_worthwhile = self._may_abandon and time.monotonic() < until_s
            if is_worthwhile and listener and listener.has_arrival_better_than(plan.priority):
                raise _Abandoned

        return look

    def _draws_for(self, chunk: Chunk) -> list[Draw]:
        request, first = self._requests[chunk.sequence_id], chunk.end - chunk.drafted
        history = []
        if has_penalties(request.params):
            history = [*self.scheduler.sequences[chunk.sequence_id].token_ids[:first], *chunk.draft]
        positions = range(first, chunk.end + 1)
        return [Draw(request.params, request.seed, at, request.prompt_length, history[:at]) for at in positions]

    def _finish_oldest_step(self) -> list[NewToken]:
        samples = self._runner.collect()
        sampled = {request_id: [sample.token_id for sample in own] for request_id, own in samples.items()}
        tokens = []
        for sequence, index, finish_reason in self.scheduler.commit(sampled, time.monotonic()):
            assert sequence.first_scheduled_s is not None
            status = sequence.first_scheduled_s, sequence.preemptions, sequence.ahead, sequence.cached_tokens
            tokens.append(NewToken(sequence.id, samples[sequence.id][index], finish_reason, *status))
            if finish_reason:
                del self._requests[sequence.id]
        return tokens
