"""The JSON of replies and of stream events, for each generation route."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any

from headway.api.summary import Summary
from headway.engine.outputs import Logprob, RequestOutput
from headway.engine.submission import Submission

Json = dict[str, Any]

LOWEST_LOGPROB = -9999.0  # JSON has no -Infinity


class ReplyFormat(ABC):
    """One request's reply."""

    id_prefix: str
    whole_object: str
    event_object: str

    def __init__(self, model_name: str, submission: Submission, *, include_usage: bool) -> None:
        self._identity = {"id": submission.name, "created": int(time.time()), "model": model_name}
        self._choices = submission.choices
        self._include_usage = include_usage

    @classmethod
    def new_id(cls) -> str:
        return f"{cls.id_prefix}-{uuid.uuid4().hex}"

    def whole(self, outputs: list[RequestOutput], summary: Summary) -> Json:
        choices = [self._choice(output, self._whole_text(output.text)) for output in outputs]
        reply = {**self._identity, "object": self.whole_object, "choices": choices}
        return reply | {"usage": _usage(summary), "scheduling": _scheduling(summary)}

    @abstractmethod
    def opening_events(self) -> list[Json]: ...

    def events(self, output: RequestOutput, summary: Summary | None) -> list[Json]:
        """The summary comes with the request's last output."""
        if not (output.text or output.logprobs or output.finish_reason):
            return []
        events = [self._event([self._choice(output, self._new_text(output.text))])]
        if summary:
            if self._include_usage:
                events.append(self._event([]) | {"usage": _usage(summary)})
            events[-1]["scheduling"] = _scheduling(summary)
        return events

    def _event(self, choices: list[Json]) -> Json:
        event = {**self._identity, "object": self.event_object, "choices": choices}
        return event | {"usage": None} if self._include_usage else event

    def _choice(self, output: RequestOutput, text: Json) -> Json:
        logprobs = self._logprobs(output.logprobs) if output.logprobs else None
        return {"index": output.index, **text, "logprobs": logprobs, "finish_reason": output.finish_reason}

    def _open_each_choice(self, text: Json) -> list[Json]:
        """Clients append a choice to their list when they first see it, so they must meet them in order."""
        choices = ({"index": index, **text, "logprobs": None, "finish_reason": None} for index in range(self._choices))
        return [self._event([choice]) for choice in choices]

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
        return self._open_each_choice({"delta": {"role": "assistant", "content": ""}})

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

    def opening_events(self) -> list[Json]:
        return self._open_each_choice({"text": ""}) if self._choices > 1 else []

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


def _usage(summary: Summary) -> Json:
    return {
        "prompt_tokens": summary.prompt_tokens,
        "completion_tokens": summary.completion_tokens,
        "total_tokens": summary.prompt_tokens + summary.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": summary.cached_tokens},
    }


def _scheduling(summary: Summary) -> Json:
    return {
        "priority": summary.priority,
        "queue_ms": round(summary.queue_ms, 1),
        "ttft_ms": round(summary.ttft_ms, 1),
        "preemptions": summary.preemptions,
        "slo_met": summary.slo_met,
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
