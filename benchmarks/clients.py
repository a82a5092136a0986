"""Drives a running server with other people's clients, as a pytest file. docs/migrating.md says how to run it."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Literal

import agents
import openai
import pydantic
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI, OpenAI

URL = os.environ.get("HEADWAY_URL", "http://127.0.0.1:8000")
ACCESS = {"base_url": f"{URL}/v1", "api_key": "unused"}
MODEL = openai.OpenAI(**ACCESS).models.list().data[0].id
QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]

agents.set_tracing_disabled(True)
os.environ |= {"LANGSMITH_TRACING": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}


class Place(pydantic.BaseModel):
    """A city."""

    model_config = pydantic.ConfigDict(extra="forbid")
    city: Literal["Paris", "Rome"]
    coastal: bool


def test_openai_async_helpers():
    async def ask():
        async with openai.AsyncOpenAI(**ACCESS) as client:
            tools = {"tools": [openai.pydantic_function_tool(Place)], "tool_choice": "required"}
            async with client.chat.completions.stream(model=MODEL, messages=MESSAGES, n=2, seed=0, **tools) as stream:
                calls = await stream.get_final_completion()
            return calls, await client.responses.parse(model=MODEL, input=QUESTION, text_format=Place, temperature=0)

    calls, response = asyncio.run(ask())
    assert [type(choice.message.tool_calls[0].function.parsed_arguments) for choice in calls.choices] == [Place] * 2
    assert isinstance(response.output_parsed, Place)


@pytest.fixture(params=[False, True], ids=["chat", "responses"])
def langchain(request):
    return ChatOpenAI(
        model=MODEL, temperature=0, max_tokens=99, stream_usage=True, use_responses_api=request.param, **ACCESS
    )


def test_langchain_streams_what_it_would_get_whole(langchain):
    whole, (first, *rest) = langchain.invoke(QUESTION), langchain.stream(QUESTION)
    streamed = sum(rest, first)
    assert "Paris" in whole.text
    assert streamed.text == whole.text
    assert streamed.usage_metadata["total_tokens"] == whole.usage_metadata["total_tokens"]


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_structured_output(langchain, method):
    structured = langchain.with_structured_output(Place, method=method)
    assert structured.invoke(QUESTION) == list(structured.stream(QUESTION))[-1]
    assert isinstance(structured.invoke(QUESTION), Place)


def test_langchain_tool_round_trip(langchain):
    first, *rest = langchain.bind_tools([Place], tool_choice="any", parallel_tool_calls=False).stream(QUESTION)
    (call,) = (message := sum(rest, first)).tool_calls
    assert Place(**call["args"])
    history = [HumanMessage(QUESTION), message, ToolMessage("sunny", tool_call_id=call["id"])]
    assert langchain.bind_tools([Place]).invoke(history).usage_metadata["output_tokens"]


def test_langchain_completions():
    assert "Paris" in OpenAI(model=MODEL, temperature=0, **ACCESS).batch(["The capital of France is", "Hi"])[0]


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("route", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_agent_calls_its_tool_and_gives_a_typed_answer(route, streamed):
    cities = []

    @agents.function_tool
    def is_coastal(city: Literal["Paris", "Rome"]) -> str:
        """Whether a city lies on the coast."""
        cities.append(city)
        return "no"

    async def run():
        settings = agents.ModelSettings(temperature=0, tool_choice="required", parallel_tool_calls=False)
        model = route(MODEL, openai.AsyncOpenAI(**ACCESS))
        agent = agents.Agent("guide", tools=[is_coastal], output_type=Place, model=model, model_settings=settings)
        if not streamed:
            return await agents.Runner.run(agent, QUESTION)
        result = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return result

    assert isinstance(asyncio.run(run()).final_output, Place)
    assert cities


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions", "/v1/responses"])
def test_guidellm_gets_the_tokens_that_it_asks_for(tmp_path, route):
    settings = {
        "backend": f"kind=openai_http,target={URL},request_format={route}",
        "profile": "kind=concurrent,streams=4",
        "constraint": "kind=max_requests,count=12",
        "data": "kind=synthetic_text,prompt_tokens=32,output_tokens=16",
        "output": f"kind=json,path={tmp_path}/report.json",
    }
    flags = [f"--{name}={value}" for name, value in settings.items()]
    subprocess.run([Path(sys.executable).with_name("guidellm"), "run", *flags], cwd=tmp_path, check=True)
    requests = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["requests"]
    assert not requests["errored"]
    assert [request["output_tokens"] for request in requests["successful"]] == [16] * 12
