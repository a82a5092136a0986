"""Adapters over HTTP: choosing, listing, loading and unloading them."""

import asyncio
import contextlib
import shutil

import httpx
import pytest
from adapters import FOLDER, FOR_LLAMA
from in_process import stepped_engine, until
from rig import Rig
from traffic import record_calls

from headway import EngineConfig, SamplingParams
from headway.api.app import create_app
from headway.api.http.keys import Keys
from headway.api.settings import ApiSettings
from headway.engine.models.layers.lora import LoraBank

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
COMPLETION = {"prompt": list(range(5, 45)), "max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 0}


@pytest.fixture
def opened(tiny_model):
    @contextlib.asynccontextmanager
    async def open_client(allowed=FOLDER, keys=None):
        modules = {"first": FOR_LLAMA["every_matrix"]}
        config = EngineConfig(tiny_model, served_model_name="base", enable_lora=True, lora_modules=modules)
        async with stepped_engine(config) as engine:
            app = create_app(engine, keys or Keys([], None), 30, ApiSettings(allowed_lora_dir=allowed))
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http:
                yield http

    return open_client


async def complete(http, model, **fields):
    """Its logprobs, and how many tokens were cached."""
    reply = (await http.post("/v1/completions", json=COMPLETION | {"model": model} | fields)).json()
    assert reply["model"] == model
    return reply["choices"][0]["logprobs"]["token_logprobs"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_model_picks_the_adapter_and_the_prefix_cache_keeps_them_apart(opened):
    async with opened() as http:
        base, first, again = [await complete(http, model) for model in ("base", "first", "first")]
        assert (base[1], first[1], again) == (0, 0, (first[0], 32))
        assert base[0] != first[0]
        cards = (await http.get("/v1/models")).json()["data"]
        assert [(card["id"], card.get("parent")) for card in cards] == [("base", None), ("first", "base")]
        assert (await http.get("/v1/models/first")).json() == cards[1]
        assert (await http.post("/v1/responses", json={"model": "first", "input": "Hi"})).json()["model"] == "first"
        assert (await http.post("/v1/completions", json=COMPLETION | {"model": "other"})).status_code == 404


async def test_open_request_keeps_its_adapter_when_the_name_is_replaced_or_unloaded(opened, monkeypatch):
    removed = record_calls(monkeypatch, LoraBank, "remove")
    async with opened() as http:

        async def is_running():
            return 'running_lora_adapters="first"' in (await http.get("/metrics")).text

        expected, _ = await complete(http, "first", max_tokens=60)
        long = asyncio.create_task(complete(http, "first", max_tokens=60))
        await until(is_running)
        replacement = {"lora_name": "first", "lora_path": "patterns"}
        assert "loaded as 'first' already" in (await http.post(LOAD, json=replacement)).text
        assert (await http.post(LOAD, json=replacement | {"load_inplace": True})).status_code == 200
        logprobs, cached = await complete(http, "first")
        assert (logprobs != expected[:6], cached) == (True, 0)
        assert [(await http.post(UNLOAD, json={"lora_name": "first"})).status_code for _ in range(2)] == [200, 404]
        assert (await long)[0] == expected
        await complete(http, "base")
        assert len(removed) == 2


async def test_only_folders_within_the_allowed_one_are_read(opened, tmp_path):
    allowed = shutil.copytree(FOLDER / "patterns", tmp_path / "allowed" / "own").parent
    (allowed / "link").symlink_to(FOLDER / "patterns")
    shutil.copytree(FOLDER / "patterns", tmp_path / "allowed-too")
    async with opened(allowed) as http:
        for path in ("link", "../allowed-too", FOR_LLAMA["patterns"], "missing", "a\0b", "a" * 300, "a" * 5000):
            reply = await http.post(LOAD, json={"lora_name": "new", "lora_path": path})
            assert (reply.status_code, "within --allowed-lora-dir" in reply.text) == (400, True)
        for name in ("base", "", "a,b", "a\nb"):
            assert (await http.post(LOAD, json={"lora_name": name, "lora_path": "own"})).status_code == 400
        assert (await http.post(LOAD, json={"lora_name": "new", "lora_path": str(allowed / "own")})).status_code == 200
        shutil.rmtree(allowed / "own")
        assert (await complete(http, "new"))[0]


async def test_loading_needs_an_admin_key_and_the_flag(opened, tmp_path):
    (file := tmp_path / "keys.toml").write_text('[keys.user]\nkey = "sk-user"\n')
    body, headers = {"lora_name": "first", "lora_path": "patterns"}, {"Authorization": "Bearer sk-user"}
    for settings, cause in (({"keys": Keys([], file)}, "admin key"), ({"allowed": None}, "--allowed-lora-dir")):
        async with opened(**settings) as http:
            for route in (LOAD, UNLOAD):
                reply = await http.post(route, json=body, headers=headers)
                assert (reply.status_code, cause in reply.text) == (403, True)


async def test_a_new_engine_gets_the_adapter_of_an_open_request_though_it_was_unloaded(tiny_model):
    rig, params = Rig(tiny_model, enable_lora=True), SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
    async with rig.running() as engine:
        await engine.load_lora("own", FOLDER / "every_matrix")
        expected = [output.text async for output in engine.generate("Hi", params, lora="own")]
        outputs = engine.generate("Hi", params, lora="own")
        texts = [(await anext(outputs)).text]
        lora_id = engine.inputs.loras.find("own").weights.id
        engine.unload_lora("own")
        rig.crashes = lambda draws: rig.lives == 1 and not rig.loaded[0][0].set_lora(lora_id, None)
        assert texts + [output.text async for output in outputs] == expected
        assert rig.lives == 2
