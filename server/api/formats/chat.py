"""The replies of /v1/chat/completions."""

from collections import Counter
from collections.abc import Sequence

from headway.api.conversation import Turn
from headway.api.formats.alignment import Placed
from headway.api.formats.answer import Answer, text_of
from headway.api.formats.choices import ChoicesFormat
from headway.api.model import ServedModel
from headway.api.parsing.parts import CallArguments, CallStart, Content, Part, Reasoning
from headway.api.schemas.chat import ChatRequest
from headway.api.wire import Json
from headway.engine.processing.outputs import Logprob, RequestOutput


class ChatFormat(ChoicesFormat):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def __init__(self, body: ChatRequest, model: ServedModel, turn: Turn) -> None:
        super().__init__(body, model, prompts=1)
        self._turn = turn
        self._shows_reasoning = body.include_reasoning is not False
        self._logprob_style = self._style(body.top_logprobs) if body.logprobs else None
        self._answers: dict[int, Answer] = {}
        self._calls: Counter[int] = Counter()  # for each choice

    def _about_prompt(self, first: RequestOutput) -> Json:
        return self._prompt_fields(first)

    def _opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def _whole_fields(self, output: RequestOutput) -> Json:
        fields = self._new_fields(output)
        delta = fields.pop("delta", {})
        for call in delta.get("tool_calls", ()):
            del call["index"]
        return fields | {"message": {"role": "assistant", "content": None if delta else ""} | delta}

    def _new_fields(self, output: RequestOutput) -> Json:
        if output.index not in self._answers:
            self._answers[output.index] = Answer(self._turn, output)
        answer = self._answers[output.index]
        parts = answer.read(output)
        fields: Json = {"finish_reason": answer.finish_reason} if output.finish_reason else {}
        if delta := self._delta(parts, output.index):
            fields["delta"] = delta
        tokens = self._tokens(output, answer, parts)
        if self._logprob_style and (tokens or not self._body.stream):
            fields["logprobs"] = {"content": self._logprob_style.as_entries(tokens)}
        return fields

    def _no_news(self) -> Json:
        return {"delta": {"content": ""}}

    def _tokens(self, output: RequestOutput, answer: Answer, parts: list[Part]) -> Sequence[Logprob]:
        """Those whose logprobs go out with the parts."""
        placed = Placed([], [])
        if parts or output.finish_reason:
            placed = answer.logprobs.take("" if output.finish_reason else text_of(parts[-1]))
        return output.logprobs if self._lists_every_token else placed.markup + placed.own

    def _delta(self, parts: list[Part], index: int) -> Json:
        delta: Json = {}
        for part in parts:
            match part:
                case Content(text):
                    delta["content"] = delta.get("content", "") + text
                case Reasoning(text) if self._shows_reasoning:
                    delta["reasoning"] = delta["reasoning_content"] = delta.get("reasoning", "") + text
                case CallStart(name):
                    call = {"index": self._calls[index], "id": self._model.dialect.new_call_id()}
                    function = {"type": "function", "function": {"name": name, "arguments": ""}}
                    delta.setdefault("tool_calls", []).append(call | function)
                    self._calls[index] += 1
                case CallArguments(text):
                    continued = {"index": self._calls[index] - 1, "function": {"arguments": ""}}
                    delta.setdefault("tool_calls", [continued])[-1]["function"]["arguments"] += text
        return delta
