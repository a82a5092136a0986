"""A prompt made of messages."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Chat:
    """Messages with a `role` and text `content`. The model's chat template gets them, and the rest, as they are."""

    messages: Sequence[Mapping[str, Any]]
    _: KW_ONLY
    tools: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # it takes the place of the generation prompt
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
