"""/v1/messages: the adapter of Anthropic's protocol."""

from collections.abc import Iterator

from headway.api.anthropic.errors import error_body
from headway.api.anthropic.reply import OutputBlock, OutputTextBlock, OutputThinking, OutputToolUse
from headway.api.anthropic.request import MessagesRequest
from headway.api.anthropic.tools import ClientTool
from headway.api.chat.parsing.parts import CallStart, Content, Part, Reasoning
from headway.api.generation.adapter import Adapter, ServedModel, scheduling_of
from headway.api.generation.answer import AnswerReader
from headway.api.http.errors import ErrorInfo
from headway.api.http.wire import Json, event
from headway.engine.processing.outputs import RequestOutput, RequestSummary
from headway.engine.processing.submission import Submission


class MessagesAdapter(Adapter):
    path = "/v1/messages"
    operation = "create_message"
    body_type = MessagesRequest
    id_prefix = "msg_"
    keep_alive = event({"type": "ping"}, name="ping")
    end_of_stream = b""

    def __init__(self, body: MessagesRequest, model: ServedModel, submission: Submission) -> None:
        conversation = body.to_conversation(model.engine.inputs.why_no_images)
        self._chat = model.chat_processor(conversation, body.to_constraint())
        super().__init__(body, model, self._chat.applied_to(submission))
        self._context = model.engine.info.max_model_len
        self._only_fills_cache = body.max_tokens == 0
        self._thinking_display = body.thinking_display
        # A client raises on malformed input, so it is streamed only if a grammar rules that out, or the tool asks.
        self._eagerly_streamed = {
            tool.name
            for tool in body.tools or ()
            if isinstance(tool, ClientTool) and (tool.eager_input_streaming or conversation.tool_mode == "required")
        }
        self._answer: AnswerReader | None = None
        self._blocks: list[OutputBlock] = []
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}

    def add(self, output: RequestOutput) -> None:
        self.events(output, None)

    def whole(self, summary: RequestSummary) -> Json:
        return self._message(self._final_usage(summary)) | {"scheduling": scheduling_of(summary)}

    def events(self, output: RequestOutput, summary: RequestSummary | None) -> list[Json]:
        events: list[Json] = []
        if not self._answer:
            self._answer = AnswerReader(self._chat, output)
            events.append({"type": "message_start", "message": self._message(_usage(output, output_tokens=0))})
        for part in [] if self._only_fills_cache else self._answer.read(output):
            events += self._place(part)
        if output.finish_reason:
            self._ending = self._ending_of(output, self._answer)
        if summary:
            report = {"usage": self._final_usage(summary), "scheduling": scheduling_of(summary)}
            events += [*self._close(), {"type": "message_delta", "delta": self._ending} | report]
            events.append({"type": "message_stop"})
        return events

    def error_event(self, failure: ErrorInfo) -> Json:
        return error_body(failure)

    def encode(self, content: Json) -> bytes:
        return event(content, name=content["type"])

    def _place(self, part: Part) -> Iterator[Json]:
        last = self._blocks[-1] if self._blocks else None
        match part:
            case CallStart(name):
                yield from self._open(OutputToolUse(name, is_held_back=name not in self._eagerly_streamed))
                return
            case Reasoning() if self._thinking_display == "none":
                return
            case Reasoning() if not isinstance(last, OutputThinking):
                yield from self._open(OutputThinking(is_held_back=self._thinking_display == "signature"))
            case Content() if not isinstance(last, OutputTextBlock):
                yield from self._open(OutputTextBlock())
        yield self._block_event("delta", delta=self._blocks[-1].extended(part.text))

    def _open(self, block: OutputBlock) -> Iterator[Json]:
        yield from self._close()
        self._blocks.append(block)
        yield self._block_event("start", content_block=block.empty())

    def _close(self) -> Iterator[Json]:
        if self._blocks:
            yield from (self._block_event("delta", delta=delta) for delta in self._blocks[-1].last_deltas())
            yield self._block_event("stop")

    def _block_event(self, stage: str, **fields: Json) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self._blocks) - 1, **fields}

    def _ending_of(self, last: RequestOutput, answer: AnswerReader) -> Json:
        if answer.finish_reason == "stop" and isinstance(last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        is_context_full = last.prompt_tokens + last.completion_tokens >= self._context
        cut_off = "model_context_window_exceeded" if is_context_full else "max_tokens"
        reason = {"stop": "end_turn", "tool_calls": "tool_use"}.get(answer.finish_reason or "", cut_off)
        return {"stop_reason": reason, "stop_sequence": None}

    def _message(self, usage: Json) -> Json:
        identity = {"id": self.id, "type": "message", "role": "assistant", "model": self.model_name}
        return {**identity, "content": [block.whole() for block in self._blocks], **self._ending, "usage": usage}

    def _final_usage(self, summary: RequestSummary) -> Json:
        usage = _usage(summary, output_tokens=0 if self._only_fills_cache else summary.completion_tokens)
        return usage | {
            "output_tokens_details": {"thinking_tokens": self._answer.reasoning_tokens if self._answer else 0}
        }


def _usage(counts: RequestOutput | RequestSummary, *, output_tokens: int) -> Json:
    """Clients add up the first three for the prompt's length. Writes to our cache aren't counted apart."""
    return {
        "input_tokens": counts.prompt_tokens - counts.cached_tokens,
        "cache_read_input_tokens": counts.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": output_tokens,
        "service_tier": "priority" if counts.priority < 0 else "batch" if counts.priority > 0 else "standard",
    }
