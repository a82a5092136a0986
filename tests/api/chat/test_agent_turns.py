"""An agent's turns through each chat protocol, on a tiny model whose answers are scripted, with a small cache."""

import json
import random
import runpy
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
import pytest_asyncio
from checkpoints import save_tiny_model

from headway import AsyncLLMEngine, EngineConfig
from headway.api.app import create_app
from headway.api.chat.conversation import ChatProcessor
from headway.api.chat.parsing.parts import Tool
from headway.api.chat.templates.tool_order import in_fixed_order
from headway.api.http.keys import Keys
from headway.sampling.grammar import Grammar

AGENT = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "agents" / "protocols.py"))
PROTOCOLS, prose, reordered = AGENT["PROTOCOLS"], AGENT["prose"], AGENT["reordered"]
TEMPLATE = r"""
{%- for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}
{%- for m in messages %}{{ '<s>' + m.role + '\n' }}
    {%- if m.reasoning_content %}{{ '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}{% endif %}
    {{- m.content }}
    {%- for call in m.tool_calls %}{{ '\n<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}{% endfor %}
    {{- '</s>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<s>assistant\n' }}{% endif %}"""
PROSE = "<think>\nHm, é.\n</think>\n\nLook."
CALL = PROSE + '\n<tool_call>\n{"name": "tool_1", "arguments": {"path": "天.py", "brief": true}}\n</tool_call>'
CACHE_TOKENS, TOKEN_BYTES, BLOCK = 6000, 512, 16


on_one_loop = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine(tmp_path_factory):
    model = save_tiny_model(tmp_path_factory.mktemp("agent"), max_position_embeddings=4096)
    settings = {"chat_template": TEMPLATE, "kv_cache_memory_bytes": CACHE_TOKENS * TOKEN_BYTES, "num_threads": 1}
    async with AsyncLLMEngine(EngineConfig(model, **settings)) as it:
        assert it.info.blocks * BLOCK == CACHE_TOKENS
        yield it


class Agent:
    def __init__(self, http, protocol, seed):
        self._http, self._rng = http, random.Random(seed)
        self._tools = AGENT["make_tools"](self._rng, 2, 4)
        self._conversation, self._tokens = PROTOCOLS[protocol](prose(self._rng, 5), prose(self._rng, 5)), 0

    async def take_turn(self, answer):
        """Returns how many tokens of the previous turn it had to compute again."""
        self._http.answer, conversation = answer, self._conversation
        reply = await self._http.post(conversation.path, json=conversation.body(reordered(self._rng, self._tools), 200))
        assert reply.status_code == 200, reply.text
        usage, before = conversation.take(reply.json()), self._tokens
        assert len(conversation.open_calls()) == (answer == CALL)
        conversation.go_on(prose(self._rng, 3))
        self._tokens = usage.total_tokens
        return before - usage.cached_tokens


@pytest.fixture
def http(engine, monkeypatch):
    """A client. The model writes whatever its `answer` is."""
    applied_to = ChatProcessor.applied_to

    def grammar(_):
        token_ids = engine.inputs.tokenizer.encode(client.answer, add_special_tokens=False)
        return Grammar("start: " + " ".join(f"<[{token_id}]>" for token_id in token_ids))

    monkeypatch.setattr(ChatProcessor, "applied_to", lambda *each: replace(applied_to(*each), grammar_after=grammar))
    transport = httpx.ASGITransport(create_app(engine, Keys([], None), stream_hold_s=30))
    client = httpx.AsyncClient(transport=transport, base_url="http://localhost")
    return client


async def fill_cache(http, priority):
    """With prompts that come back, as those of finished conversations have."""
    for number in range(CACHE_TOKENS // 500):
        for _ in range(2):
            body = {"prompt": [10 + number] * 520, "max_tokens": 1, "priority": priority, "cache_salt": str(priority)}
            assert (await http.post("/v1/completions", json=body)).status_code == 200


@on_one_loop
@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_each_turn_finds_the_last_with_its_reasoning_and_calls_though_the_tools_are_reordered(http, protocol):
    agent = Agent(http, protocol, seed=protocol)
    for turn in range(10):
        assert await agent.take_turn(PROSE if turn % 5 == 4 else CALL) <= BLOCK
        if turn == 4:
            await fill_cache(http, priority=10)


@on_one_loop
async def test_conversations_that_wait_for_a_tool_outlast_finished_ones(http):
    answers = [(protocol, answer) for answer in (CALL, PROSE) for protocol in PROTOCOLS]
    agents = [Agent(http, protocol, seed) for seed, (protocol, _) in enumerate(answers)]
    for agent, (_, answer) in zip(agents, answers, strict=True):
        await agent.take_turn(answer)
    await fill_cache(http, priority=0)
    assert [await agent.take_turn(PROSE) <= BLOCK for agent in agents] == [answer == CALL for _, answer in answers]


def test_fixed_order_puts_required_properties_first_and_leaves_data_as_it_is():
    inner = {"default": {"z": 1, "type": 2}, "type": "object"}
    properties = {"type": {}, "z": {"anyOf": [inner, 5]}, "b": {}}
    schema = {"$defs": {"b": {}, "a": True}, "required": ["z", []], "properties": properties, "type": "object"}
    first, second = in_fixed_order([Tool("g", parameters=schema), Tool("f")])
    assert (first, second) == (Tool("f"), Tool("g", parameters=schema))
    assert json.dumps(second.parameters) == (
        '{"type": "object", "properties": {"z": {"anyOf": [{"type": "object", "default": {"z": 1, "type": 2}}, 5]}, '
        '"b": {}, "type": {}}, "required": ["z", []], "$defs": {"a": true, "b": {}}}'
    )
