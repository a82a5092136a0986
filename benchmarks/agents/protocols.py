"""An agent's conversation as each chat protocol spells it. Like real agents, it sends back all that it was given."""

import json
import random
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

WORDS = "file line test build path error value module branch result change import return check".split()  # noqa: SIM905


class Usage(NamedTuple):
    cached_tokens: int
    total_tokens: int  # of the prompt and the answer


def prose(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(WORDS, k=words))


def make_tools(rng: random.Random, count: int, words: int) -> list[dict]:
    """Their arguments are short whatever a model writes. Each has about so many words of description."""

    def tool(number: int) -> dict:
        properties = {
            "path": {"type": "string", "description": prose(rng, words // 4), "enum": ["main.py", "README.md"]},
            "brief": {"type": "boolean", "description": prose(rng, words // 4)},
        }
        schema = {"type": "object", "properties": properties, "required": ["path"], "additionalProperties": False}
        return {"name": f"tool_{number}", "description": prose(rng, words // 2), "parameters": schema}

    return [tool(number) for number in range(count)]


def reordered(rng: random.Random, tools: list[dict]) -> list[dict]:
    """The same tools as a client with hash maps would send them next time."""

    def shuffled(mapping: dict) -> dict:
        return dict(rng.sample(list(mapping.items()), len(mapping)))

    def with_other_order(schema: dict) -> dict:
        return shuffled(
            schema | {"properties": shuffled({name: shuffled(each) for name, each in schema["properties"].items()})}
        )

    return [tool | {"parameters": with_other_order(tool["parameters"])} for tool in rng.sample(tools, len(tools))]


class Conversation(ABC):
    path: ClassVar[str]

    def __init__(self, system: str, task: str) -> None:
        self.system = system
        self.history: list[dict] = [{"role": "user", "content": task}]

    @abstractmethod
    def body(self, tools: list[dict], max_tokens: int, *, must_call: bool = False) -> dict:
        """The next request."""

    @abstractmethod
    def take(self, reply: dict) -> Usage:
        """Adds a reply's answer to the history."""

    @abstractmethod
    def open_calls(self) -> list[str]:
        """The ids of the calls with which the history ends."""

    @abstractmethod
    def add_call(self, call_id: str, name: str, arguments: dict) -> None:
        """Makes up an answer."""

    @abstractmethod
    def add_results(self, results: dict[str, str]) -> None:
        """They are given by their calls' ids."""

    def go_on(self, text: str) -> None:
        """With the text as the result of each open call, or else as the user's next words."""
        if calls := self.open_calls():
            self.add_results(dict.fromkeys(calls, text))
        else:
            self.history.append({"role": "user", "content": text})


class ChatCompletions(Conversation):
    path = "/v1/chat/completions"

    def body(self, tools: list[dict], max_tokens: int, *, must_call: bool = False) -> dict:
        return {
            "messages": [{"role": "system", "content": self.system}, *self.history],
            "tools": [{"type": "function", "function": tool} for tool in tools],
            "tool_choice": "required" if must_call else "auto",
            "parallel_tool_calls": not must_call,
            "max_tokens": max_tokens,
        }

    def take(self, reply: dict) -> Usage:
        self.history.append(reply["choices"][0]["message"])
        return Usage(reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["usage"]["total_tokens"])

    def open_calls(self) -> list[str]:
        return [call["id"] for call in self.history[-1].get("tool_calls", ())]

    def add_call(self, call_id: str, name: str, arguments: dict) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        self.history.append({"role": "assistant", "content": None, "tool_calls": [call]})

    def add_results(self, results: dict[str, str]) -> None:
        self.history += ({"role": "tool", "tool_call_id": each, "content": text} for each, text in results.items())


class Responses(Conversation):
    path = "/v1/responses"

    def body(self, tools: list[dict], max_tokens: int, *, must_call: bool = False) -> dict:
        return {
            "instructions": self.system,
            "input": self.history,
            "tools": [{"type": "function", **tool} for tool in tools],
            "tool_choice": "required" if must_call else "auto",
            "parallel_tool_calls": not must_call,
            "max_output_tokens": max_tokens,
            "store": False,
        }

    def take(self, reply: dict) -> Usage:
        self.history += reply["output"]
        return Usage(reply["usage"]["input_tokens_details"]["cached_tokens"], reply["usage"]["total_tokens"])

    def open_calls(self) -> list[str]:
        answered = {item["call_id"] for item in self.history if item.get("type") == "function_call_output"}
        calls = (item["call_id"] for item in self.history if item.get("type") == "function_call")
        return [each for each in calls if each not in answered]

    def add_call(self, call_id: str, name: str, arguments: dict) -> None:
        self.history.append(
            {"type": "function_call", "call_id": call_id, "name": name, "arguments": json.dumps(arguments)}
        )

    def add_results(self, results: dict[str, str]) -> None:
        kind = "function_call_output"
        self.history += ({"type": kind, "call_id": each, "output": text} for each, text in results.items())


class Messages(Conversation):
    path = "/v1/messages"

    def body(self, tools: list[dict], max_tokens: int, *, must_call: bool = False) -> dict:
        billing = f"x-anthropic-billing-header: cc_version=2.1; cch={len(self.history):05};"  # new in each request
        return {
            "system": [{"type": "text", "text": text} for text in (billing, self.system)],
            "messages": self.history,
            "tools": [
                {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
                for tool in tools
            ],
            "tool_choice": {"type": "any" if must_call else "auto", "disable_parallel_tool_use": must_call},
            "thinking": {"type": "adaptive", "display": "omitted"},
            "max_tokens": max_tokens,
        }

    def take(self, reply: dict) -> Usage:
        self.history.append({"role": "assistant", "content": reply["content"]})
        usage, cached = reply["usage"], reply["usage"]["cache_read_input_tokens"]
        return Usage(cached, cached + usage["input_tokens"] + usage["output_tokens"])

    def open_calls(self) -> list[str]:
        return [block["id"] for block in self.history[-1]["content"] if block["type"] == "tool_use"]

    def add_call(self, call_id: str, name: str, arguments: dict) -> None:
        call = {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        self.history.append({"role": "assistant", "content": [call]})

    def add_results(self, results: dict[str, str]) -> None:
        blocks = [{"type": "tool_result", "tool_use_id": each, "content": text} for each, text in results.items()]
        self.history.append({"role": "user", "content": blocks})


PROTOCOLS: dict[str, type[Conversation]] = {"chat": ChatCompletions, "responses": Responses, "messages": Messages}
