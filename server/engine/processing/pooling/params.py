"""The settings of a request for embeddings or scores, and its results."""

from dataclasses import dataclass

from headway.errors import InvalidRequestError
from headway.sampling.params import check_integer

WHOLE_CONTEXT = -1


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """As in docs/embeddings.md. None means the model's own way. Bad values raise `InvalidRequestError`."""

    dimensions: int | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None
    add_special_tokens: bool = True

    def __post_init__(self) -> None:
        for name in ("dimensions", "truncate_prompt_tokens", "max_tokens_per_query", "max_tokens_per_doc"):
            if (value := getattr(self, name)) is not None:
                check_integer(name, value, WHOLE_CONTEXT if name == "truncate_prompt_tokens" else 1)
        if self.truncate_prompt_tokens == 0:
            problem = "truncate_prompt_tokens can't be 0. Give the tokens to keep, or -1 for the context length."
            raise InvalidRequestError(problem, "truncate_prompt_tokens")
        for name, kind in (("use_activation", bool | None), ("add_special_tokens", bool)):
            if not isinstance(value := getattr(self, name), kind):
                raise InvalidRequestError(f"{name} must be true or false, not {value!r:.80}.", name)


@dataclass(frozen=True, slots=True, kw_only=True)
class EmbeddingOutput:
    embedding: list[float]
    prompt_tokens: int


@dataclass(frozen=True, slots=True, kw_only=True)
class ScoreOutput:
    score: float
    prompt_tokens: int  # of the query and the document
