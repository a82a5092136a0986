"""/v1/score and /v1/rerank, under all their paths: the bodies and their adapters."""

from collections.abc import Iterator, Sequence
from typing import Annotated

from pydantic import Field

from headway.api.http.schema import Body, Many, must_be
from headway.api.http.wire import Json, encode_json
from headway.api.pooling.adapter import NEUTRAL_VALUES, PoolingAdapter, PoolingRequest
from headway.engine.pooling import PoolingSpec
from headway.engine.processing.outputs import RequestOutput
from headway.engine.processing.pooling.jobs import NamedTexts, Scoring
from headway.errors import InvalidRequestError
from headway.turns import give_way, in_turns

QUERY_FIELDS, DOCUMENT_FIELDS = ("queries", "text_1", "data_1"), ("documents", "text_2", "data_2", "items")

Texts = Annotated[str | Many[str], must_be("a string or a list of strings")]
Count = Annotated[int, Field(ge=0)]  # 0 is no limit


class ScoringRequest(PoolingRequest):
    max_tokens_per_query: Count | None = None
    max_tokens_per_doc: Count | None = None

    def neutral_values(self) -> dict[str, tuple[object, ...]]:
        return NEUTRAL_VALUES | {"rank_fields": (["text"],), "max_chunks_per_doc": (1,)}  # of Cohere's first version

    def to_job(self, spec: PoolingSpec | None, queries: NamedTexts, documents: NamedTexts) -> Scoring:
        per_query, per_doc = self.max_tokens_per_query or None, self.max_tokens_per_doc or None
        params = self.to_params(max_tokens_per_query=per_query, max_tokens_per_doc=per_doc)
        return Scoring.by(spec, queries, documents, params)


class ScoreRequest(ScoringRequest):
    """The body of /v1/score. vLLM has had several names for its queries, and for its documents."""

    queries: Texts | None = None
    text_1: Texts | None = None
    data_1: Texts | None = None
    documents: Texts | None = None
    text_2: Texts | None = None
    data_2: Texts | None = None
    items: Texts | None = None

    def side(self, names: Sequence[str]) -> NamedTexts:
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) != 1:
            raise InvalidRequestError(f"Send exactly one of {', '.join(names)}.", (given or names)[0])
        return NamedTexts.of(given[0], getattr(self, given[0]))


class Document(Body):
    """A document as an object, as in Cohere's first version and in Jina's API."""

    text: str


class RerankRequest(ScoringRequest):
    query: str
    documents: Annotated[str | Many[str | Document], must_be("a list of strings, or of objects with a text")]
    top_n: Count | None = None
    return_documents: bool | None = None


class ScoreAdapter(PoolingAdapter):
    path, other_paths = "/v1/score", ("/score",)
    operation = "create_score"
    body_type = ScoreRequest
    id_prefix = "score-"
    job: Scoring

    def __init__(self, body: ScoreRequest, spec: PoolingSpec | None) -> None:
        self.job = body.to_job(spec, body.side(QUERY_FIELDS), body.side(DOCUMENT_FIELDS))

    def entries(self, outputs: Sequence[RequestOutput]) -> Iterator[bytes]:
        for index, result in enumerate(in_turns(self.job.results(outputs))):
            yield encode_json({"index": index, "object": "score", "score": result.score})


class RerankAdapter(PoolingAdapter):
    path, other_paths = "/v1/rerank", ("/v2/rerank", "/rerank")
    operation = "rerank"
    body_type = RerankRequest
    id_prefix = "rerank-"
    list_name = "results"
    job: Scoring

    def __init__(self, body: RerankRequest, spec: PoolingSpec | None) -> None:
        given = [body.documents] if isinstance(body.documents, str) else body.documents
        texts = [each if isinstance(each, str) else each.text for each in in_turns(given)]
        self.job = body.to_job(spec, NamedTexts.of("query", body.query), NamedTexts.of("documents", texts))
        self._top_n = body.top_n or None
        self._returns_documents = body.return_documents is not False

    def entries(self, outputs: Sequence[RequestOutput]) -> Iterator[bytes]:
        scores = [result.score for result in self.job.results(outputs)]
        for index in sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: self._top_n]:
            give_way()
            entry: Json = {"index": index, "relevance_score": scores[index]}
            if self._returns_documents:
                entry["document"] = {"text": self.job.documents.texts[index]}
            yield encode_json(entry)
