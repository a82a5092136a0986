"""The three routes that generate. They differ in their prompts and their formats, and in nothing else."""

from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Request, Response

from headway.api.generation.adapter import ReplyFormat, within_limit
from headway.api.generation.model import ServedModel
from headway.api.generation.request import HEADER, ExtraFields, GenerationRequest, claimed_priority
from headway.api.generation.routes import GenerationResponse
from headway.api.http.bodies import JsonRoute, work_on_body
from headway.api.http.middleware import key_of, label_of
from headway.api.http.request_log import log_entry_of
from headway.api.openai.chat_completions import ChatFormat, ChatRequest
from headway.api.openai.completions import CompletionFormat, CompletionRequest
from headway.api.openai.responses import ResponsesFormat, ResponsesRequest
from headway.engine.client import EngineClient
from headway.engine.processing.submission import Submission


class GenerationRoutes:
    def __init__(self, engine: EngineClient, model: ServedModel, stream_hold_s: float) -> None:
        self._engine = engine
        self._model = model
        self._stream_hold_s = stream_hold_s
        self._extra_fields = ExtraFields()
        self.router = APIRouter(route_class=JsonRoute)
        self.router.post("/v1/chat/completions")(self.create_chat_completion)
        self.router.post("/v1/completions")(self.create_completion)
        self.router.post("/v1/responses")(self.create_response)

    async def create_chat_completion(self, body: ChatRequest, request: Request) -> Response:
        return await work_on_body(request, partial(self._chat_completion, body, request))

    async def create_response(self, body: ResponsesRequest, request: Request) -> Response:
        return await work_on_body(request, partial(self._response, body, request))

    async def create_completion(self, body: CompletionRequest, request: Request) -> Response:
        return await work_on_body(request, partial(self._completion, body, request))

    def _chat_completion(self, body: ChatRequest, request: Request) -> GenerationResponse:
        submission = self._submission(body, request)
        turn = self._model.chat_processor(body.to_conversation(), body.to_constraint())
        return self._reply(body, turn.applied_to(submission), ChatFormat(body, self._model, turn))

    def _response(self, body: ResponsesRequest, request: Request) -> GenerationResponse:
        submission = self._submission(body, request)
        turn = self._model.chat_processor(body.to_conversation(), body.to_constraint())
        return self._reply(
            body, turn.applied_to(submission), ResponsesFormat(body, submission.params, self._model, turn)
        )

    def _completion(self, body: CompletionRequest, request: Request) -> GenerationResponse:
        submission = replace(self._submission(body, request), prompts=body.to_prompts(), echo=bool(body.echo))
        if constraint := body.to_constraint():
            params = replace(submission.params, structured_outputs=constraint.form)
            submission = replace(submission, params=params, grammar_param=constraint.param)
        return self._reply(body, submission, CompletionFormat(body, self._model, len(submission.prompts)))

    def _submission(self, body: GenerationRequest, request: Request) -> Submission:
        """Still without its prompts."""
        self._model.check_name(body.model)
        self._extra_fields.check(body)
        config, key = self._engine.config, key_of(request)
        claim = claimed_priority(body, request.headers.get(HEADER), config.scheduling_policy)
        applied = log_entry_of(request.scope).priority = key.priority_for(claim, config.scheduling_policy)
        return Submission(
            (),
            self._model.capped(body.to_sampling_params(self._model.sampling_defaults)),
            applied,
            config.targets_for(body.to_scheduling_params().over(key.scheduling), streamed=bool(body.stream)),
            key.tenant,
            label=label_of(request),
            cache_owner=key.cache_owner,
            cache_salt=body.cache_salt,
            add_special_tokens=body.add_special_tokens,
            spells_top=False,
            arrival_s=request.state.arrival_s,
        )

    def _reply(self, body: GenerationRequest, submission: Submission, form: ReplyFormat) -> GenerationResponse:
        submission = within_limit(submission, self._engine.info.max_model_len, is_asked=body.names_max_tokens)
        return GenerationResponse(self._engine, replace(submission, name=form.id), form, self._stream_hold_s)
