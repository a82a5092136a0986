"""A pooling request's way through an engine: a submission whose choices are its inputs, each with one output."""

import math
from collections.abc import AsyncIterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from headway.engine.config import EngineConfig
from headway.engine.pooling import PoolingSpec
from headway.engine.process.messages import EngineCoreRequest, EngineInfo, Pooled, Vocabulary
from headway.engine.processing.input_processor import InputProcessor, shared_scope_of
from headway.engine.processing.output_processor import SequenceProcessor
from headway.engine.processing.outputs import RequestOutput
from headway.engine.processing.pooling.fitting import InputFitter
from headway.engine.processing.pooling.jobs import PoolingJob, wrong_method
from headway.engine.processing.pooling.text_encoder import TextEncoder
from headway.engine.processing.submission import CHARACTERS_PER_CHOICE, Submission
from headway.engine.processing.tokenizer import NoTokenizer, Tokenizer
from headway.errors import InvalidRequestError
from headway.sampling.params import SamplingParams

NO_SAMPLING = SamplingParams()


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingSubmission(Submission):
    """A request for embeddings or scores. It has a `job` in place of prompts."""

    job: PoolingJob[Any]
    max_tokens: float = math.inf  # in all its inputs
    prompts: tuple[()] = field(default=(), kw_only=True)
    params: SamplingParams = field(default=NO_SAMPLING, kw_only=True)

    choices_in_a_message: ClassVar[int] = 32  # about half a millisecond of the event loop's time
    samples: ClassVar[bool] = False

    @property
    def choices(self) -> int:
        return self.job.inputs

    @property
    def choices_param(self) -> str:
        return self.job.param

    @property
    def size(self) -> int:
        return self.job.size + CHARACTERS_PER_CHOICE * (self.choices - 1)


class PoolingOutputProcessor(SequenceProcessor[Pooled]):
    """Makes an input's one output, which has numbers and no token."""

    __slots__ = ()

    def advance(self, pooled: Pooled, priority: int, /) -> RequestOutput:
        return RequestOutput(
            request_id=pooled.request_id - self.index,
            index=self.index,
            text="",
            token_ids=(),
            logprobs=(),
            finish_reason="stop",
            prompt_tokens=self.request.prompt_length,
            cached_tokens=pooled.cached_tokens,
            completion_tokens=0,
            priority=priority,
            queue_ms=1000 * (pooled.first_scheduled_s - self.request.arrival_s),
            preemptions=pooled.preemptions,
            pooled=pooled.values,
        )


class PoolingInputProcessor(InputProcessor):
    """A pooling model's `InputProcessor`, which takes only a `PoolingSubmission`."""

    def __init__(self, config: EngineConfig, info: EngineInfo, tokenizer: Tokenizer, spec: PoolingSpec) -> None:
        super().__init__(config, info, tokenizer)
        self._spec = spec
        # A cached prefix has no hidden states, so it serves only a model that needs none but the last.
        self._shares_prefixes = config.enable_prefix_caching and spec.method == "last" and info.cached_tokens > 0
        self._encoder = TextEncoder(tokenizer, lowercases=spec.lowercases)

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(NoTokenizer().to_json(), self._vocab_size, [])  # no request will have a grammar

    def create(self, request_id: int, submission: Submission) -> list[PoolingOutputProcessor]:
        if not isinstance(submission, PoolingSubmission):
            raise wrong_method("generate", self._spec)
        fitter = InputFitter(self._encoder, submission.job.params, self._max_model_len, self._vocab_size)
        cache_scope = shared_scope_of(submission) if self._shares_prefixes else None
        processors, tokens, no_stops = [], 0, frozenset[int]()
        for index, (token_ids, second_segment) in enumerate(submission.job.fitted(fitter)):
            while len(token_ids) > 1 and token_ids[-1] == self._spec.padding_id:
                token_ids.pop()
            if (tokens := tokens + len(token_ids)) > submission.max_tokens:
                problem = f"A request's inputs may have at most {submission.max_tokens} tokens in all."
                raise InvalidRequestError(f"{problem} The first {index + 1} of these have more.", submission.job.param)
            request = EngineCoreRequest(
                request_id=request_id + index,
                token_ids=token_ids,
                prompt_length=len(token_ids),
                max_length=len(token_ids) + 1,
                stop_token_ids=no_stops,
                params=NO_SAMPLING,
                seed=0,
                priority=submission.priority,
                arrival_s=submission.arrival_s,
                targets=submission.targets,
                tenant=submission.tenant,
                cache_scope=cache_scope,
                second_segment=second_segment,
            )
            processors.append(PoolingOutputProcessor(request, index))
        return processors


def input_processor_for(config: EngineConfig, info: EngineInfo, tokenizer: Tokenizer) -> InputProcessor:
    if info.pooling:
        return PoolingInputProcessor(config, info, tokenizer, info.pooling)
    return InputProcessor(config, info, tokenizer)


async def outputs_in_order(request: AsyncIterable[RequestOutput]) -> list[RequestOutput]:
    """Waits for a pooling request's outputs, and gives them in the order of its inputs."""
    by_index = {output.index: output async for output in request}
    return list(map(by_index.__getitem__, range(len(by_index))))
