"""What the routes for embeddings and scores share: the common fields, the limits, and the frame of a reply."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, Self

from headway.api.generation.adapter import BaseAdapter, Caller, ServedModel, new_id, scheduling_of, terms_for
from headway.api.generation.request import ScheduledRequest
from headway.api.http.request_log import RequestLogEntry
from headway.api.http.wire import Json, encode_json
from headway.engine.client import RequestState
from headway.engine.pooling import PoolingSpec
from headway.engine.processing.outputs import RequestOutput, RequestSummary
from headway.engine.processing.pooling.jobs import PoolingJob
from headway.engine.processing.pooling.params import PoolingParams
from headway.engine.processing.pooling.processors import PoolingSubmission, outputs_in_order
from headway.errors import InvalidRequestError
from headway.priority_executor import executor

MAX_INPUTS = 2**14  # OpenAI takes 2,048 texts to embed, and Cohere 10,000 documents to rerank
MAX_TOKENS = 2**23  # in all inputs: about as many as a body's text has, but a query is repeated for each document
MAX_NUMBERS = 2**26  # from the model. They all lie in memory until the reply is written

# vLLM's fields that we can't honour, each with the values, besides null, that ask for nothing.
NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "dimensions": (),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "instruction": (),
    "messages": (),
    "mm_processor_kwargs": ({},),
    "padding": ("do_not_pad",),
    "stream": (False,),
    "truncation_side": ("right",),
}


class PoolingRequest(ScheduledRequest):
    """The fields of all these routes. Their types are checked here, and their ranges by `PoolingParams`."""

    truncate_prompt_tokens: int | None = None
    add_special_tokens: bool | None = None
    use_activation: bool | None = None
    # Its names in older versions of vLLM.
    normalize: bool | None = None
    activation: bool | None = None

    def neutral_values(self) -> dict[str, tuple[object, ...]]:
        return NEUTRAL_VALUES

    def to_params(self, **own: int | None) -> PoolingParams:
        choices = {self.use_activation, self.normalize, self.activation} - {None}
        if len(choices) > 1:
            raise InvalidRequestError("Send only one of use_activation, normalize and activation.", "use_activation")
        return PoolingParams(
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            add_special_tokens=self.add_special_tokens is not False,
            use_activation=next(iter(choices), None),
            **own,
        )


class PoolingAdapter(BaseAdapter):
    """One request for embeddings or scores. A subclass makes its `job`, and the `entries` of its reply."""

    list_name: ClassVar[str] = "data"
    job: PoolingJob[Any]

    @abstractmethod
    def __init__(self, body: Any, spec: PoolingSpec | None) -> None: ...

    @abstractmethod
    def entries(self, outputs: Sequence[RequestOutput]) -> Iterator[bytes]:
        """The reply's list, with each entry as JSON, from the output of each input in their order."""

    @classmethod
    def from_body(cls, body: PoolingRequest, model: ServedModel, caller: Caller, entry: RequestLogEntry) -> Self:
        terms = terms_for(cls.path, body, model, caller, entry, streamed=False)
        adapter = cls(body, model.engine.info.pooling)
        _check_limits(adapter.job)
        adapter.id = entry.id = new_id(cls.id_prefix)
        adapter.model_name = model.name
        adapter.submission = PoolingSubmission(job=adapter.job, max_tokens=MAX_TOKENS, name=adapter.id, **terms)
        return adapter

    async def whole_reply(self, request: RequestState) -> bytes:
        outputs = await outputs_in_order(request)
        assert request.summary
        return await executor().run(request, partial(self._encode, outputs, request.summary), self.job.results_size)

    def _encode(self, outputs: Sequence[RequestOutput], summary: RequestSummary) -> bytes:
        """The reply as JSON. It is put together in one join, which lets go of the GIL while it copies."""
        fields: Json = {"id": self.id, "object": "list", "created": int(time.time()), "model": self.model_name}
        fields["usage"] = {"prompt_tokens": summary.prompt_tokens, "total_tokens": summary.prompt_tokens}
        fields |= {"scheduling": scheduling_of(summary), self.list_name: []}
        entries = list(self.entries(outputs))
        entries[0] = encode_json(fields).removesuffix(b"]}") + entries[0]
        entries[-1] += b"]}"
        return b",".join(entries)


def _check_limits(job: PoolingJob[Any]) -> None:
    most = min(MAX_INPUTS, MAX_NUMBERS // job.spec.size)
    if job.inputs > most:
        raise InvalidRequestError(f"A request may have at most {most} inputs, not {job.inputs}. Split it.", job.param)
