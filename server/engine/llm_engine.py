"""The engine in the caller's own process and thread."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

from headway.engine.config import EngineConfig
from headway.engine.core.grammar_compiler import GrammarCompiler
from headway.engine.process.messages import NewToken
from headway.engine.processing.chat_template import Chat
from headway.engine.processing.loras import check_lora_modules
from headway.engine.processing.output_processor import SequenceProcessor
from headway.engine.processing.outputs import RequestOutput, Stopwatch, join_choices
from headway.engine.processing.phases import PhaseClock
from headway.engine.processing.pooling.jobs import Embedding, EmbeddingInputs, NamedTexts, PoolingJob, Scoring, Texts
from headway.engine.processing.pooling.params import EmbeddingOutput, PoolingParams, ScoreOutput
from headway.engine.processing.pooling.processors import PoolingSubmission, input_processor_for
from headway.engine.processing.submission import Prompt, Submission, check_priority
from headway.engine.processing.tokenizer import read_chat_template, tokenizer_for
from headway.errors import InvalidRequestError, StartupError
from headway.interrupts import ctrl_c_put_off
from headway.sampling.grammar import blame, blaming
from headway.sampling.params import SamplingParams
from headway.scheduling.targets import SchedulingParams, Targets

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(slots=True)
class _Unfinished:
    """A choice that has more to come."""

    submission: Submission
    processor: SequenceProcessor[NewToken]
    stopwatch: Stopwatch
    clock: PhaseClock  # its request's
    tokens: list[NewToken] = field(default_factory=list)  # those that have their output

    def advance(self, token: NewToken) -> RequestOutput:
        output, now_s = self.processor.advance(token, self.submission.priority), time.monotonic()
        self.clock.note_token(output.index, now_s, is_last=bool(output.finish_reason))
        if output.finish_reason:
            output = replace(output, phases_ms=self.clock.times(now_s))
        return self.stopwatch.stamp(output, now_s)


class LLMEngine:
    """The synchronous engine, for one thread at a time. Add requests and call `step`, or let `generate` do both."""

    def __init__(self, config: EngineConfig) -> None:
        from headway.engine.core.startup.loading import load_core  # imported late: torch takes seconds

        for name in ("buffer_response", "max_num_queued_reqs", "max_num_queued_tokens", "engine_timeout_s"):
            if getattr(config, name) != getattr(EngineConfig, name):
                raise StartupError(f"{name} needs AsyncLLMEngine: LLMEngine has no timers and turns nothing away.")
        if config.allowed_media_domains:
            raise StartupError("allowed_media_domains needs AsyncLLMEngine: LLMEngine fetches no URLs.")
        if config.otlp_traces_endpoint is not None:
            raise StartupError("otlp_traces_endpoint needs AsyncLLMEngine.")
        chat_template = read_chat_template(config.chat_template)
        check_lora_modules(config)
        self._core, info = load_core(config)
        self._inputs = input_processor_for(config, info, tokenizer_for(config, info.folder, chat_template))
        for adapter in self._inputs.loras:
            self._core.set_lora(adapter.weights.id, adapter.weights)
        self._pooling = info.pooling
        self._policy = config.scheduling_policy
        self._next_id = 0
        self._unfinished: dict[int, set[int]] = {}  # each request's choices, by their ids in the core
        self._choices: dict[int, _Unfinished] = {}
        self._unclaimed: list[RequestOutput] = []
        self._failures: dict[int, InvalidRequestError] = {}  # by request, until they are raised
        self._needs_recovery = False
        self.max_model_len = info.max_model_len
        for level, line in info.log:
            logger.log(level, line)

    def add_request(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        priority: int = 0,
        scheduling: SchedulingParams | None = None,
        cache_salt: str | None = None,
        lora: str | None = None,
    ) -> int:
        """Queue a request and return its id. Lower priorities go first."""
        scheduling = scheduling or SchedulingParams()
        for name in ("buffer_response", "max_queue_ms"):
            if getattr(scheduling, name):
                raise InvalidRequestError(f"{name} needs AsyncLLMEngine, which has timers.", name)
        return self._add(prompt, params, priority, scheduling.to_targets(streamed=True), cache_salt, lora)

    def abort_request(self, request_id: int) -> None:
        """Drop a request in any state. It gives no further output."""
        with self._changing():
            self._forget(request_id)
            self._unclaimed = [output for output in self._unclaimed if output.request_id != request_id]

    def has_unfinished_requests(self) -> bool:
        return bool(self._unfinished or self._unclaimed or self._failures)

    def step(self) -> list[RequestOutput]:
        """Run one step, and return an output for each new token. After Ctrl-C, the next call has them."""
        self._run_step()
        outputs, self._unclaimed = self._unclaimed, []
        return outputs

    def generate(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams | None = None,
        *,
        priority: int = 0,
        cache_salt: str | None = None,
        lora: str | None = None,
    ) -> list[RequestOutput]:
        """Whole outputs, by prompt and choice. What other requests produce meanwhile is kept for the next `step`."""
        if isinstance(prompts, str | Chat):
            raise InvalidRequestError("generate takes a list of prompts, not a single one.", "prompts")
        parts: dict[int, list[RequestOutput]] = {}
        try:
            for prompt in prompts:
                parts[self._add(prompt, params, priority, Targets(), cache_salt, lora)] = []
            while not self._unfinished.keys().isdisjoint(parts):
                self._run_step()
        finally:
            with self._changing():
                for request_id in parts:
                    self._forget(request_id)
                others: list[RequestOutput] = []
                for output in self._unclaimed:
                    parts.get(output.request_id, others).append(output)
                self._unclaimed = others
        return [whole for outputs in parts.values() for whole in join_choices(outputs)]

    def embed(
        self,
        inputs: EmbeddingInputs,
        params: PoolingParams | None = None,
        *,
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> list[EmbeddingOutput]:
        """An embedding for each text or list of token ids."""
        job = Embedding(self._pooling, inputs, params or PoolingParams(), "inputs")
        return self._pool(job, priority, cache_salt)

    def score(
        self,
        queries: Texts,
        documents: Texts,
        params: PoolingParams | None = None,
        *,
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> list[ScoreOutput]:
        """A score for each document, against one query for all or one for each."""
        texts = NamedTexts.of("queries", queries), NamedTexts.of("documents", documents)
        return self._pool(Scoring.by(self._pooling, *texts, params or PoolingParams()), priority, cache_salt)

    def _pool(self, job: PoolingJob[T], priority: int, cache_salt: str | None) -> list[T]:
        """Runs a job to its end. If that is cut short, the next call resets the core, which has no other requests."""
        check_priority(priority, self._policy)
        first_id = self._next_id
        submission = PoolingSubmission(job=job, priority=priority, targets=Targets(), cache_salt=cache_salt)
        self._next_id += submission.choices
        processors = self._inputs.create(first_id, submission)
        outputs: dict[int, RequestOutput] = {}
        try:
            with self._changing():
                for processor in processors:
                    self._core.add(processor.request)
            while len(outputs) < len(processors):
                with self._changing():
                    for pooled in self._core.step().pooled:
                        index = pooled.request_id - first_id
                        outputs[index] = processors[index].advance(pooled, priority)
        except BaseException:
            self._needs_recovery = True
            raise
        return job.results([outputs[index] for index in range(len(processors))])

    def _add(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        priority: int,
        targets: Targets,
        cache_salt: str | None,
        lora: str | None,
    ) -> int:
        check_priority(priority, self._policy)
        params, adapter = params or SamplingParams(), self._inputs.loras.find(lora)
        submission = Submission([prompt], params, priority, targets, cache_salt=cache_salt, lora=adapter)
        request_id = self._next_id
        self._next_id += submission.choices
        processors = self._inputs.create(request_id, submission)
        if submission.is_guided:
            self._inputs.constrain(processors, submission)
        if grammar := processors[0].request.grammar:
            self._core.compiler = self._core.compiler or GrammarCompiler(self._inputs.vocabulary())
            with blaming(submission.grammar_param):
                self._core.compiler.compile_now(grammar)
        clock = PhaseClock(submission.arrival_s, submission.choices)
        try:
            with self._changing():
                for processor in processors:
                    choice_id, stopwatch = processor.request.request_id, Stopwatch(submission.arrival_s, targets)
                    self._core.add(processor.request)
                    self._choices[choice_id] = _Unfinished(submission, processor, stopwatch, clock)
                    self._unfinished.setdefault(request_id, set()).add(choice_id)
        except BaseException:
            self.abort_request(request_id)  # the caller never learns its id
            raise
        return request_id

    def _run_step(self) -> None:
        """The outputs go to `_unclaimed`, where they outlast Ctrl-C and one request's error."""
        with self._changing():
            report = self._core.step()
            for move in report.moves:
                if choice := self._choices.get(move.sequence_id):
                    choice.clock.note_move(choice.processor.index, move.preemption, report.planned_s)
            for token in report.tokens:
                if choice := self._choices.get(token.request_id):  # else a stop string ended it, earlier in this step
                    self._unclaimed.append(output := choice.advance(token))
                    if output.finish_reason:
                        self._drop(output.request_id, token.request_id)
                    else:
                        choice.tokens.append(token)
            failures = {key: blame("structured_outputs", why) for key, why in report.failures.items()}
            failures |= {key: InvalidRequestError(why, "messages") for key, why in report.bad_images.items()}
            for choice_id, failure in failures.items():
                if choice := self._choices.get(choice_id):
                    self._forget(choice_id - choice.processor.index, failure)
        if self._failures:
            errors, self._failures = self._failures, {}
            problems = " ".join(f"{error} (request {request_id})" for request_id, error in errors.items())
            raise InvalidRequestError(problems, next(iter(errors.values())).param)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Guards a change of state. Ctrl-C waits for its end. If an exception cuts it short, the next recovers."""
        with ctrl_c_put_off(unless_repeated=True):
            if self._needs_recovery:
                self._recover()
            self._needs_recovery = True
            yield
            self._needs_recovery = False

    def _recover(self) -> None:
        """Takes each choice back to its last whole output. It may itself be cut short, and run again."""
        if self._unclaimed:
            last = self._unclaimed[-1]
            choice = self._choices.get(last.request_id + last.index)
            if choice and (last.finish_reason or last.completion_tokens > len(choice.tokens)):
                self._unclaimed.pop()  # its token was not noted, and will be sampled again
        self._core.reset()  # the step may have counted KV that it never wrote
        unfinished: dict[int, set[int]] = {}
        for choice_id, choice in self._choices.items():
            if choice.processor.completion_tokens != len(choice.tokens):
                choice.processor = self._rebuilt(choice)
            self._core.add(choice.processor.remainder())
            unfinished.setdefault(choice_id - choice.processor.index, set()).add(choice_id)
        self._unfinished = unfinished

    def _rebuilt(self, choice: _Unfinished) -> SequenceProcessor[NewToken]:
        """A new output processor, in place of one that has taken in a token too many, or half of one."""
        old, submission = choice.processor, choice.submission
        seeded = replace(submission, params=replace(submission.params, seed=0))  # or it would use up a random seed
        processor = self._inputs.create(old.request.request_id - old.index, seeded)[old.index]
        processor.request = old.request
        for token in choice.tokens:
            processor.advance(token, submission.priority)
        return processor

    def _forget(self, request_id: int, failure: InvalidRequestError | None = None) -> None:
        if failure is None:
            self._failures.pop(request_id, None)
        else:
            self._failures[request_id] = failure
        for choice_id in list(self._unfinished.get(request_id, ())):
            self._drop(request_id, choice_id)

    def _drop(self, request_id: int, choice_id: int) -> None:
        del self._choices[choice_id]
        self._unfinished[request_id].remove(choice_id)
        if not self._unfinished[request_id]:
            del self._unfinished[request_id]
        self._core.abort(choice_id)
