"""The body of /v1/completions."""

from typing import Annotated, Any

from pydantic import Field

from headway.api.schemas.body import Many, TokenIds, must_be
from headway.api.schemas.generation import ChoicesRequest, LogprobCount
from headway.engine.processing.submission import Prompt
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
