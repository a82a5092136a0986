"""The kinds of pooling request: which inputs each gives the model, and what it makes of the model's numbers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from headway.engine.pooling import PoolingSpec
from headway.engine.processing.outputs import RequestOutput
from headway.engine.processing.pooling.fitting import MAX_COUNTED_TOKENS, Fitted, InputFitter, Place
from headway.engine.processing.pooling.params import EmbeddingOutput, PoolingParams, ScoreOutput
from headway.errors import InvalidRequestError, RequestFailedError
from headway.turns import give_way, in_turns, slices

NUMBERS_IN_A_SLICE = 2**13  # writing them as JSON takes about a millisecond
# The executor measures work in characters to tokenize. Writing out a result, and its numbers, is converted by these.
CHARACTERS_PER_RESULT, NUMBERS_PER_CHARACTER = 10, 5
MIN_NORM = 1e-12  # as in torch's `normalize`

EmbeddingInputs = str | Sequence[int] | Sequence[str] | Sequence[Sequence[int]]
Texts = str | Sequence[str]
Result = TypeVar("Result")


class NamedTexts(NamedTuple):
    """Texts, with the name of the field that they came in, for errors."""

    param: str
    texts: Sequence[str]

    @staticmethod
    def of(param: str, given: Texts) -> "NamedTexts":
        texts = _as_list(param, [given] if isinstance(given, str) else given)
        if not all(isinstance(each, str) for each in in_turns(texts)):
            raise InvalidRequestError(f"{param} must be a string or a list of strings.", param)
        return NamedTexts(param, texts)


class PoolingJob(ABC, Generic[Result]):
    """What one request asks of a pooling model. Each of its inputs is a sequence to the core."""

    spec: PoolingSpec
    params: PoolingParams
    param: str  # the field that has its inputs, or its documents
    inputs: int
    size: int  # roughly, in characters to tokenize

    @property
    def results_size(self) -> int:
        """The work of making its results and writing them out, in the same measure."""
        return self.inputs * (CHARACTERS_PER_RESULT + self.spec.size // NUMBERS_PER_CHARACTER)

    @abstractmethod
    def fitted(self, fitter: InputFitter) -> Iterator[Fitted]:
        """Its inputs, in their order."""

    @abstractmethod
    def results(self, outputs: Sequence[RequestOutput]) -> list[Result]:
        """What the caller gets, from the output of each input in their order."""


class Embedding(PoolingJob[EmbeddingOutput]):
    """A vector for each text, or each list of token ids."""

    def __init__(self, spec: PoolingSpec | None, given: EmbeddingInputs, params: PoolingParams, param: str) -> None:
        if not spec or spec.task != "embed":
            raise wrong_method("embed", spec)
        _refuse_if_set(params, "max_tokens_per_query", "max_tokens_per_doc", belongs_to="scores")
        if (params.dimensions or 0) > spec.size:
            problem = f"dimensions is {params.dimensions}, but this model's embeddings have only {spec.size}."
            raise InvalidRequestError(problem, "dimensions")
        items = _as_list(param, [given] if isinstance(given, str) else given)
        self._items: list[Any] = [items] if isinstance(items[0], int) else items
        self._are_texts = isinstance(items[0], str)
        if not all(isinstance(each, str if self._are_texts else list | tuple) for each in in_turns(self._items)):
            raise InvalidRequestError(f"{param} must be a string or a list of token ids, or a list of either.", param)
        self.param = param
        self._normalizes = spec.normalizes if params.use_activation is None else params.use_activation
        self.params, self.inputs, self.size = params, len(self._items), sum(map(len, self._items))
        self.spec, self.dimensions = spec, params.dimensions or spec.dimensions or spec.size

    def fitted(self, fitter: InputFitter) -> Iterator[Fitted]:
        if self._are_texts:
            yield from _each_alone(fitter, NamedTexts(self.param, self._items), None, self.spec.prompt)
            return
        for number, token_ids in enumerate(self._items):
            give_way()
            yield fitter.token_ids(token_ids, Place(self.param, number))

    def vectors(self, outputs: Sequence[RequestOutput]) -> Iterator[NDArray[np.float32]]:
        """The outputs' embeddings, giving way in between."""
        for some in slices(outputs, max(1, NUMBERS_IN_A_SLICE // self.dimensions)):
            rows = _values_of(some)[:, : self.dimensions]
            yield from (_normalized(rows) if self._normalizes else rows).astype("<f4")

    def results(self, outputs: Sequence[RequestOutput]) -> list[EmbeddingOutput]:
        pairs = zip(self.vectors(outputs), outputs, strict=True)
        return [EmbeddingOutput(embedding=each.tolist(), prompt_tokens=output.prompt_tokens) for each, output in pairs]


class Scoring(PoolingJob[ScoreOutput]):
    """A score for each document: against the one query, or against the query at its own place."""

    def __init__(self, spec: PoolingSpec, queries: NamedTexts, documents: NamedTexts, params: PoolingParams) -> None:
        _refuse_if_set(params, "dimensions", belongs_to="embeddings")
        if len(queries.texts) not in (1, len(documents.texts)):
            raise InvalidRequestError(
                f"{queries.param} must have one text, or as many as {documents.param}, but they have "
                f"{len(queries.texts)} and {len(documents.texts)}.",
                queries.param,
            )
        self.spec, self._queries, self.documents, self.params = spec, queries, documents, params
        self.param = documents.param
        self.size = sum(map(len, queries.texts)) + sum(map(len, documents.texts))

    @staticmethod
    def by(spec: PoolingSpec | None, queries: NamedTexts, documents: NamedTexts, params: PoolingParams) -> "Scoring":
        """The kind of scoring that the model does."""
        if not spec:
            raise wrong_method("score", spec)
        return (CosineScoring if spec.task == "embed" else PairScoring)(spec, queries, documents, params)

    def _query_of(self, document: int) -> int:
        return document % len(self._queries.texts)


class PairScoring(Scoring):
    """A cross-encoder reads a query and a document as one input."""

    def __init__(self, spec: PoolingSpec, queries: NamedTexts, documents: NamedTexts, params: PoolingParams) -> None:
        super().__init__(spec, queries, documents, params)
        self.inputs = len(documents.texts)

    def fitted(self, fitter: InputFitter) -> Iterator[Fitted]:
        """How a pair is cut depends on which of its texts is longer, so both are read far enough to tell."""
        per_query, per_doc = self.params.max_tokens_per_query, self.params.max_tokens_per_doc
        queries = list(fitter.tokenize(*self._queries, per_query, self.spec.prompt, counts_to=MAX_COUNTED_TOKENS))
        documents = fitter.tokenize(*self.documents, per_doc, counts_to=max(map(len, queries)))
        for number, document in enumerate(documents):
            yield fitter.pair(queries[self._query_of(number)], document, Place(self.param, number))

    def results(self, outputs: Sequence[RequestOutput]) -> list[ScoreOutput]:
        scores = _values_of(outputs)[:, 0]
        if self.spec.activation == "sigmoid" and self.params.use_activation is not False:
            scores = np.exp(-np.logaddexp(0, -scores))
        pairs = in_turns(zip(scores.tolist(), outputs, strict=True))
        return [ScoreOutput(score=score, prompt_tokens=output.prompt_tokens) for score, output in pairs]


class CosineScoring(Scoring):
    """An embedding model reads each text alone, the queries first. A score is the cosine of two embeddings."""

    def __init__(self, spec: PoolingSpec, queries: NamedTexts, documents: NamedTexts, params: PoolingParams) -> None:
        super().__init__(spec, queries, documents, params)
        self.inputs = len(queries.texts) + len(documents.texts)

    def fitted(self, fitter: InputFitter) -> Iterator[Fitted]:
        yield from _each_alone(fitter, self._queries, self.params.max_tokens_per_query, self.spec.prompt)
        yield from _each_alone(fitter, self.documents, self.params.max_tokens_per_doc, self.spec.prompt)

    def results(self, outputs: Sequence[RequestOutput]) -> list[ScoreOutput]:
        results = []
        for number, document in enumerate(in_turns(outputs[len(self._queries.texts) :], every=32)):
            query = outputs[self._query_of(number)]
            one, other = _normalized(_values_of([query, document])[:, : self.spec.dimensions])
            cosine = max(-1.0, min(float((one * other).sum()), 1.0))  # rounding may take it just beyond
            results.append(ScoreOutput(score=cosine, prompt_tokens=query.prompt_tokens + document.prompt_tokens))
        return results


def wrong_method(method: str, spec: PoolingSpec | None) -> InvalidRequestError:
    """The error for a method of the Python engines that the model doesn't have."""
    if spec is None:
        use = "It generates text: use generate, or load it with runner='pooling'"
    elif spec.task == "embed":
        use = "It is an embedding model: use embed or score"
    else:
        use = "It is a reranker: use score"
    return InvalidRequestError(f"This model can't {method}. {use}.", "model", "unsupported_task")


def _as_list(param: str, given: object) -> list[Any]:
    if not isinstance(given, Sequence) or isinstance(given, bytes):
        raise InvalidRequestError(f"{param} must be a string or a list, not {given!r:.80}.", param)
    if not given:
        raise InvalidRequestError(f"{param} is an empty list.", param)
    return list(given)


def _refuse_if_set(params: PoolingParams, *names: str, belongs_to: str) -> None:
    for name in names:
        if getattr(params, name) is not None:
            raise InvalidRequestError(f"{name} is only for {belongs_to}.", name)


def _each_alone(fitter: InputFitter, named: NamedTexts, most: int | None, prompt: str) -> Iterator[Fitted]:
    for number, token_ids in enumerate(fitter.tokenize(*named, most, prompt)):
        yield fitter.text(token_ids, Place(named.param, number))


def _values_of(outputs: Sequence[RequestOutput]) -> NDArray[np.float64]:
    """A row for each output."""
    values = np.frombuffer(b"".join([each.pooled for each in outputs]), np.float32)
    if not np.isfinite(values).all():
        raise RequestFailedError("The model gave a number that isn't finite. Try --dtype float32.", "not_finite")
    return values.reshape(len(outputs), -1).astype(np.float64)


def _normalized(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    norms: NDArray[np.float64] = np.sqrt(np.square(rows).sum(axis=1, keepdims=True))
    return rows / np.maximum(norms, MIN_NORM)
