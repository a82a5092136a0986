"""Takes each request from its arrival, through tokenizing, admission and an engine, to its one outcome."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from headway.engine.config import DEFAULT_QUEUED_REQUESTS, DEFAULT_QUEUED_TOKENS, EngineConfig
from headway.engine.frontend.loras import LoraSupply
from headway.engine.frontend.output_stream import Metronome, OutputStream
from headway.engine.frontend.replicas import QueuePage, ReplicaClient, ReplicaPool
from headway.engine.frontend.request_state import Observer, RequestState, SequenceState, Status
from headway.engine.process import messages
from headway.engine.process.engine_process import EngineCrash
from headway.engine.process.messages import EngineInfo, FromEngine, NewToken, Pooled, StepReport, ToEngine
from headway.engine.processing.input_processor import InputProcessor
from headway.engine.processing.output_processor import SequenceProcessor
from headway.engine.processing.submission import Submission
from headway.errors import (
    INTERNAL_ERROR,
    EngineUnavailableError,
    HeadwayError,
    InvalidRequestError,
    OverloadedError,
    RequestCancelledError,
    RequestFailedError,
    StartupError,
    whereabouts,
)
from headway.priority_executor import PriorityExecutor, executor
from headway.sampling.grammar import blame
from headway.scheduling.admission.controller import AdmissionController, QueueFull, TooLarge
from headway.scheduling.admission.prefixes import pieces_of
from headway.scheduling.listing import QueueEntry
from headway.turns import in_turns

logger = logging.getLogger(__name__)

MAX_RETRY_AFTER_S = 60  # OpenAI's client gives up above 120
OUTCOMES = {RequestCancelledError: Status.CANCELLED, RequestFailedError: Status.FAILED}  # any other error is a refusal
MAX_PROMPT_SCORES_ON_THE_LOOP = 128  # about a millisecond of work


class HeldTokens(NamedTuple):
    """A choice's tokens, which wait in their order while the executor works out the logprobs of its prompt."""

    task: asyncio.Task[None]
    tokens: list[tuple[ReplicaClient, NewToken]]


class Prepared(NamedTuple):
    """A request that has been tokenized."""

    processors: Sequence[SequenceProcessor[Any]]
    sequences: dict[int, SequenceState]
    prompt_tokens: int
    pieces: list[int]  # of its first prompt


class EngineLoad(NamedTuple):
    """How busy the engines that are up are, and how much they can take. Each choice counts as a request."""

    running: int = 0
    waiting: int = 0
    kv_usage: float = 0
    readers: int = 0  # a request's reader may stay after its outcome
    replicas: int = 0
    slots: int = 0
    blocks: int = 0
    max_queued_reqs: int = 0
    prompt_tokens_per_s: float = 0
    output_tokens_per_s: float = 0


class CoreDemand(Observer):
    """Tells the executor which requests a model on the CPU has, so that worse work leaves the cores to their steps."""

    def __init__(self, executor: PriorityExecutor) -> None:
        self._at_the_model = executor.at_the_model

    def on_status(self, request: RequestState) -> None:
        if request.is_open and request.status is not Status.TOKENIZING and not request.paused:
            self._at_the_model.put(request, (request.priority, id(request)))
        else:
            self._at_the_model.discard(request)

    def on_reschedule(self, request: RequestState) -> None:
        self.on_status(request)


