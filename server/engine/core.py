"""The engine's loop: plan a step, run it, take in its tokens. It deals in token ids, never in text."""

import time
from collections import deque

from headway.engine.messages import Add, NewToken, StepReport
from headway.engine.runner import Runner
from headway.sampling.logits import has_penalties
from headway.sampling.sampler import Draw
from headway.scheduling.plan import StepPlan
from headway.scheduling.scheduler import Limits, Scheduler
from headway.scheduling.sequence import Sequence


class EngineCore:
    def __init__(self, limits: Limits, runner: Runner, *, overlap: bool = False) -> None:
        """With `overlap`, each step is planned while the one before it is still in flight."""
        self._limits = limits
        self._runner = runner
        self._overlap = overlap
        self.reset()

    def reset(self) -> None:
        """Forget every request, whatever state an interrupted step has left it in."""
        self._scheduler = Scheduler(self._limits)
        self._requests: dict[int, tuple[Add, Sequence]] = {}
        self._in_flight: deque[StepPlan] = deque()
        self._runner.reset()

    @property
    def has_work(self) -> bool:
        return bool(self._requests or self._in_flight)

    def add(self, request: Add) -> None:
        sequence = Sequence(
            request.request_id,
            request.priority,
            request.arrival_s,
            list(request.token_ids),
            request.max_length,
            request.stop_token_ids,
        )
        self._scheduler.add(sequence)
        self._requests[request.request_id] = request, sequence

    def abort(self, request_id: int) -> None:
        self._scheduler.remove(request_id)
        self._requests.pop(request_id, None)

    def step(self) -> StepReport:
        if plan := self._scheduler.schedule(time.monotonic()):
            self._runner.submit(plan, self._draws_for(plan))
            self._in_flight.append(plan)
        left_running = 1 if plan and self._overlap else 0
        tokens = self._finish_oldest_step() if len(self._in_flight) > left_running else []
        return StepReport(tokens, self._scheduler.load)

    def _draws_for(self, plan: StepPlan) -> dict[int, Draw]:
        draws = {}
        for chunk in plan.chunks:
            if chunk.samples:
                request, sequence = self._requests[chunk.sequence_id]
                history = sequence.token_ids[: chunk.end] if has_penalties(request.params) else []
                draws[sequence.id] = Draw(request.params, request.seed, chunk.end, request.prompt_length, history)
        return draws

    def _finish_oldest_step(self) -> list[NewToken]:
        samples = self._runner.collect()
        sampled = {request_id: sample.token_id for request_id, sample in samples.items()}
        tokens = []
        for sequence, finish_reason in self._scheduler.commit(self._in_flight.popleft(), sampled):
            assert sequence.first_scheduled_s is not None
            tokens.append(
                NewToken(
                    sequence.id, samples[sequence.id], finish_reason, sequence.first_scheduled_s, sequence.preemptions
                )
            )
            if finish_reason:
                del self._requests[sequence.id]
        return tokens
