"""Top-level fields outside our schemas. One that would change the answer is refused, never silently dropped."""

import logging
import re
import reprlib

from headway.api.schemas.generation import GenerationRequest
from headway.errors import InvalidRequestError

logger = logging.getLogger(__name__)

# Fields of OpenAI's and vLLM's APIs that some or all routes can't honour, each with the values, besides null, that ask
# for nothing. A route's own schema comes first.
NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "documents": ([],),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "logprobs": (False,),
    "max_completion_tokens": (),
    "max_tokens": (),
    "modalities": (["text"],),
    "moderation": (False,),
    "n": (1,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": (),
    "response_format": ({"type": "text"},),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "spaces_between_special_tokens": (True, False),
    "structural_tag": (),
    "suffix": ("",),
    "thinking_token_budget": (),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "use_beam_search": (False,),
    "web_search_options": (),
}
# Hints, and notes for a provider's own records.
WITHOUT_EFFECT = {
    *("max_tool_calls", "metadata", "parallel_tool_calls", "prompt_cache_key", "prompt_cache_options"),
    *("prompt_cache_retention", "safety_identifier", "stream_options", "user"),
    *("prediction", "reasoning_effort", "store", "verbosity"),
}
MAX_NAMES_LOGGED = 100
FIELD_NAME = re.compile(r"[^ \-\x80-\U0010ffff]{1,40}")  # any other may be a prompt or a key in the wrong place


class ExtraFields:
    def __init__(self) -> None:
        self._logged: set[str] = set()

    def check(self, body: GenerationRequest) -> None:
        neutral_values = NEUTRAL_VALUES | {"best_of": (1, getattr(body, "n", 1))}
        if body.truncate_prompt_tokens:
            neutral_values["truncation_side"] = ("left",)
        for name, value in (body.model_extra or {}).items():
            if value is None or name in WITHOUT_EFFECT:
                continue
            if name not in neutral_values:
                self._log_once(ascii(name) if FIELD_NAME.fullmatch(name) else "(a text that is no name)")
            elif value not in neutral_values[name]:
                raise InvalidRequestError(
                    f"{name} = {reprlib.repr(value):.80} is not supported on this route.",
                    name,
                    "unsupported_parameter",
                )

    def _log_once(self, quoted_name: str) -> None:
        if quoted_name not in self._logged and len(self._logged) < MAX_NAMES_LOGGED:
            self._logged.add(quoted_name)
            logger.warning("Ignoring the unknown request field %s", quoted_name)
