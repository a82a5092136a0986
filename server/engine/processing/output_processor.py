"""The way out: turns each token from the engine core into a `RequestOutput`, with its text and logprobs."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Generic, TypeVar

import msgspec

from headway.engine.process.messages import EngineCoreRequest, NewToken
from headway.engine.processing.detokenizer import Detokenizer, Stops, StopScanner, spans_in
from headway.engine.processing.outputs import Logprob, RequestOutput
from headway.engine.processing.submission import Submission
from headway.engine.processing.tokenizer import Tokenizer
from headway.sampling.sampler import Sample
from headway.text import well_formed
from headway.turns import in_turns

Result = TypeVar("Result")


class SequenceProcessor(ABC, Generic[Result]):
    """Holds the core's request for one sequence, and makes an output of each result that the core gives for it."""

    __slots__ = ("index", "request")

    def __init__(self, request: EngineCoreRequest, index: int) -> None:
        self.request = request
        self.index = index

    @property
    def is_first_of_its_prompt(self) -> bool:
        """A prompt is computed and counted once, however many choices it has."""
        return True

    @property
    def completion_tokens(self) -> int:
        return 0

    def remainder(self) -> EngineCoreRequest:
        """The request with its output so far, for a core that has lost it."""
        return self.request

    def prepare_prompt(self, first: Result, /) -> None:
        """Does the long part of advancing by the first result ahead, if it has one."""

    @abstractmethod
    def advance(self, result: Result, priority: int, /) -> RequestOutput: ...


class OutputProcessor(SequenceProcessor[NewToken]):
    """Makes one choice's outputs, token by token. A stop string finishes it here, and the caller then aborts it."""

    def __init__(
        self,
        request: EngineCoreRequest,
        index: int,
        submission: Submission,
        prompt_text: str | None,
        stops: Stops,
        tokenizer: Tokenizer,
    ) -> None:
        super().__init__(request, index)
        self._params = params = submission.params
        self._shows_prompt = submission.echo or params.prompt_logprobs is not None
        self._prompt_text = prompt_text if self._shows_prompt else None
        self._spells_top = submission.spells_top
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(
            tokenizer, request.token_ids, skip_special=params.skip_special_tokens, markers=submission.markers
        )
        self._stops = stops
        preamble = submission.preamble_after(request.token_ids) if stops and submission.preamble_after else None
        self._scanner = StopScanner(stops, keep_stop=params.include_stop_str_in_output, preamble=preamble)
        self._token_ids: list[int] = []
        self._cached_tokens = 0
        self._shown_prompt: tuple[str, tuple[Logprob, ...]] | None = None

    @property
    def is_first_of_its_prompt(self) -> bool:
        return self.index % self._params.n == 0

    @property
    def completion_tokens(self) -> int:
        return len(self._token_ids)

    @property
    def tokens_left(self) -> int:
        return self.request.max_length - self.request.prompt_length - self.completion_tokens

    def remainder(self) -> EngineCoreRequest:
        return msgspec.structs.replace(self.request, token_ids=self.request.token_ids + self._token_ids)

    def prepare_prompt(self, first: NewToken) -> None:
        """That part is the prompt's text and logprobs."""
        token_ids = self.request.token_ids
        text = well_formed(self._prompt_text) if self._prompt_text else self._tokenizer.decode(token_ids)
        spans = spans_in(text, token_ids, self._tokenizer) if first.prompt_scores else []
        self._shown_prompt = text, tuple(map(self._logprob, in_turns(first.prompt_scores, every=32), spans[1:]))

    def advance(self, token: NewToken, priority: int) -> RequestOutput:
        sample, is_first = token.sample, not self._token_ids
        if is_first:
            self._cached_tokens = token.cached_tokens
        self._token_ids.append(sample.token_id)
        text, span = self._text(token)
        logprobs = () if sample.logprob is None else (self._logprob(sample, span),)
        output = RequestOutput(
            request_id=token.request_id - self.index,
            index=self.index,
            text=text,
            token_ids=(sample.token_id,),
            logprobs=logprobs,
            finish_reason="stop" if self._scanner.found else token.finish_reason,
            stop_reason=self._scanner.found or self._stop_token_id(token),
            prompt_tokens=self.request.prompt_length,
            cached_tokens=self._cached_tokens,
            completion_tokens=self.completion_tokens,
            priority=priority,
            queue_ms=1000 * (token.first_scheduled_s - self.request.arrival_s),
            preemptions=token.preemptions,
            prompt_token_ids=tuple(self.request.token_ids) if is_first else (),
        )
        return self._with_prompt(output, token) if is_first and self._shows_prompt else output

    def _text(self, token: NewToken) -> tuple[str, tuple[int, int]]:
        """The text that can be released now, and the token's place in the whole text."""
        detokenizer, token_id = self._detokenizer, token.sample.token_id
        if token.finish_reason == "stop" and not self._params.include_stop_str_in_output:
            text, span = "", (detokenizer.length, detokenizer.length)
        else:
            text, span = detokenizer.add(token_id) or self._stops.stand_in_for(token_id), detokenizer.span
        text += detokenizer.flush() if token.finish_reason else ""
        may_stop = self.completion_tokens > self._params.min_tokens
        return self._scanner.add(text, may_stop=may_stop, is_last=bool(token.finish_reason)), span

    def _stop_token_id(self, token: NewToken) -> int | None:
        is_asked_for = token.finish_reason == "stop" and token.sample.token_id in self._params.stop_token_ids
        return token.sample.token_id if is_asked_for else None

    def _with_prompt(self, output: RequestOutput, token: NewToken) -> RequestOutput:
        if not self._shown_prompt:
            self.prepare_prompt(token)
        assert self._shown_prompt
        (text, scores), self._shown_prompt = self._shown_prompt, None
        output = replace(output, prompt_text=text, prompt_logprobs=scores)
        if self._params.max_tokens == 0:  # the core ends a sequence only with a token
            nothing = replace(output, text="", token_ids=(), logprobs=(), completion_tokens=0)
            return replace(nothing, finish_reason="length", stop_reason=None)
        return output

    def _logprob(self, sample: Sample, span: tuple[int, int]) -> Logprob:
        spell, (offset, end) = self._tokenizer.token_bytes, span
        assert sample.logprob is not None
        return Logprob(
            token_id=sample.token_id,
            token_bytes=spell(sample.token_id),
            logprob=sample.logprob,
            text_offset=offset,
            text_end=end,
            rank=sample.rank,
            top=tuple(
                Logprob(token_id=token_id, token_bytes=spell(token_id), logprob=logprob, text_offset=offset)
                for token_id, logprob in (sample.top_logprobs if self._spells_top else ())
            ),
            top_logprobs=sample.top_logprobs,
        )
