"""/v1/embeddings: its body and its adapter."""

import base64
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

import msgspec
from pydantic import WrapValidator
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from headway.api.http.schema import Many, TokenIds, must_be
from headway.api.pooling.adapter import PoolingAdapter, PoolingRequest
from headway.engine.pooling import PoolingSpec
from headway.engine.processing.outputs import RequestOutput
from headway.engine.processing.pooling.jobs import Embedding
from headway.errors import InvalidRequestError
from headway.turns import slices

LISTS_IN_A_SLICE = 32
MAX_FLOATS = 2**24  # in a reply as decimal numbers, which take four times the space of base64
ENTRY = b'{"index":%d,"object":"embedding","embedding":%b}'


def _lists_in_slices(value: object, check: ValidatorFunctionWrapHandler) -> object:
    """Checks many lists of token ids without holding the GIL throughout."""
    if not (isinstance(value, list) and value and isinstance(value[0], list)):
        return check(value)
    return [each for some in slices(value, LISTS_IN_A_SLICE) for each in check(some)]


class EmbeddingRequest(PoolingRequest):
    input: Annotated[
        str | TokenIds | Many[str] | Many[TokenIds],
        WrapValidator(_lists_in_slices),
        must_be("a string or a list of token ids, or a list of either"),
    ]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None


class EmbeddingAdapter(PoolingAdapter):
    path = "/v1/embeddings"
    operation = "create_embedding"
    body_type = EmbeddingRequest
    id_prefix = "embd-"
    job: Embedding

    def __init__(self, body: EmbeddingRequest, spec: PoolingSpec | None) -> None:
        self.job = Embedding(spec, body.input, body.to_params(dimensions=body.dimensions), "input")
        self._is_base64 = body.encoding_format == "base64"
        if not self._is_base64 and (floats := self.job.inputs * self.job.dimensions) > MAX_FLOATS:
            raise InvalidRequestError(
                f"A reply may have at most {MAX_FLOATS} floats, not {floats}. Split the request, or ask for base64.",
                "input",
            )

    def entries(self, outputs: Sequence[RequestOutput]) -> Iterator[bytes]:
        for index, vector in enumerate(self.job.vectors(outputs)):
            if self._is_base64:
                yield ENTRY % (index, b'"%b"' % base64.b64encode(vector.tobytes()))
            else:
                yield ENTRY % (index, msgspec.json.encode(vector.tolist()))
