from dataclasses import replace
from functools import partial

import httpx
import in_process
import openai
import pytest
from checkpoints import byte_level_tokenizer, save_tiny_model

from headway import AsyncLLMEngine, EngineConfig
from headway.api.app import create_app
from headway.api.chat.conversation import ChatProcessor
from headway.api.chat.grammars.lark import quoted
from headway.api.http.keys import Keys
from headway.api.settings import ApiSettings
from headway.sampling.grammar import Grammar

TEMPLATE = """
{%- for m in messages %}<{{ m.role }}>
    {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- endfor %}<assistant>"""


@pytest.fixture(scope="session")
def thinking_model(tmp_path_factory):
    """A tiny model with a token for each byte, whose template shows reasoning."""
    folder = tmp_path_factory.mktemp("thinking")
    save_tiny_model(folder, max_position_embeddings=4096)
    tokenizer = byte_level_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
async def engine(thinking_model, monkeypatch):
    """It has one slot, and runs on the test's event loop."""
    monkeypatch.setattr(in_process, "STEP_S", 1e-4)
    config = EngineConfig(thinking_model, num_threads=1, max_num_seqs=1, max_num_queued_reqs=2)
    async with AsyncLLMEngine.on_replicas(config, [partial(in_process.SteppedEngine, None)]) as running:
        yield running


class Service:
    """An app, with OpenAI's client for each of its two keys."""

    def __init__(self, engine, store=None, **settings):
        app = create_app(engine, Keys(["ann", "bob"], None), 30, ApiSettings(**settings), store)
        transport, url = httpx.ASGITransport(app), "http://localhost/v1"
        self.model = app.state.model
        self.http = httpx.AsyncClient(transport=transport, base_url=url, headers={"Authorization": "Bearer ann"})
        self.ann, self.bob = (
            openai.AsyncOpenAI(base_url=url, api_key=key, http_client=self.http, max_retries=0).responses
            for key in ("ann", "bob")
        )


@pytest.fixture
def service(engine):
    return partial(Service, engine)


@pytest.fixture
def script(monkeypatch):
    """A list of what the model will write, one text for each request. `asked` has the chats that it was given."""

    class Script(list):
        asked = []  # noqa: RUF012 (the class is made anew for each test)

    answers, applied_to = Script(), ChatProcessor.applied_to

    def scripted(processor, submission):
        submission = applied_to(processor, submission)
        answers.asked.append(submission.prompts[0])
        if not answers:
            return submission
        grammar = Grammar(f"start: {quoted(answers.pop(0))}")
        return replace(submission, grammar_after=lambda _: grammar)

    monkeypatch.setattr(ChatProcessor, "applied_to", scripted)
    return answers
