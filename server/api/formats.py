"""The JSON of replies and of stream events, for each generation route."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any

from headway.engine.outputs import Logprob, RequestOutput

Json = dict[str, Any]

LOWEST_LOGPROB = -9999.0  # JSON has no -Infinity


class ReplyFormat(ABC):
    """One request's reply."""

    id_prefix: str
    whole_object: str
    event_object: str

    def __init__(self, model_name: str, *, include_usage: bool) -> None:
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._identity = {"id": self.id, "created": int(time.time()), "model": model_name}
        self._include_usage = include_usage

    def whole(self, output: RequestOutput) -> Json:
        choice = self._choice(output, self._whole_text(output.text))
        reply = {**self._identity, "object": self.whole_object, "choices": [choice]}
        return reply | {"usage": _usage(output), "scheduling": _scheduling(output)}

    def opening_events(self) -> list[Json]:
        return []

    def events(self, output: RequestOutput) -> list[Json]:
        if not (output.text or output.logprobs or output.finish_reason):
            return []
        events = [self._event([self._choice(output, self._new_text(output.text))])]
        if output.finish_reason:
            if self._include_usage:
                events.append(self._event([]) | {"usage": _usage(output)})
            events[-1]["scheduling"] = _scheduling(output)
        return events

    def _event(self, choices: list[Json]) -> Json:
        event = {**self._identity, "object": self.event_object, "choices": choices}
        return event | {"usage": None} if self._include_usage else event

    def _choice(self, output: RequestOutput, text: Json) -> Json:
        logprobs = self._logprobs(output.logprobs) if output.logprobs else None
        return {"index": 0, **text, "logprobs": logprobs, "finish_reason": output.finish_reason}

    @abstractmethod
    def _whole_text(self, text: str) -> Json: ...

    @abstractmethod
    def _new_text(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, logprobs: tuple[Logprob, ...]) -> Json: ...


class ChatFormat(ReplyFormat):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def opening_events(self) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [self._event([{"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}])]

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _new_text(self, text: str) -> Json:
        return {"delta": {"content": text}}

    def _logprobs(self, logprobs: tuple[Logprob, ...]) -> Json:
        def entry(token: Logprob) -> Json:
            return {"token": _spelling(token), "logprob": _finite(token), "bytes": list(token.token_bytes)}

        return {"content": [entry(token) | {"top_logprobs": [entry(top) for top in token.top]} for token in logprobs]}


class CompletionFormat(ReplyFormat):
    id_prefix = "cmpl"
    whole_object = event_object = "text_completion"

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    def _new_text(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, logprobs: tuple[Logprob, ...]) -> Json:
        return {
            "tokens": [_spelling(token) for token in logprobs],
            "token_logprobs": [_finite(token) for token in logprobs],
            "top_logprobs": [_by_spelling((*token.top, token)) for token in logprobs],
            "text_offset": [token.text_offset for token in logprobs],
        }


def _usage(output: RequestOutput) -> Json:
    return {
        "prompt_tokens": output.prompt_tokens,
        "completion_tokens": output.completion_tokens,
        "total_tokens": output.prompt_tokens + output.completion_tokens,
    }


def _scheduling(output: RequestOutput) -> Json:
    return {
        "priority": output.priority,
        "queue_ms": round(output.queue_ms, 1),
        "ttft_ms": round(output.ttft_ms, 1),
        "preemptions": output.preemptions,
        "slo_met": output.slo_met,
    }


def _by_spelling(best_first: tuple[Logprob, ...]) -> dict[str, float]:
    """Where two tokens are spelled alike, the likelier one stands for both."""
    logprobs: dict[str, float] = {}
    for token in best_first:
        logprobs.setdefault(_spelling(token), _finite(token))
    return logprobs


def _spelling(token: Logprob) -> str:
    try:
        return token.token_bytes.decode()
    except UnicodeDecodeError:  # part of a character: U+FFFD would make different tokens look alike
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.token_bytes)


def _finite(token: Logprob) -> float:
    return token.logprob if token.logprob > LOWEST_LOGPROB else LOWEST_LOGPROB
