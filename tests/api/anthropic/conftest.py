"""Anthropic's SDK on the real app and engine, with a tiny model that writes what a test tells it to."""

import contextlib
from dataclasses import dataclass, replace
from functools import partial

import anthropic
import httpx2
import in_process
import pytest
from checkpoints import save_tiny_model

from headway import AsyncLLMEngine, EngineConfig
from headway.api.app import create_app
from headway.api.chat.conversation import ChatProcessor
from headway.api.http.keys import Keys
from headway.sampling.grammar import Grammar

TEMPLATE = """
{%- for t in tools or [] %}{{ t.function | tojson }}{% endfor %}
{%- for m in messages %}<{{ m.role }}>
    {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
    {%- for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}.
{%- endfor %}
{%- if add_generation_prompt %}<assistant>{{ '<think></think>' if enable_thinking is false }}{% endif %}"""


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    save_tiny_model(folder := tmp_path_factory.mktemp("talker"), max_position_embeddings=1024)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return str(folder)


@dataclass
class Api:
    sdk: anthropic.AsyncAnthropic
    http: httpx2.AsyncClient
    engine: object
    script: str | None = None  # what the model writes. None leaves it to the model
    prompt: str = ""  # the latest

    async def create(self, messages="Hi", **fields):
        return await self.sdk.messages.create(**self._body(messages, fields))

    async def stream(self, messages="Hi", **fields):
        """The message as the SDK puts it together, and the events that the server sent for it."""
        async with self.sdk.messages.stream(**self._body(messages, fields)) as stream:
            events = [each async for each in stream if each.type.startswith(("message_", "content_block_"))]
            return await stream.get_final_message(), events

    async def post(self, messages="Hi", path="/v1/messages", **fields):
        return await self.http.post(path, json=self._body(messages, fields), headers={"X-Api-Key": "sk-SECRET"})

    def _body(self, messages, fields):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return {"model": "talker", "max_tokens": 500, "messages": messages} | fields


@pytest.fixture
def serving(talker, monkeypatch):
    @contextlib.asynccontextmanager
    async def opened(start_engine, stream_hold_s=30, **settings):
        async with start_engine(EngineConfig(talker, served_model_name="talker", **settings)) as engine:
            app = create_app(engine, Keys(["sk-SECRET"], None), stream_hold_s)
            async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost") as http:
                options = {"base_url": "http://localhost", "api_key": "sk-SECRET", "timeout": 600, "max_retries": 0}
                api = Api(anthropic.AsyncAnthropic(http_client=http, **options), http, engine)
                monkeypatch.setattr(ChatProcessor, "applied_to", following_the_script(api))
                yield api

    return opened


@pytest.fixture
async def api(serving, monkeypatch):
    """It runs on the real clock, since grammars compile on threads, which a fake one wouldn't wait for."""
    monkeypatch.setattr(in_process, "STEP_S", 1e-4)
    async with serving(partial(AsyncLLMEngine.on_replicas, launchers=[lambda: in_process.SteppedEngine(None)])) as it:
        yield it


def following_the_script(api, applied_to=ChatProcessor.applied_to):
    def scripted(chat, submission):
        tokenizer, submission = api.engine.inputs.tokenizer, applied_to(chat, submission)
        api.prompt = tokenizer.render_chat(submission.prompts[0])
        if api.script is None:
            return submission
        tokens = " ".join(f"<[{each}]>" for each in tokenizer.encode(api.script, add_special_tokens=False))
        return replace(submission, grammar_after=lambda _: Grammar(f"start: {tokens}"))

    return scripted
