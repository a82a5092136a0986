"""--priority-rule and the model's several names, as clients see them. The server has one slot and a fake clock."""

import asyncio

import pytest
from adapters import FOR_LLAMA
from in_process import stepped_server

from headway import EngineConfig
from headway.api.http.keys import Keys

RULES = [
    "header:X-Kind:*title*=7",
    "model:back=ground:1=10",
    "header:user-agent:Café/[0-9]*=-20",
    "model:second=4",
    "model:adapter=6",
]
KEYS = '[keys.a]\nkey = "sk-a"\npriority = 2\nbest_priority = -5\n'
BACKGROUND = "back=ground:1"


@pytest.fixture
async def stepped(tiny_model, tmp_path):
    (tmp_path / "keys.toml").write_text(KEYS)
    loras = {"enable_lora": True, "lora_modules": {"adapter": FOR_LLAMA["every_matrix"]}}
    config = EngineConfig(tiny_model, served_model_name=["first", "second"], priority_rule=RULES, max_num_seqs=1, **loras)
    async with stepped_server(config, Keys([], tmp_path / "keys.toml")) as it:
        it.http.headers["Authorization"] = "Bearer sk-a"
        yield it


async def test_first_matching_rule_ranks_below_a_claim_and_above_the_key(stepped):
    cases = [
        ({}, [], 2),
        ({"model": BACKGROUND}, [], 10),
        ({"model": "second"}, [], 4),
        ({"model": "adapter"}, [], 6),
        ({"model": BACKGROUND}, [("x-KIND", "a title")], 7),
        ({}, [("X-Kind", "summary"), ("X-Kind", "title")], 7),
        ({}, [("X-Kind", "Title"), ("X-Other", "title")], 2),
        ({"model": BACKGROUND}, [("User-Agent", "Café/1.0".encode())], 10),
        ({}, [("User-Agent", "Café/1.0".encode())], -5),
        ({}, [("User-Agent", b"Caf\xe9/1.0")], 2),
        ({"model": BACKGROUND, "priority": 0}, [], 0),
        ({"model": BACKGROUND, "service_tier": "default"}, [], 0),
        ({"model": BACKGROUND, "service_tier": "auto"}, [], 10),
        ({"model": BACKGROUND}, [("X-Vllm-Priority", "1")], 1),
    ]
    replies = [(await stepped.start(headers, max_tokens=1, **body)).json() for body, headers, _ in cases]
    assert [reply["scheduling"]["priority"] for reply in replies] == [priority for *_, priority in cases]


async def test_person_s_turn_preempts_a_background_call_whose_report_says_so(stepped):
    def chat(model, max_tokens):
        body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": max_tokens}
        return asyncio.create_task(stepped.http.post("/v1/chat/completions", json=body | {"ignore_eos": True}))

    background = chat(BACKGROUND, 100)
    await stepped.has(running=1, waiting=0)
    person = (await chat("first", 20)).json()["scheduling"]
    assert not background.done()
    report = (await background).json()["scheduling"]
    assert [(each["priority"], each["preemptions"]) for each in (person, report)] == [(2, 0), (10, 1)]
    assert report["phases_ms"]["preempted"] > 0


async def test_every_name_is_listed_and_served_and_replies_have_the_first(stepped):
    names, http = ["first", "second", BACKGROUND], stepped.http
    cards = (await http.get("/v1/models")).json()["data"]
    assert [card["id"] for card in cards] == [*names, "adapter"]
    for name, card in zip(names, cards, strict=False):
        assert (await http.get(f"/v1/models/{name}")).json() == card
        assert (await http.post("/tokenize", json={"model": name, "prompt": "Hi"})).status_code == 200
        assert (await stepped.start(model=name, max_tokens=1)).json()["model"] == "first"
    assert "'first', 'second', 'back=ground:1'" in (await stepped.start(model="other")).json()["error"]["message"]


def test_adapter_has_a_rule_s_name_only_from_the_start():
    rules, loras = ["model:ours=1", "model:tuned=2"], {"enable_lora": True, "lora_modules": {"tuned": "path"}}
    config = EngineConfig(served_model_name=["a", "b"], priority_rule=rules, **loras)
    assert config.model_names == ["a", "b", "ours"]
    assert [name for name in ("a", "b", "ours", "tuned") if config.allows_lora_name(name)] == ["tuned"]
