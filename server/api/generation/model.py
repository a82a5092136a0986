"""The model, as the routes know it."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from headway.api.chat.conversation import ChatProcessor, Conversation, OutputConstraint
from headway.api.chat.dialect import Dialect
from headway.api.generation.request import ExtraFields
from headway.api.settings import ApiSettings
from headway.engine.client import EngineClient
from headway.engine.processing.sampling_defaults import read_operator_defaults, read_sampling_defaults
from headway.engine.processing.tokenizer import Tokenizer
from headway.errors import InvalidRequestError
from headway.sampling.params import SamplingParams

logger = logging.getLogger(__name__)


class ServedModel:
    """What needs the model's files raises `EngineUnavailableError` until they are loaded."""

    def __init__(self, engine: EngineClient, settings: ApiSettings) -> None:
        self.engine = engine
        self.settings = settings
        self.name = engine.config.model_name
        self.extra_fields = ExtraFields()
        self._operator_defaults = read_operator_defaults(
            settings.generation_config, settings.override_generation_config
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.engine.inputs.tokenizer

    @cached_property
    def dialect(self) -> Dialect:
        tokenizer, parsers = self.tokenizer, (self.settings.tool_call_parser, self.settings.reasoning_parser)
        return Dialect.detect(
            tokenizer.chat_template, tokenizer.added_tokens, *parsers, tokenizer.default_chat_template
        )

    @cached_property
    def sampling_defaults(self) -> dict[str, Any]:
        folder = Path(self.engine.info.folder)
        own = read_sampling_defaults(folder) if self.settings.generation_config == "auto" else {}
        return {name: value for name, value in (own | self._operator_defaults).items() if value is not None}

    def chat_processor(self, conversation: Conversation, constraint: OutputConstraint | None = None) -> ChatProcessor:
        if conversation.tools and conversation.tool_mode == "auto" and not self.settings.enable_auto_tool_choice:
            raise InvalidRequestError(
                "tool_choice can't be 'auto': the server runs with --no-enable-auto-tool-choice.", "tool_choice"
            )
        return ChatProcessor(conversation, self.dialect, self.tokenizer, constraint)

    def capped(self, params: SamplingParams) -> SamplingParams:
        """As in vLLM, the operator's `max_new_tokens` limits every request, where the checkpoint's is a default."""
        limit = self._operator_defaults.get("max_tokens")
        if limit is None or (params.max_tokens is not None and params.max_tokens <= limit):
            return params
        return replace(params, max_tokens=limit, min_tokens=min(params.min_tokens, limit))

    def log_what_was_found(self) -> None:
        if self.tokenizer.chat_template:
            logger.info("Chat: %s", self.dialect.description)
        if defaults := ", ".join(f"{name} {value}" for name, value in self.sampling_defaults.items()):
            source = "the generation config that the flags set" if self._operator_defaults else "generation_config.json"
            logger.info("Defaults from %s: %s", source, defaults)

    def check_name(self, name: str | None) -> None:
        if name and name != self.name:
            message = f"The model {name!r:.200} does not exist. This server has {self.name!r}."
            raise InvalidRequestError(message, "model", "model_not_found")
