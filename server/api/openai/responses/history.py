"""Turns the items of `input` into a chat's messages.

An item's text depends on that item alone, and never on its id or on later items. So each turn's prompt begins with the
one before, which is in the prefix cache.
"""

from collections.abc import Iterable

from headway.api.chat.parsing.json_values import encode
from headway.api.chat.templates.history import describe
from headway.api.http.wire import Json
from headway.api.openai import common
from headway.api.openai.responses import items
from headway.api.openai.responses.toolbox import INPUT, SEARCH_NAME, Toolbox, function_name
from headway.api.openai.responses.tools import OfferedTool
from headway.turns import in_turns

MORE_TOOLS = "You can now also call these functions:\n{}"
NO_TOOLS = "No functions were found."


class History:
    """Collects the messages. Tools that the items bring go into the toolbox."""

    def __init__(self, given: Iterable[items.InputItem], toolbox: Toolbox) -> None:
        self.messages: list[Json] = []
        self.reasoning_effort: str | None = None  # if an item has changed it
        self._toolbox = toolbox
        for item in in_turns(given):
            self._add(item)

    def _add(self, item: items.InputItem) -> None:
        match item:
            case items.MessageItem(role="assistant"):
                self._add_answer(*common.split_thinking(item.content))
            case items.MessageItem():
                self._add_message(common.role_for_template(item.role), common.text_of(item.content))
            case items.AgentMessageItem():
                self._add_message("user", "".join(part.text for part in item.content))
            case items.ReasoningItem():
                message = self._assistant_message(without=("reasoning", "content", "tool_calls"))
                message["reasoning"] = message["reasoning_content"] = item.text
            case items.CallItem():
                self._add_call(item.call_id, function_name(item.name, item.namespace), item.arguments)
            case items.CustomCallItem():
                self._add_call(item.call_id, function_name(item.name, item.namespace), encode({INPUT: item.input}))
            case items.SearchCallItem():
                arguments = item.arguments if isinstance(item.arguments, str) else encode(item.arguments)
                self._add_call(item.call_id, SEARCH_NAME, arguments)
            case items.ResultItem():
                self._add_message("tool", item.text, tool_call_id=item.call_id or "")
            case items.SearchResultItem():
                self._add_message("tool", self._announce(item.tools) or NO_TOOLS, tool_call_id=item.call_id or "")
            case items.ToolsItem():
                self._add_tools(item.tools)
            case items.SettingsItem(reasoning=items.ReasoningSettings(effort=str(effort))):
                self.reasoning_effort = effort

    def _add_message(self, role: str, content: str, **fields: str) -> None:
        self.messages.append({"role": role, "content": content, **fields})

    def _add_answer(self, thoughts: str, content: str) -> None:
        message = self._assistant_message(without=("content",))
        message["content"] = content
        if thoughts:
            message["reasoning"] = message["reasoning_content"] = thoughts

    def _add_call(self, call_id: str | None, name: str, arguments: str) -> None:
        call = {"id": call_id or "", "function": {"name": name, "arguments": arguments}}
        self._assistant_message().setdefault("tool_calls", []).append(call)

    def _assistant_message(self, without: tuple[str, ...] = ()) -> Json:
        """An assistant's reasoning, text and calls are items of their own, but one message to a chat template."""
        messages = self.messages
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, without)):
            self._add_message("assistant", "")
        return messages[-1]

    def _add_tools(self, tools: list[OfferedTool]) -> None:
        if not self.messages or not self._toolbox.has_listed_tools:
            self._toolbox.add(tools, is_listed=True)
        elif announcement := self._announce(tools):
            self._add_message("system", announcement)

    def _announce(self, tools: list[OfferedTool]) -> str:
        """Tools that come later are described where they come. In the list, they would change the prompt's start."""
        functions = self._toolbox.add(tools, is_listed=False)
        return MORE_TOOLS.format("\n".join(encode(describe(each)) for each in in_turns(functions))) if functions else ""
