"""What a request of a class looks like on the wire."""

import random
from dataclasses import dataclass
from typing import Any, Literal

from headway.bench.classes import RequestClass

Api = Literal["completions", "chat"]

# Above the special and byte tokens, and within the vocabulary, of the usual tokenizers.
TOKEN_IDS = range(1000, 30000)
# Common enough to be one token each.
WORDS = (
    "time year people way day man thing woman life child world school state family student group country problem hand "
    "part place case week company system program question work night point home water room mother area money story "
    "fact month book eye job word business side kind head house service friend father power hour game line end law car"
)

# Never seeded: a prompt that an earlier trial or run has sent would hit the server's prefix cache.
_prompt_rng = random.Random()


@dataclass(frozen=True)
class Dialect:
    """The route and the optional fields to use with a server."""

    api: Api = "completions"
    priorities: bool = True
    scheduling_fields: bool = True
    buffer_response: bool = False
    logit_bias: bool = True

    @property
    def route(self) -> str:
        return "chat/completions" if self.api == "chat" else "completions"

    def body(self, model: str, request_class: RequestClass) -> dict[str, Any]:
        return {
            "model": model,
            **self._prompt(request_class.tokens_in),
            "max_tokens": request_class.tokens_out,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **(self._scheduling(request_class) if self.scheduling_fields else {}),
        }

    def _prompt(self, length: int) -> dict[str, Any]:
        if self.api == "chat":
            words = " ".join(_prompt_rng.choices(WORDS.split(), k=length))
            return {"messages": [{"role": "user", "content": words}]}
        fields: dict[str, Any] = {"prompt": _prompt_rng.choices(TOKEN_IDS, k=length)}
        if self.logit_bias:
            # Whole characters only: a server holds back a part of one, which would look like a double gap.
            fields["logit_bias"] = {str(TOKEN_IDS.start): 100}
        return fields

    def _scheduling(self, request_class: RequestClass) -> dict[str, Any]:
        params = {
            "ttft_slo_ms": request_class.ttft_ms,
            "tpot_slo_ms": request_class.tpot_ms,
            "buffer_response": self.buffer_response and request_class.has_pace,
        }
        priority = request_class.priority if self.priorities else 0
        return _those_set({"priority": priority, "scheduling_params": _those_set(params)})


def _those_set(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
