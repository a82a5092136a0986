"""Turns a request's system prompt and messages into the messages of a `Conversation`."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from pydantic import Field, model_validator

from headway.api.anthropic.content import (
    Block,
    Blocks,
    Foreign,
    Image,
    Media,
    TextBlock,
    Thinking,
    ToolChange,
    ToolReference,
    ToolResult,
    ToolUse,
    joined,
)
from headway.api.chat.formats.turn_format import Message
from headway.api.chat.images import Attachments
from headway.api.chat.parsing.json_values import encode
from headway.api.chat.parsing.parts import Tool
from headway.api.chat.templates.history import describe
from headway.api.http.schema import Body
from headway.turns import in_turns

# Claude Code opens its system prompt with it. It changes between requests, and would spoil the cache of all after it.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
REMINDER = "<system-reminder>"  # opens what Claude Code itself adds to a turn
ONLY_TEXT = "this server reads only text documents, with a source of the type 'text'"
ROLES_OF_BLOCKS = {Thinking: "assistant", ToolUse: "assistant", ToolResult: "user", ToolChange: "system"}
FOUND_TOOL = "You can now call this function: {}"
WITHDRAWN_TOOL = "You can no longer call this function: {}"

Effort = Literal["low", "medium", "high", "xhigh", "max"]


class TurnConfig(Body):
    effort: Effort | None = None


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Blocks = Field(default_factory=list)
    output_config: TurnConfig | None = None
    clear_at: Literal["next_user_message", "never"] | None = None

    @model_validator(mode="after")
    def _check_blocks(self) -> "Turn":
        if "content" not in self.model_fields_set and not (self.role == "system" and self.output_config):
            raise ValueError("needs content")
        has_results = self.has_results
        for place, block in enumerate(in_turns(self.content)):
            if isinstance(block, Media) and not has_results:
                raise ValueError(f"Could not process {block.type} in content[{place}]: {ONLY_TEXT}")
            if (role := ROLES_OF_BLOCKS.get(type(block), self.role)) != self.role:
                raise ValueError(f"content[{place}] is a {block.type} block, which needs the role {role!r}")
        return self

    @property
    def has_results(self) -> bool:
        """Media beside a result is what the tool has read. A refusal would end the agent's conversation for good."""
        return any(isinstance(block, ToolResult) for block in self.content)


def attachments_of(turns: Sequence[Turn], why_no_images: str | None) -> Attachments:
    attachments = Attachments(why_no_images)
    for index, turn in enumerate(in_turns(turns)):
        has_results = turn.has_results
        for place, image in _images_in(turn.content, f"messages[{index}].content"):
            attachments.add(image.text, image.to_input(place), turn.role, is_result=has_results)
    return attachments


def _images_in(blocks: Sequence[Block | ToolReference], place: str) -> Iterator[tuple[str, Image]]:
    for number, block in enumerate(in_turns(blocks)):
        if isinstance(block, Image):
            yield f"{place}[{number}]", block
        elif isinstance(block, ToolResult):
            yield from _images_in(block.content or (), f"{place}[{number}].content")


def system_messages(system: Sequence[TextBlock]) -> list[Message]:
    text = joined(BILLING_LINE.sub("", block.text) for block in in_turns(system))
    return [{"role": "system", "content": text}] if text else []


def messages_of(turns: Sequence[Turn], tools: Mapping[str, Tool]) -> list[Message]:
    """Neighbouring turns of one role count as one. `tools` has those that a search may find, by name."""
    unfound = dict(tools)
    messages: list[Message] = []
    for role, group in itertools.groupby(in_turns(_without_cleared(turns)), lambda turn: turn.role):
        blocks = [block for turn in group for block in turn.content]
        messages += [_answer(blocks, unfound)] if role == "assistant" else _inputs(role, blocks, unfound)
    return messages


def _without_cleared(turns: Sequence[Turn]) -> list[Turn]:
    last_user = max((place for place, turn in enumerate(turns) if turn.role == "user"), default=0)
    return [
        turn
        for place, turn in enumerate(turns)
        if not (turn.role == "system" and turn.clear_at == "next_user_message" and place < last_user)
    ]


def _answer(blocks: Sequence[Block], unfound: dict[str, Tool]) -> Message:
    reasoning = joined(block.reasoning for block in in_turns(blocks) if isinstance(block, Thinking))
    calls = [
        {"id": block.id, "function": {"name": block.name, "arguments": encode(block.input)}}
        for block in in_turns(blocks)
        if isinstance(block, ToolUse)
    ]
    optional = {"reasoning": reasoning, "reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": _text(blocks, unfound)} | {
        key: value for key, value in optional.items() if value
    }


def _inputs(role: str, blocks: Sequence[Block], unfound: dict[str, Tool]) -> list[Message]:
    """Results come first, since templates want them right after their calls."""
    results = [block for block in blocks if isinstance(block, ToolResult)]
    messages: list[Message] = [
        {"role": "tool", "tool_call_id": result.tool_use_id, "content": _result_text(result, unfound)}
        for result in in_turns(results)
    ]
    text = _text(blocks, unfound)
    if results and all(block.text.lstrip().startswith(REMINDER) for block in blocks if isinstance(block, TextBlock)):
        # As a user's turn, it would make some templates drop the earlier reasoning, and with it the cached prefix.
        messages[-1]["content"] = joined([messages[-1]["content"], text])
    elif text or (role == "user" and not results):
        messages.append({"role": role, "content": text})
    return messages


def _result_text(result: ToolResult, unfound: dict[str, Tool]) -> str:
    text = _text(result.content or (), unfound)
    return f"Error: {text}" if result.is_error or result.status == "failed" else text


def _text(blocks: Sequence[Block | ToolReference], unfound: dict[str, Tool]) -> str:
    return joined(_text_of_block(block, unfound) for block in in_turns(blocks))


def _text_of_block(block: Block | ToolReference, unfound: dict[str, Tool]) -> str:
    match block:
        case Thinking() | ToolUse() | ToolResult() | Foreign():
            return ""
        case ToolReference():
            return _found(block.tool_name, unfound)
        case ToolChange():
            name = block.tool.name
            return _found(name, unfound) if block.type == "tool_addition" else WITHDRAWN_TOOL.format(name)
    return block.text


def _found(name: str, unfound: dict[str, Tool]) -> str:
    """A tool is described where it is first found. In the list of tools, it would change the start of the prompt."""
    return FOUND_TOOL.format(encode(describe(unfound.pop(name))) if name in unfound else name)
