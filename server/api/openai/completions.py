"""/v1/completions: its body and its adapter."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field

from headway.api.generation.adapter import ServedModel
from headway.api.http.schema import Many, TokenIds, must_be
from headway.api.http.wire import Json
from headway.api.openai.choices import ChoicesAdapter, ChoicesRequest
from headway.api.openai.common import LogprobCount, LogprobStyle
from headway.engine.processing.outputs import RequestOutput
from headway.engine.processing.submission import Prompt, Submission
from headway.errors import InvalidRequestError

DEFAULT_MAX_TOKENS = 16


class CompletionRequest(ChoicesRequest):
    prompt: Annotated[
        str | TokenIds | Many[str] | Many[TokenIds], must_be("a string or a list of token ids, or a list of either")
    ]
    max_tokens: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    logprobs: LogprobCount | None = None
    echo: bool | None = None

    def to_prompts(self) -> list[Prompt]:
        prompt: Any = self.prompt
        is_list = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return list(prompt) if is_list else [prompt]

    def _default_max_tokens(self, the_models: int | None) -> int | None:
        return min(DEFAULT_MAX_TOKENS, the_models or DEFAULT_MAX_TOKENS)

    def _sampling_fields(self) -> dict[str, Any]:
        fields = super()._sampling_fields() | {"logprobs": self.logprobs}
        if self.echo and (self.logprobs is not None or fields["max_tokens"] == 0):
            fields["prompt_logprobs"] = max(self.logprobs or 0, self.prompt_logprobs or 0)
        if fields["max_tokens"] == 0 and fields["prompt_logprobs"] is None:
            raise InvalidRequestError("max_tokens may be 0 only with echo or prompt_logprobs.", "max_tokens")
        return fields


class CompletionAdapter(ChoicesAdapter):
    path = "/v1/completions"
    operation = "create_completion"
    body_type = CompletionRequest
    id_prefix = "cmpl-"
    whole_object = event_object = "text_completion"
    no_text: ClassVar[Json] = {"text": ""}

    def __init__(self, body: CompletionRequest, model: ServedModel, submission: Submission) -> None:
        self._echo = bool(body.echo)
        submission = replace(submission, prompts=body.to_prompts(), echo=self._echo)
        if constraint := body.to_constraint():
            params = replace(submission.params, structured_outputs=constraint.form)
            submission = replace(submission, params=params, grammar_param=constraint.param)
        super().__init__(body, model, submission)
        self._logprob_style = None if body.logprobs is None else self._style(body.logprobs)
        self._echo_lengths: dict[int, int] = {}

    def _about_prompt(self, first: RequestOutput) -> Json:
        return {}  # each choice has its own

    def _opening(self) -> Json:
        return self.no_text if self._choices > 1 else {}

    def _whole_fields(self, output: RequestOutput) -> Json:
        return self.no_text | self._new_fields(output)

    def _new_fields(self, output: RequestOutput) -> Json:
        text = output.prompt_text + output.text if self._echo else output.text
        fields = self._prompt_fields(output)
        if self._logprob_style and (output.logprobs or output.prompt_token_ids):
            fields["logprobs"] = self._logprobs(output, self._logprob_style)
        return {"text": text, **fields} if text or fields else {}

    def _logprobs(self, output: RequestOutput, style: LogprobStyle) -> Json:
        if not (self._echo and output.prompt_token_ids):
            return style.as_columns(output.logprobs, text_start=self._echo_lengths.get(output.index, 0))
        self._echo_lengths[output.index] = len(output.prompt_text)
        first_id = output.prompt_token_ids[0]
        first: Json = {
            "tokens": style.spelling(first_id),
            "token_logprobs": None,
            "top_logprobs": None,
            "text_offset": _first_offset(output, self._model.tokenizer.token_bytes(first_id)),
        }
        prompt = style.as_columns(output.prompt_logprobs)
        answer = style.as_columns(output.logprobs, text_start=len(output.prompt_text))
        return {name: [value, *prompt[name], *answer[name]] for name, value in first.items()}


def _first_offset(output: RequestOutput, token_bytes: bytes) -> int:
    """0, unless the prompt opens with characters that the tokenizer drops."""
    end = output.prompt_logprobs[0].text_offset if output.prompt_logprobs else None
    return max(output.prompt_text.find(token_bytes.decode(errors="ignore"), 0, end), 0)
