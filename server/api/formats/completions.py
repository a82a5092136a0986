"""The replies of /v1/completions."""

from headway.api.formats.choices import ChoicesFormat
from headway.api.formats.logprobs import LogprobStyle
from headway.api.model import ServedModel
from headway.api.schemas.completions import CompletionRequest
from headway.api.wire import Json
from headway.engine.processing.outputs import RequestOutput


class CompletionFormat(ChoicesFormat):
    id_prefix = "cmpl-"
    whole_object = event_object = "text_completion"

    def __init__(self, body: CompletionRequest, model: ServedModel, prompts: int) -> None:
        super().__init__(body, model, prompts)
        self._echo = bool(body.echo)
        self._logprob_style = None if body.logprobs is None else self._style(body.logprobs)
        self._echo_lengths: dict[int, int] = {}

    def _about_prompt(self, first: RequestOutput) -> Json:
        return {}  # each choice has its own

    def _opening(self) -> Json:
        return self._no_news() if self._choices > 1 else {}

    def _whole_fields(self, output: RequestOutput) -> Json:
        return self._no_news() | self._new_fields(output)

    def _new_fields(self, output: RequestOutput) -> Json:
        text = output.prompt_text + output.text if self._echo else output.text
        fields = self._prompt_fields(output)
        if self._logprob_style and (output.logprobs or output.prompt_token_ids):
            fields["logprobs"] = self._logprobs(output, self._logprob_style)
        return {"text": text, **fields} if text or fields else {}

    def _no_news(self) -> Json:
        return {"text": ""}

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