class RequestManager:
    """The open requests. Callers submit them, and each `EngineSupervisor` reports what its engine does with them."""

    def __init__(
        self, config: EngineConfig, info: EngineInfo, pool: ReplicaPool, inputs: InputProcessor, *observers: Observer
    ) -> None:
        self.info = info
        self.pool = pool
        self.inputs = inputs
        self.admission = AdmissionController(
            slots=pool.full_slots,
            max_requests=DEFAULT_QUEUED_REQUESTS if config.max_num_queued_reqs is None else config.max_num_queued_reqs,
            max_tokens=config.max_num_queued_tokens or DEFAULT_QUEUED_TOKENS,
            fcfs=config.scheduling_policy == "fcfs",
        )
        self.requests: dict[int, RequestState] = {}
        self.unavailable: str | None = None  # why no more requests are taken
        self._executor = executor()
        self.loras = LoraSupply(inputs.loras, pool)
        observers += (self.loras,) * config.enable_lora
        self._observers = observers if info.on_gpu else (*observers, CoreDemand(self._executor))
        self._held: dict[int, HeldTokens] = {}  # by sequence
        self._metronome = Metronome()
        self._next_id = 0
        self._unfinished = 0  # choices, also of requests that haven't reached an engine
        self._readers = 0

    @contextmanager
    def submit(self, submission: Submission, *observers: Observer) -> Iterator[RequestState]:
        if self.unavailable:
            raise EngineUnavailableError(self.unavailable)
        request = self._open(submission, (*self._observers, *observers))
        self._readers += 1
        try:
            yield request
        finally:
            self._readers -= 1
            self._end(request, Status.ABANDONED)
            request.release()

    def reprioritise(self, request: RequestState, priority: int) -> None:
        if not request.is_open:
            return
        old_priority = request.priority
        with self._recounting(request):
            request.reschedule(priority=priority, paused=request.paused)
        if replica := self.pool.replica_of(request):
            replica.reprioritise(request, is_demotion=priority > old_priority)
        self._executor.move(request, old_priority)

    def fail(self, request: RequestState, error: HeadwayError) -> None:
        self._end(request, OUTCOMES.get(type(error), Status.REFUSED), error)

    def drain(self, reason: str) -> None:
        self.unavailable = reason
        for request in [each for each in self.requests.values() if not each.started]:
            self.fail(request, EngineUnavailableError(reason))

    def fail_all(self, reason: str) -> None:
        self.unavailable = reason
        for replica in self.pool.replicas.values():
            replica.disconnect()
        for request in list(self.requests.values()):
            self.fail(request, EngineUnavailableError(reason))

    def load(self) -> EngineLoad:
        replicas = self.pool.replicas.values()
        if self.info.pooling:  # an engine reports its load between steps, when its inputs have all ended
            running = sum(each.running for each in self.requests.values())
        else:
            running = sum(each.load.running for each in replicas)
        return EngineLoad(
            running=running,
            waiting=max(0, self._unfinished - running),
            kv_usage=sum(each.load.kv_usage for each in replicas) / max(len(replicas), 1),
            readers=self._readers,
            replicas=len(replicas),
            slots=sum(each.slots for each in replicas),
            blocks=sum(each.blocks for each in replicas),
            max_queued_reqs=self.admission.max_requests,
            prompt_tokens_per_s=sum(1 / each.load.speed.prompt_token_s for each in replicas),
            output_tokens_per_s=sum(each.slots / each.load.speed.decode_step_s for each in replicas),
        )

    async def list_queue(self, requests: Collection[RequestState], offset: int, limit: int) -> QueuePage:
        queued = frozenset(sequence_id for each in requests for sequence_id in each.sequences)
        tokenizing = [each for each in requests if each.status is Status.TOKENIZING]
        page = await self.pool.list_queue(None if len(requests) == len(self.requests) else queued, offset, limit)
        later = (
            (request, QueueEntry(request.id + index, None, "waiting", "tokenizing"))
            for request in tokenizing
            if request.is_open
            for index in range(request.choices)
        )
        start = max(0, offset - len(queued))
        return page + list(itertools.islice(later, start, start + limit - len(page)))

    # What an `EngineSupervisor` reports. A sequence that it names may have ended since, or moved to another engine.

    def vocabulary_for(self, info: EngineInfo) -> messages.Vocabulary:
        if info.vocab_size != self.info.vocab_size:
            raise StartupError(f"The model in {info.folder!r} has been replaced.")
        if info.max_model_len < self.info.max_model_len:
            raise StartupError(f"There is memory for a context of only {info.max_model_len} tokens now.")
        return self.inputs.vocabulary()

    def on_connect(self, number: int, info: EngineInfo, send: Callable[[ToEngine], None]) -> None:
        replica = ReplicaClient(number, send, info, fcfs=self.admission.fcfs)
        self.loras.supply(replica)
        self.pool.join(replica)

    def on_message(self, number: int, message: FromEngine) -> None:
        replica = self.pool.replicas[number]
        match message:
            case messages.Started(sequence_ids):
                for request, sequences in _by_request(map(replica.sequence_states.get, sequence_ids)):
                    replica.settle(request)
                    self._note_started(request, sequences)
            case StepReport():
                self._note_step(replica, message)
            case messages.Listing(entries):
                replica.answer(entries)
            case messages.Fault(traceback, sequence_id):
                logger.error("The engine raised an exception.\n%s", traceback.rstrip())
                if sequence_id is not None and (failed := replica.sequence_states.get(sequence_id)):
                    self.fail(failed.request, RequestFailedError(INTERNAL_ERROR))

    def on_crash(self, number: int, crash: EngineCrash) -> bool:
        replica = self.pool.replicas[number]
        if culprit := replica.find_culprit(crash):
            problem = f"The request crashed the engine, also when it ran alone. {crash}"
            self.fail(culprit, RequestFailedError(problem, "engine_crashed"))
        self.pool.leave(replica)
        return bool(culprit) or replica.has_given_tokens

    def on_restart(self) -> None:
        for observer in self._observers:
            observer.on_restart()

    # A request's way, in order.

    def _open(self, submission: Submission, observers: Sequence[Observer]) -> RequestState:
        if submission.targets.paced:  # fixed from here on, since the scheduler works out the lead from it too
            submission = replace(submission, targets=self._metronome.pace(submission.targets, submission.arrival_s))
        number, targets = self._next_id, submission.targets
        self._next_id += submission.choices
        self._unfinished += submission.choices
        set_paused = partial(self._set_paused, number)
        stream = OutputStream(submission.arrival_s, targets, set_paused, submission.choices, self._metronome.lateness)
        request = self.requests[number] = RequestState(number, submission, stream, observers)
        request.image_bytes = submission.image_bytes
        self.admission.add(request)
        if self._admit(request, displace=False):  # not before it has proved valid
            request.tokenizing = asyncio.create_task(self._tokenize_and_send(request))
            if targets.max_queue_s < math.inf:
                problem = f"The request didn't start within its max_queue_ms of {1000 * targets.max_queue_s:g}."
                delay_s = request.arrival_s + targets.max_queue_s - time.monotonic()
                refuse = partial(self._refuse, request, problem, "queue_timeout")
                request.queue_timer = asyncio.get_running_loop().call_later(delay_s, refuse)
        return request

    def _admit(self, request: RequestState, *, displace: bool) -> bool:
        self.admission.slots = self.pool.slots_to_wait_for
        try:
            victims = self.admission.victims_for(request, time.monotonic())
        except QueueFull as limit:
            self._refuse(request, f"The queue is at its limit of {limit}.")
        except TooLarge as limit:  # a 429 would have the client retry for ever
            problem = (
                f"The request's {request.choices} choices or inputs exceed the slots and the queue's limit of {limit}."
            )
            self.fail(request, InvalidRequestError(problem, request.submission.choices_param))
        else:
            for victim in victims if displace else ():
                self._refuse(self.requests[victim.id], "The queue is full, and a better request displaced this one.")
        return request.is_open

    async def _tokenize_and_send(self, request: RequestState) -> None:
        with self._containing_errors_to(request):
            if request.image_bytes:
                await self._download_images(request)
            submission = request.submission
            tokenize = partial(self._tokenize, request)
            prepared = await self._executor.run(request, tokenize, submission.size)
            processors, sequences, prompt_tokens, request.pieces = prepared
            if submission.is_guided:
                await self._executor.run(request, partial(self.inputs.constrain, processors, submission))
            request.tokenizing = None
            with self._recounting(request):
                request.prompt_tokens = prompt_tokens
                request.start_by_s -= processors[0].request.prompt_length * self.pool.speed.prompt_token_s
            if self._admit(request, displace=True):
                request.enqueue(sequences)
                self.pool.place(request)

    async def _download_images(self, request: RequestState) -> None:
        def count(size_bytes: int) -> None:
            if request.is_open:
                with self._recounting(request):
                    request.image_bytes += size_bytes
                self._admit(request, displace=False)

        prompts = [await self.inputs.with_downloads(prompt, count) for prompt in request.submission.prompts]
        request.submission = replace(request.submission, prompts=prompts)

    def _tokenize(self, request: RequestState) -> Prepared:
        """Also does what else grows with the request, and so would hold up the event loop."""
        processors = self.inputs.create(request.id, request.submission)
        sequences = {each.request.request_id: SequenceState(request, each) for each in in_turns(processors)}
        prompt_tokens, first = sum(each.request.prompt_length for each in in_turns(processors)), processors[0].request
        return Prepared(processors, sequences, prompt_tokens, pieces_of(first.token_ids, first.cache_scope))

    def _note_started(self, request: RequestState, sequences: list[SequenceState]) -> None:
        with self._recounting(request):
            for sequence in sequences:
                if self.info.pooling:  # the step's report would tell of its slot only together with its end
                    sequence.set_slot(True)
                if not sequence.started:
                    sequence.started = True
                    request.started += 1
                    request.prompt_tokens -= sequence.processor.request.prompt_length
        if request.queue_timer:
            request.queue_timer.cancel()

    def _note_step(self, replica: ReplicaClient, report: StepReport) -> None:
        states, count_before = replica.sequence_states, replica.sequences
        for observer in self._observers:
            observer.on_step(report.size, replica.load, report.load)
        replica.note_step(report)
        for move in report.moves:
            if sequence := states.get(move.sequence_id):
                replica.settle(sequence.request)
                sequence.note_move(move.preemption, report.planned_s)
        for sequence_id, tokens in report.recomputed.items():
            if sequence := states.get(sequence_id):
                sequence.request.note_recompute(tokens)
        for token in report.tokens:
            if held := self._held.get(token.request_id):
                held.tokens.append((replica, token))
            elif len(token.prompt_scores) <= MAX_PROMPT_SCORES_ON_THE_LOOP:
                self._note_token(replica, token)
            elif sequence := states.get(token.request_id):
                task = asyncio.create_task(self._prepare_prompt(sequence, token))
                self._held[sequence.id] = HeldTokens(task, [(replica, token)])
        self._note_pooled(replica, {each.request_id: each for each in report.pooled})
        for sequence_id, problem in report.failures.items():
            if sequence := states.get(sequence_id):
                self.fail(sequence.request, blame(sequence.request.submission.grammar_param, problem))
        for sequence_id, problem in report.bad_images.items():
            if sequence := states.get(sequence_id):
                self.fail(sequence.request, InvalidRequestError(problem, "messages"))
        if replica.sequences < max(count_before, replica.slots):
            self.pool.top_up(replica)

    async def _prepare_prompt(self, sequence: SequenceState, first: NewToken) -> None:
        with self._containing_errors_to(sequence.request):
            await self._executor.run(sequence.request, partial(sequence.processor.prepare_prompt, first))
            for replica, token in self._held.pop(sequence.id).tokens:
                self._note_token(replica, token)

    def _note_token(self, replica: ReplicaClient, token: NewToken) -> None:
        # A request that has left and come back may get a token from its first stay too.
        if (sequence := replica.sequence_states.get(token.request_id)) and token.position == sequence.length:
            with self._containing_errors_to(sequence.request):
                sequence.is_ahead = token.ahead
                if sequence.advance(token).finish_reason:
                    replica.drop(sequence, in_engine=not token.finish_reason)  # it knows nothing of stop strings
                    self._note_finished(sequence.request, [sequence])

    def _note_pooled(self, replica: ReplicaClient, results: dict[int, Pooled]) -> None:
        for request, sequences in _by_request(map(replica.sequence_states.get, results)):
            if request.is_open:
                with self._containing_errors_to(request):
                    for sequence in sequences:
                        sequence.advance(results[sequence.id])
                        replica.drop(sequence, in_engine=False)
                    self._note_finished(request, sequences)

    def _set_paused(self, request_id: int, paused: bool) -> None:
        if request := self.requests.get(request_id):
            with self._recounting(request):
                request.reschedule(priority=request.priority, paused=paused)
            if replica := self.pool.replica_of(request):
                replica.set_paused(request)

    def _note_finished(self, request: RequestState, sequences: list[SequenceState]) -> None:
        for sequence in sequences:
            del request.sequences[sequence.id]
        self._unfinished -= len(sequences)
        with self._recounting(request):
            request.finished += len(sequences)
        if not request.unfinished:
            self._end(request, Status.FINISHED)

    def _refuse(self, request: RequestState, problem: str, code: str = "queue_full") -> None:
        self.pool.withdraw(request)  # so that it doesn't count in its own wait
        wait_s = self.pool.wait_s(request.priority, request.tenant)
        self.fail(request, OverloadedError(problem, code, max(1, min(math.ceil(wait_s), MAX_RETRY_AFTER_S))))

    def _end(self, request: RequestState, outcome: Status, error: HeadwayError | None = None) -> None:
        if self.requests.pop(request.id, None):
            self.admission.remove(request)
            self._unfinished -= request.unfinished
            for sequence_id in self._held.keys() & request.sequences.keys():
                self._held.pop(sequence_id).task.cancel()
            self.pool.withdraw(request)
            request.end(outcome, error)

    @contextmanager
    def _recounting(self, request: RequestState) -> Iterator[None]:
        """Guards any change to the fields of its `Ticket`, by which admission and routing have filed a request."""
        self.admission.remove(request)
        yield
        self.admission.add(request)
        if replica := self.pool.replica_of(request):
            replica.recount(request)

    @contextmanager
    def _containing_errors_to(self, request: RequestState) -> Iterator[None]:
        try:
            yield
        except HeadwayError as error:
            self.fail(request, error)
        except Exception as error:
            logger.error("A fault in handling a request: %s", whereabouts(error))
            self.fail(request, RequestFailedError(INTERNAL_ERROR))


def _by_request(sequences: Iterable[SequenceState | None]) -> Iterator[tuple[RequestState, list[SequenceState]]]:
    """Neighbours of one request together, since it takes as long to refile a request for one as for many."""
    groups = itertools.groupby(filter(None, sequences), attrgetter("request"))
    return ((request, list(own)) for request, own in groups)
