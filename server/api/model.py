"""The model, as the routes know it."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

from headway.api.parsing.dialect import Dialect
from headway.api.settings import ApiSettings
from headway.engine.async_engine import AsyncLLMEngine, dispatcher_of
from headway.engine.defaults import read_sampling_defaults
from headway.engine.tokenizer import Tokenizer
from headway.errors import InvalidRequestError

logger = logging.getLogger(__name__)


class ServedModel:
    """What needs the model's files raises `EngineUnavailableError` until they are loaded."""

    def __init__(self, engine: AsyncLLMEngine, settings: ApiSettings) -> None:
        self._engine = engine
        self.settings = settings
        self.name = engine.config.model_name

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return dispatcher_of(self._engine).factory.tokenizer

    @cached_property
    def dialect(self) -> Dialect:
        parsers = self.settings.tool_call_parser, self.settings.reasoning_parser
        return Dialect.detect(self.tokenizer.chat_template, self.tokenizer.added_tokens, *parsers)

    @cached_property
    def sampling_defaults(self) -> dict[str, Any]:
        return read_sampling_defaults(Path(dispatcher_of(self._engine).model.folder))

    def log_what_was_found(self) -> None:
        if self.tokenizer.chat_template:
            logger.info("Chat: %s", self.dialect.description)
        if defaults := ", ".join(f"{name} {value}" for name, value in self.sampling_defaults.items()):
            logger.info("Defaults from generation_config.json: %s", defaults)

    def check_name(self, name: str | None) -> None:
        if name and name != self.name:
            message = f"The model {name!r:.200} does not exist. This server has {self.name!r}."
            raise InvalidRequestError(message, "model", "model_not_found")

    def variables_for(self, reasoning_effort: str | None, param: str) -> dict[str, Any]:
        """The chat template's own ways to say it."""
        if not reasoning_effort:
            return {}
        known = {"reasoning_effort": reasoning_effort, "enable_thinking": reasoning_effort != "none"}
        variables = {name: value for name, value in known.items() if name in (self.tokenizer.chat_template or "")}
        if not variables and reasoning_effort != "none":
            problem = "This model's chat template has no setting for the reasoning effort."
            raise InvalidRequestError(problem, param, "unsupported_parameter")
        return variables
