"""The engine's loop: plan a step, run it, take in its tokens. It deals in token ids, never in text."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Protocol

from headway.engine.core.grammar_compiler import GrammarCompiler
from headway.engine.core.image_encoder import ImageEncoder, ImageError
from headway.engine.core.isolation import IsolatingRunner
from headway.engine.core.sampling_state import SamplingState
from headway.engine.process.heartbeat import SharedHeartbeat
from headway.engine.process.messages import EngineCoreRequest, NewToken, Pooled, StepReport
from headway.engine.runner.base import Draws, Runner, Scorings
from headway.engine.runner.drafting import DraftRunner
from headway.engine.weights.peft import LoraWeights
from headway.sampling.grammar import Guide
from headway.sampling.matchers import GrammarError
from headway.scheduling.cost import StepCost
from headway.scheduling.limits import Limits
from headway.scheduling.plan import DraftPlan, Encoding, StepPlan
from headway.scheduling.scheduler import Scheduler
from headway.scheduling.sequence import Sequence

MAX_ABANDONED_IN_A_ROW = 4  # so that work gets done even if every arrival is more urgent than the last
MAX_YIELDS_IN_A_ROW = 3  # to a step's own priority. Each loses part of a layer's work
FIRST_MASKS_S = 0.002  # what a grammar's masks are taken to cost, until they have been timed


class StepCallbacks(Protocol):
    """How a step reaches the frontend while it runs: to report starts and tokens, and to ask whether to give way."""

    def send(self, message: StepReport) -> None: ...

    def note_started(self, request_ids: tuple[int, ...]) -> None: ...

    def has_arrival_better_than(self, priority: float, left_s: float) -> bool: ...


class _Abandoned(Exception):
    """Raised between layers, to drop a step for other work."""


class EngineCore:
    """Holds the scheduler and the runner, and advances all requests by one step at a time."""

    def __init__(
        self,
        limits: Limits,
        cost: StepCost,
        runner: Runner,
        draft_runner: DraftRunner | None = None,
        image_encoder: ImageEncoder | None = None,
        *,
        overlap: bool = False,
        may_abandon: bool = True,
    ) -> None:
        """With `overlap`, each step is planned while the one before it is still in flight."""
        self._limits = limits
        self._cost = cost
        self._runner = IsolatingRunner(runner)
        self._draft_runner = draft_runner
        self._image_encoder = image_encoder
        self._overlap = overlap
        self._may_abandon = may_abandon
        self.compiler: GrammarCompiler | None = None  # set it before adding a request with a grammar
        self.clock_offset_s = 0.0
        self.reset()

    def reset(self) -> None:
        """Forget every request, whatever state an interrupted step has left it in."""
        self.scheduler = Scheduler(self._limits, self._cost)
        self._states: dict[int, SamplingState] = {}
        self._guided: set[int] = set()  # the requests that have a grammar
        self._failures: dict[int, str] = {}
        self._bad_images: dict[int, str] = {}
        self._unreported: list[NewToken] = []
        self._pooled: list[Pooled] = []
        self._abandoned = self._yields = 0  # steps in a row that gave way to a better priority, and to their own
        self.gave_urgent_first_token = False  # in the latest step on the CPU, to a request that others wait behind
        self._runner.reset()
        if self._draft_runner:
            self._draft_runner.reset()
        if self._image_encoder:
            self._image_encoder.reset()

    def record_in(self, heartbeat: SharedHeartbeat) -> None:
        self._runner.heartbeat = heartbeat

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work or self._best_compiled < math.inf

    @property
    def is_compiling(self) -> bool:
        """Whether grammars are being compiled. If so, work may come up without any message."""
        return bool(self.compiler and self.compiler.is_busy)

    def add(self, request: EngineCoreRequest) -> None:
        if self._runner.is_running(request.request_id):  # it was taken to another replica, and is back already
            self._unreported += self._finish_steps(leaving=0)
        state, past = SamplingState(request), request.past
        sequence = Sequence(
            request.request_id,
            request.priority,
            request.arrival_s,
            state.token_ids,
            request.prompt_length,
            request.max_length,
            request.stop_token_ids,
            request.targets,
            request.tenant,
            request.cache_scope,
            lora_id=request.lora_id,
            generation_prompt_tokens=request.generation_prompt_tokens,
            may_call_tools=request.may_call_tools,
            images=tuple(image.span for image in request.images),
            second_segment=request.second_segment,
            guided=bool(request.grammar),
            scored=state.is_scored,
            # Until it has been timed, a scored token is taken to cost twice as much as another.
            sampling_s=FIRST_MASKS_S if request.grammar else self._cost.chunk_s(0, 1) * state.is_scored,
            once_computed=0 if past.released_s is None else len(request.token_ids) - 1,
            on_target=past.on_target,
            preemptions=past.preemptions,
            first_scheduled_s=past.first_scheduled_s,
            released_s=past.released_s,
        )
        if request.grammar:
            assert self.compiler
            if past.suspect_until:  # beside a step, it would be hard to tell which of the two had crashed
                self.compiler.compile_now(request.grammar)
            if guide := self.compiler.recall(request.grammar):
                state.guide = guide.copy()
            else:
                self.compiler.submit(sequence.id, request.grammar, request.priority, request.tenant.name)
                sequence.paused = sequence.compiling = True
        self.scheduler.add(sequence)
        self._states[sequence.id] = state
        if request.grammar:
            self._guided.add(sequence.id)
        if past.suspect_until:
            self._runner.suspects[sequence.id] = past.suspect_until

    def abort(self, request_id: int) -> None:
        self.scheduler.remove(request_id)
        self._forget(request_id)
        if self.compiler:
            self.compiler.cancel(request_id)

    def reprioritise(self, request_id: int, priority: int) -> None:
        self.scheduler.reprioritise(request_id, priority)
        if self.compiler:
            self.compiler.reprioritise(request_id, priority)

    def set_lora(self, lora_id: int, weights: LoraWeights | None) -> None:
        self._runner.runner.set_lora(lora_id, weights)

    def step(self, callbacks: StepCallbacks | None = None) -> StepReport:
        has_suspects = bool(self._runner.suspects)
        self.gave_urgent_first_token = False
        if has_suspects:
            self._unreported += self._finish_steps(leaving=0)
        self._release_compiled()
        planned_s = self._now_s()
        # The draft model's passes can't take a suspect apart from the others.
        plan = self.scheduler.schedule(planned_s, may_draft=not (has_suspects and self._draft_runner))
        if callbacks and plan.started:
            callbacks.note_started(plan.started)
        if plan.encoding:
            self._encode(plan, plan.encoding, callbacks)
        ready = self._drafted(plan, plan.drafting, callbacks) if plan.drafting else plan
        if ready:
            plan = ready
            self._submit(plan, callbacks)
        failures, bad_images, self._failures, self._bad_images = self._failures, self._bad_images, {}, {}
        for request_id in (*failures, *bad_images):
            self.abort(request_id)
        overlaps = plan and plan.may_overlap and self._overlap and not has_suspects
        tokens, self._unreported = self._unreported + self._finish_steps(leaving=1 if overlaps else 0), []
        self._runner.note_pause()
        recomputed = {chunk.sequence_id: chunk.recomputed for chunk in plan.chunks if chunk.recomputed}
        load, pooled, self._pooled = self.scheduler.load, self._pooled, []
        return StepReport(tokens, load, failures, plan.moves, recomputed, planned_s, plan.tokens, pooled, bad_images)

    def _forget(self, request_id: int) -> None:
        self._states.pop(request_id, None)
        self._guided.discard(request_id)
        self._runner.suspects.pop(request_id, None)

    def _now_s(self) -> float:
        return time.monotonic() + self.clock_offset_s

    @property
    def _best_compiled(self) -> float:
        return self.compiler.best_finished if self.compiler else math.inf

    def _release_compiled(self) -> None:
        for job in self.compiler.take_finished() if self.compiler else ():
            for sequence in filter(None, map(self.scheduler.sequences.get, job.sequence_ids)):
                if not isinstance(job.result, Guide):
                    self._failures[sequence.id] = str(job.result)
                elif sequence.compiling:
                    self._states[sequence.id].guide, sequence.compiling = job.result.copy(), False
                    self.scheduler.set_paused(sequence.id, sequence.unread)

    def _encode(self, plan: StepPlan, encoding: Encoding, callbacks: StepCallbacks | None) -> None:
        """Works on an image for a while. Stopping loses nothing, so it stops for an arrival of its own priority too."""
        assert self._image_encoder
        images = self._states[encoding.sequence_id].images
        self._report_earlier_steps(callbacks, leaving=int(bool(plan)))
        heartbeat = self._runner.heartbeat
        heartbeat.note_work([encoding.sequence_id], encoding.seconds)

        def must_stop() -> bool:
            heartbeat.beat()
            has_arrival = callbacks and callbacks.has_arrival_better_than(encoding.priority + 1, encoding.seconds)
            return has_arrival or self._best_compiled < encoding.priority

        number, is_encoded = [image.span.key for image in images].index(encoding.key), False
        try:
            is_encoded = self._image_encoder.run(encoding, images[number].file, must_stop)
        except ImageError as error:
            self._bad_images[encoding.sequence_id] = f"The model can't take image {number + 1}: {error!s:.200}"
        self.scheduler.end_encoding(encoding, self._now_s(), is_encoded=is_encoded)

    def _report_earlier_steps(self, callbacks: StepCallbacks | None, *, leaving: int) -> None:
        """Ends the steps before this one, whose tokens mustn't wait for it."""
        self._unreported += self._finish_steps(leaving=leaving)
        if callbacks and self._unreported:
            tokens, self._unreported = self._unreported, []
            callbacks.send(StepReport(tokens, self.scheduler.load))

    def _drafted(self, plan: StepPlan, drafting: DraftPlan, callbacks: StepCallbacks | None) -> StepPlan | None:
        """Runs the draft model, and returns the plan with its guesses. Or else it has abandoned the step."""
        assert self._draft_runner
        if plan.transfers:  # they have to run in any case
            self._runner.submit(replace(plan, chunks=()), {}, {}, lambda: None)
            self._runner.collect()
        self._runner.note_work_on(plan)
        began_s, ends_s = self._now_s(), time.monotonic() + plan.expected_s

        def check() -> None:
            self._runner.heartbeat.beat()
            if callbacks and self._drafts_give_way(plan, callbacks, left_s=max(0, ends_s - time.monotonic())):
                raise _Abandoned

        try:
            drafted = self._draft_runner.run(drafting, lambda key, draft: self._states[key].draft_draw(draft), check)
        except _Abandoned:
            self.scheduler.abandon()
            return None
        return self.scheduler.fill_drafts(drafted, began_s, self._now_s())

    def _drafts_give_way(self, plan: StepPlan, callbacks: StepCallbacks, left_s: float) -> bool:
        """Only guesses are lost so far, so any arrival will do: its prompt has a better claim to the time."""
        if self._yields < MAX_YIELDS_IN_A_ROW and callbacks.has_arrival_better_than(math.inf, left_s):
            self._yields += 1
            return True
        return self._should_give_way(plan, callbacks, left_s)

    def _submit(self, plan: StepPlan, callbacks: StepCallbacks | None) -> None:
        if self.compiler:
            self.compiler.give_way_to(plan.priority)
        if self._image_encoder:
            self._image_encoder.give_way_to(plan.priority, plan.expected_s)
        scorings, check = self._scorings_for(plan), self._abandon_check(plan, callbacks)
        try:
            # Masks are quick beside an earlier step, for which a check would have to wait.
            draws = self._draws_for(plan, check if self.scheduler.steps_in_flight == 1 else lambda: None)
            self._runner.submit(plan, draws, scorings, check)
        except _Abandoned:
            self.scheduler.abandon()
        else:
            self._abandoned = self._yields = 0
            for request_id, scoring in scorings.items():
                self._states[request_id].note_submitted(scoring)

    def _abandon_check(self, plan: StepPlan, callbacks: StepCallbacks | None) -> Callable[[], None]:
        """The function that is called between layers and masks. It raises if the step should give way."""
        ends_s = time.monotonic() + plan.expected_s

        def check() -> None:
            if not (self._may_abandon and callbacks):
                return
            if self.scheduler.steps_in_flight > 1:  # by now, the step before has ended on the device
                self._report_earlier_steps(callbacks, leaving=1)
                self._runner.note_work_on(plan)
            if self._should_give_way(plan, callbacks, left_s=max(0, ends_s - time.monotonic())):
                raise _Abandoned

        return check

    def _should_give_way(self, plan: StepPlan, callbacks: StepCallbacks, left_s: float) -> bool:
        if self._abandoned >= MAX_ABANDONED_IN_A_ROW:
            return False
        if callbacks.has_arrival_better_than(plan.priority, left_s) or self._best_compiled < plan.priority:
            self._abandoned += 1
            return True
        # An equal arrival may go first too, by its target or its key's share.
        is_long = left_s > self._limits.max_step_s and self._yields < MAX_YIELDS_IN_A_ROW
        if is_long and callbacks.has_arrival_better_than(plan.priority + 1, left_s) and self._yields_cheaply(plan):
            self._yields += 1
            return True
        return False

    def _yields_cheaply(self, plan: StepPlan) -> bool:
        """Whether the runner would keep the step's work, and no stream is waiting for it."""
        if self._limits.fcfs or not self._limits.steps_resume or any(chunk.drafted for chunk in plan.chunks):
            return False
        sequences = filter(None, map(self.scheduler.sequences.get, plan.sequence_ids))
        return not any(each.scored if each.released_s is None else each.targets.streamed for each in sequences)

    def _draws_for(self, plan: StepPlan, between_masks: Callable[[], None]) -> Draws:
        states = self._states
        draws = {each.sequence_id: states[each.sequence_id].draws_for(each) for each in plan.chunks if each.samples}
        for request_id in self._guided_among(draws):
            if not plan.transfers:  # else they would never run
                between_masks()
            self._runner.heartbeat.note_work([request_id])
            try:
                draws[request_id][0] = states[request_id].guided(draws[request_id][0])
            except GrammarError as error:
                self._failures[request_id] = str(error)  # it stays in this step, but its token is dropped
        return draws

    def _guided_among(self, request_ids: Iterable[int]) -> list[int]:
        return list(filter(self._guided.__contains__, request_ids)) if self._guided else []

    def _scorings_for(self, plan: StepPlan) -> Scorings:
        states = self._states
        scored = [chunk for chunk in plan.chunks if states[chunk.sequence_id].is_scored]
        each = ((chunk.sequence_id, states[chunk.sequence_id].scoring_for(chunk)) for chunk in scored)
        return {request_id: scoring for request_id, scoring in each if scoring}

    def _finish_steps(self, *, leaving: int) -> list[NewToken]:
        return [token for _ in range(self.scheduler.steps_in_flight - leaving) for token in self._finish_oldest_step()]

    def _finish_oldest_step(self) -> list[NewToken]:
        samples, scores, sampling_s, was_resumed, pooled = self._runner.collect()
        for request_id in self._guided_among(samples):
            sampling_s[request_id] += self._states[request_id].mask_s
        for request_id, some in scores:
            if state := self._states.get(request_id):
                state.scores += some
        sampled = {
            request_id: [own[0].token_id] if len(own) == 1 else [sample.token_id for sample in own]
            for request_id, own in samples.items()
        }
        tokens = []
        accepted = self.scheduler.commit(sampled, self._now_s(), sampling_s, was_resumed=was_resumed)
        for sequence, index, finish_reason in accepted:
            assert sequence.first_scheduled_s is not None
            state = self._states[sequence.id]
            position = state.advance()
            if position == sequence.prompt_length and not (self._overlap or sequence.targets.paced):
                self.gave_urgent_first_token |= self.scheduler.ranking.has_worse_than(sequence.priority)
            if sequence.id in pooled:
                past = sequence.first_scheduled_s, sequence.preemptions, sequence.cached_tokens
                self._pooled.append(Pooled(sequence.id, pooled[sequence.id], *past))
                self._forget(sequence.id)
                continue
            token = NewToken(
                sequence.id,
                position,
                samples[sequence.id][index],
                finish_reason,
                sequence.first_scheduled_s,
                sequence.preemptions,
                sequence.ahead,
                sequence.cached_tokens,
                state.take_scores() if state.scores else (),
            )
            tokens.append(token)
            if finish_reason:
                self._forget(sequence.id)
        return tokens
