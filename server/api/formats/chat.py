"""The replies of /v1/chat/completions."""

from collections import Counter

from headway.api.conversation import Turn
from headway.api.formats.answer import Answer
from headway.api.formats.choices import ChoicesFormat
from headway.api.model import ServedModel
from headway.api.parsing.parts import CallArguments, CallStart, Content, Reasoning
from headway.api.schemas.chat import ChatRequest
from headway.api.wire import Json
from headway.engine.outputs import RequestOutput


class ChatFormat(ChoicesFormat):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def __init__(self, body: ChatRequest, model: ServedModel, turn: Turn) -> None:
        super().__init__(body, model.name, prompts=1)
        self._model = model
        self._turn = turn
        self._shows_reasoning = body.include_reasoning is not False
        self._logprob_style = self._style(body.top_logprobs)
        self._answers: dict[int, Answer] = {}
        self._calls: Counter[int] = Counter()  # for each choice

    def _about_prompt(self, first: RequestOutput) -> Json:
        return self._prompt_fields(first)

    def _opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def _whole_fields(self, output: RequestOutput) -> Json:
        delta = self._delta(output)
        for call in delta.get("tool_calls", ()):
            del call["index"]
        message = {"role": "assistant", "content": None if delta else ""} | delta
        return {"message": message, "finish_reason": self._answers[output.index].finish_reason}

    def _new_fields(self, output: RequestOutput) -> Json:
        if not ((delta := self._delta(output)) or output.finish_reason):
            return {}
        return {"delta": delta or {"content": ""}, "finish_reason": self._answers[output.index].finish_reason}

    def _no_news(self) -> Json:
        return {"delta": {"content": ""}}

    def _logprobs(self, output: RequestOutput) -> Json | None:
        return {"content": self._logprob_style.as_entries(output.logprobs)} if output.logprobs else None

    def _delta(self, output: RequestOutput) -> Json:
        if output.index not in self._answers:
            self._answers[output.index] = Answer(self._turn, output)
        delta: Json = {}
        for part in self._answers[output.index].read(output):
            match part:
                case Content(text):
                    delta["content"] = delta.get("content", "") + text
                case Reasoning(text) if self._shows_reasoning:
                    delta["reasoning"] = delta["reasoning_content"] = delta.get("reasoning", "") + text
                case CallStart(name):
                    call = {"index": self._calls[output.index], "id": self._model.dialect.new_call_id()}
                    function = {"type": "function", "function": {"name": name, "arguments": ""}}
                    delta.setdefault("tool_calls", []).append(call | function)
                    self._calls[output.index] += 1
                case CallArguments(text):
                    continued = {"index": self._calls[output.index] - 1, "function": {"arguments": ""}}
                    delta.setdefault("tool_calls", [continued])[-1]["function"]["arguments"] += text
        return delta
