"""The engine in the caller's own process and thread."""

import logging
import time
from collections.abc import Iterable

from headway.engine.builder import OutputBuilder
from headway.engine.chat import Chat
from headway.engine.compiler import GrammarCompiler
from headway.engine.config import EngineConfig
from headway.engine.outputs import RequestOutput, Stopwatch, join_choices
from headway.engine.requests import RequestFactory
from headway.engine.submission import Prompt, Submission, check_priority
from headway.engine.tokenizer import load_tokenizer, read_chat_template
from headway.errors import InvalidRequestError, StartupError
from headway.sampling.grammar import blame, blaming
from headway.sampling.params import SamplingParams
from headway.scheduling.targets import SchedulingParams, Targets

logger = logging.getLogger(__name__)


class LLMEngine:
    """Add requests and call `step` until they finish, or let `generate` do both. Use it from one thread at a time."""

    def __init__(self, config: EngineConfig) -> None:
        from headway.engine.loading import load_core  # imported late: torch takes seconds

        for name in ("buffer_response", "max_num_queued_reqs", "max_num_queued_tokens", "engine_timeout_s"):
            if getattr(config, name) != getattr(EngineConfig, name):
                raise StartupError(f"{name} needs AsyncLLMEngine: LLMEngine has no timers and turns nothing away.")
        chat_template = read_chat_template(config.chat_template)
        self._core, model = load_core(config)
        tokenizer = load_tokenizer(
            model.folder,
            chat_template,
            optional=config.load_format == "dummy",
            trust_remote_code=config.trust_remote_code,
        )
        self._factory = RequestFactory(config, model, tokenizer)
        self._policy = config.scheduling_policy
        self._next_id = 0
        self._unfinished: dict[int, set[int]] = {}  # each request's choices, by their ids in the core
        self._choices: dict[int, tuple[OutputBuilder, Stopwatch]] = {}
        self._unclaimed: list[RequestOutput] = []
        self.max_model_len = model.max_model_len
        for level, line in model.log:
            logger.log(level, line)

    def add_request(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        priority: int = 0,
        scheduling: SchedulingParams | None = None,
        cache_salt: str | None = None,
    ) -> int:
        """Queue a request and return its id. Lower priorities go first."""
        scheduling = scheduling or SchedulingParams()
        for name in ("buffer_response", "max_queue_ms"):
            if getattr(scheduling, name):
                raise InvalidRequestError(f"{name} needs AsyncLLMEngine, which has timers.", name)
        return self._add(prompt, params, priority, scheduling.to_targets(streamed=True), cache_salt)

    def abort_request(self, request_id: int) -> None:
        """Drop a request in any state. It gives no further output."""
        self._forget(request_id)
        self._unclaimed = [output for output in self._unclaimed if output.request_id != request_id]

    def has_unfinished_requests(self) -> bool:
        return bool(self._unfinished or self._unclaimed)

    def step(self) -> list[RequestOutput]:
        """Run one step, and return an output for each new token."""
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
    ) -> list[RequestOutput]:
        """Whole outputs, by prompt and choice. What other requests produce meanwhile is kept for the next `step`."""
        if isinstance(prompts, str | Chat):
            raise InvalidRequestError("generate takes a list of prompts, not a single one.", "prompts")
        parts: dict[int, list[RequestOutput]] = {}
        try:
            for prompt in prompts:
                parts[self._add(prompt, params, priority, Targets(), cache_salt)] = []
            while not self._unfinished.keys().isdisjoint(parts):
                self._run_step()
        finally:
            for request_id in parts:
                self._forget(request_id)
            outputs, self._unclaimed = self._unclaimed, []
            for output in outputs:
                parts.get(output.request_id, self._unclaimed).append(output)
        return [whole for outputs in parts.values() for whole in join_choices(outputs)]

    def _add(
        self, prompt: Prompt, params: SamplingParams | None, priority: int, targets: Targets, cache_salt: str | None
    ) -> int:
        check_priority(priority, self._policy)
        submission = Submission([prompt], params or SamplingParams(), priority, targets, cache_salt=cache_salt)
        request_id = self._next_id
        self._next_id += submission.choices
        builders = self._factory.create(request_id, submission)
        if submission.is_guided:
            self._factory.constrain(builders, submission)
        if grammar := builders[0].request.grammar:
            self._core.compiler = self._core.compiler or GrammarCompiler(self._factory.vocabulary())
            with blaming(submission.grammar_param):
                self._core.compiler.compile_now(grammar)
        for builder in builders:
            choice_id = builder.request.request_id
            self._core.add(builder.request)
            self._choices[choice_id] = builder, Stopwatch(submission.arrival_s, targets)
            self._unfinished.setdefault(request_id, set()).add(choice_id)
        return request_id

    def _run_step(self) -> None:
        """The outputs go to `_unclaimed`, where they outlast one request's error."""
        try:
            report = self._core.step()
        except BaseException:
            # Ctrl-C, say. The step counted KV that it never wrote, so the requests recompute theirs.
            self._core.reset()
            for builder, _ in self._choices.values():
                self._core.add(builder.remainder())
            raise
        for token in report.tokens:
            if token.request_id in self._choices:  # else a stop string ended it, earlier in this step
                builder, stopwatch = self._choices[token.request_id]
                self._unclaimed.append(output := stopwatch.stamp(builder.advance(token), time.monotonic()))
                if output.finish_reason:
                    self._drop(output.request_id, token.request_id)
        failed = {choice_id - self._choices[choice_id][0].index: why for choice_id, why in report.failures.items()}
        for request_id in failed:
            self._forget(request_id)
        if failed:
            raise blame("structured_outputs", " ".join(f"{why} (request {number})" for number, why in failed.items()))

    def _forget(self, request_id: int) -> None:
        for choice_id in list(self._unfinished.get(request_id, ())):
            self._drop(request_id, choice_id)

    def _drop(self, request_id: int, choice_id: int) -> None:
        del self._choices[choice_id]
        self._unfinished[request_id].remove(choice_id)
        if not self._unfinished[request_id]:
            del self._unfinished[request_id]
        self._core.abort(choice_id)
