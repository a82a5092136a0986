"""The engine in the caller's own process and thread."""

import logging
import time
from collections.abc import Iterable

from headway.engine.config import EngineConfig
from headway.engine.outputs import OutputBuilder, RequestOutput
from headway.engine.requests import Chat, Prompt, RequestFactory, check_priority
from headway.engine.tokenizer import load_tokenizer, read_chat_template
from headway.errors import InvalidRequestError
from headway.sampling.params import SamplingParams

logger = logging.getLogger(__name__)


class LLMEngine:
    """Add requests and call `step` until they finish, or let `generate` do both. Use it from one thread at a time."""

    def __init__(self, config: EngineConfig) -> None:
        from headway.engine.loading import load_core  # imported late: torch takes seconds

        chat_template = read_chat_template(config.chat_template)
        self._core, model = load_core(config)
        tokenizer = load_tokenizer(model.folder, chat_template, optional=config.load_format == "dummy")
        self._factory = RequestFactory(config, model, tokenizer)
        self._policy = config.scheduling_policy
        self._builders: dict[int, OutputBuilder] = {}
        self._unclaimed: list[RequestOutput] = []
        self.max_model_len = model.max_model_len
        for level, line in model.log:
            logger.log(level, line)

    def add_request(self, prompt: Prompt, params: SamplingParams | None = None, *, priority: int = 0) -> int:
        """Queue a request and return its id. Lower priorities go first."""
        check_priority(priority, self._policy)
        builder = self._factory.create(prompt, params or SamplingParams(), priority, time.monotonic())
        self._core.add(builder.request)
        self._builders[builder.request.request_id] = builder
        return builder.request.request_id

    def abort_request(self, request_id: int) -> None:
        """Drop a request in any state. It gives no further output."""
        self._forget(request_id)
        self._unclaimed = [output for output in self._unclaimed if output.request_id != request_id]

    def has_unfinished_requests(self) -> bool:
        return bool(self._builders or self._unclaimed)

    def step(self) -> list[RequestOutput]:
        """Run one step, and return an output for each new token."""
        outputs, self._unclaimed = self._unclaimed + self._run_step(), []
        return outputs

    def generate(
        self, prompts: Iterable[Prompt], params: SamplingParams | None = None, *, priority: int = 0
    ) -> list[RequestOutput]:
        """Whole outputs, in the prompts' order. What other requests produce meanwhile is kept for the next `step`."""
        if isinstance(prompts, str | Chat):
            raise InvalidRequestError("generate takes a list of prompts, not a single one.", "prompts")
        parts: dict[int, list[RequestOutput]] = {}
        try:
            for prompt in prompts:
                parts[self.add_request(prompt, params, priority=priority)] = []
            while not self._builders.keys().isdisjoint(parts):
                for output in self._run_step():
                    parts.get(output.request_id, self._unclaimed).append(output)
        finally:
            for request_id in parts:
                self._forget(request_id)
        return [RequestOutput.join(outputs) for outputs in parts.values()]

    def _run_step(self) -> list[RequestOutput]:
        try:
            tokens = self._core.step().tokens
        except BaseException:
            # Ctrl-C, say. The step counted KV that it never wrote, so the requests recompute theirs.
            self._core.reset()
            for builder in self._builders.values():
                self._core.add(builder.remainder())
            raise
        outputs = [self._builders[token.request_id].advance(token) for token in tokens]
        for output in outputs:
            if output.finish_reason:
                self._forget(output.request_id)
        return outputs

    def _forget(self, request_id: int) -> None:
        self._builders.pop(request_id, None)
        self._core.abort(request_id)
