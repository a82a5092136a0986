"""What a checkpoint's own files decide: reasoning, the template's variables and the sampling defaults."""

import json
from pathlib import Path

import httpx
import pytest
from checkpoints import byte_level_tokenizer, edit_json, save_tiny_model
from in_process import stepped_engine
from openai.types.responses import Response
from serving import events, serve

from headway import EngineConfig
from headway.api.app import create_app
from headway.api.http.keys import Keys
from headway.api.settings import ApiSettings

TEMPLATE = """\
{% for m in messages %}{{ m.role }}: {% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}
{% endfor %}{% if add_generation_prompt %}{{ name | default('assistant') }}:<think>
{% if enable_thinking is false %}</think>{% endif %}{% endif %}"""
PAGE = "https://app.example"
DEFAULTS = {"top_k": 1, "max_new_tokens": 7, "temperature": "warm"}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder, tokenizer = (
        save_tiny_model(tmp_path_factory.mktemp("thinker"), max_position_embeddings=1024),
        byte_level_tokenizer(),
    )
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    edit_json(Path(folder, "generation_config.json"), **DEFAULTS)
    with serve(folder, "--allowed-origins", PAGE, "--api-key", "secret") as server:
        server.http.headers["Authorization"], server.folder = "Bearer secret", folder
        letter, end = tokenizer.convert_tokens_to_ids(["x", "</think>"])
        # It writes x until the penalty has worn that down, and then ends its reasoning.
        server.script = {"logit_bias": {letter: 100, end: 70}, "frequency_penalty": 2, "temperature": 0}
        yield server
        assert "Traceback" not in server.log


def test_reasoning_goes_out_under_both_names_and_a_grammar_waits_for_its_end(thinker):
    request = thinker.script | {"max_tokens": 60, "structured_outputs": {"choice": ["yes"]}}
    message = thinker.chat(**request).json()["choices"][0]["message"]
    assert (message["content"], set(message["reasoning"])) == ("yes", {"x"})
    deltas = [event["choices"][0]["delta"] for event in events(thinker.chat(**request, stream=True))]
    for name in ("content", "reasoning", "reasoning_content"):
        assert "".join(delta.get(name, "") for delta in deltas) == message[name]
    hidden = thinker.chat(**request, include_reasoning=False).json()["choices"][0]["message"]
    assert hidden == {"role": "assistant", "content": "yes"}


def test_stop_string_applies_to_the_answer_and_not_to_reasoning(thinker):
    request = thinker.script | {"max_tokens": 60, "structured_outputs": {"choice": ["yes, x"]}, "stop": ["x"]}
    (choice,) = thinker.chat(**request).json()["choices"]
    assert (choice["message"]["content"], choice["stop_reason"]) == ("yes, ", "x")
    assert choice["message"]["reasoning"].startswith("xx")


def test_response_has_reasoning_and_then_a_call_and_takes_both_back(thinker):
    request = {"input": "hi", "max_output_tokens": 200, "tools": [{"type": "function", "name": "f"}]} | thinker.script
    reply = thinker.post("/v1/responses", request | {"tool_choice": "required", "parallel_tool_calls": False}).json()
    response = Response.model_validate(reply)
    reasoning, call = response.output
    assert (call.name, json.loads(call.arguments)) == ("f", {})
    assert response.usage.output_tokens_details.reasoning_tokens == len(reasoning.content[0].text) > 0

    def prompt_tokens(items):
        return thinker.post("/v1/responses", request | {"input": items}).json()["usage"]["input_tokens"]

    assert prompt_tokens(reply["output"]) == prompt_tokens(reply["output"][1:]) + len(reasoning.content[0].text) + 2


@pytest.mark.parametrize("off", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}])
def test_with_thinking_off_the_grammar_holds_from_the_first_token(thinker, off):
    message = thinker.chat(**thinker.script, **off, guided_choice=["yes"]).json()["choices"][0]["message"]
    assert message == {"role": "assistant", "content": "yes"}


def test_template_gets_the_requests_variables(thinker):
    body = {"messages": [{"role": "user", "content": "hi"}], "chat_template_kwargs": {"name": "oracle"}}
    tokens = thinker.post("/tokenize", body).json()["tokens"]
    assert "oracle:<think>" in thinker.post("/detokenize", {"tokens": tokens}).json()["prompt"]


def test_defaults_come_from_generation_config_and_a_request_overrides_them(thinker):
    def token_ids(**fields):
        body = {"prompt": "hi", "n": 2, "ignore_eos": True, "return_token_ids": True, "seed": 0} | fields
        return [choice["token_ids"] for choice in thinker.post("/v1/completions", body).json()["choices"]]

    assert token_ids() == token_ids(temperature=0, max_tokens=7) != token_ids(top_k=0)
    assert len(token_ids(max_tokens=9)[0]) == 9
    assert "Ignoring temperature in generation_config.json" in thinker.log


async def test_operator_replaces_or_overrides_the_defaults_and_a_limit_on_tokens_is_then_a_cap(thinker, tmp_path):
    async def answer(settings, **fields):
        """Its length, and whether it was greedy, as the checkpoint's top_k makes it."""
        app = create_app(engine, Keys([], None), 30, settings)
        body = {"prompt": "hi", "n": 2, "ignore_eos": True, "return_token_ids": True, "seed": 0} | fields
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http:
            choices = (await http.post("/v1/completions", json=body)).json()["choices"]
        return len(choices[0]["token_ids"]), choices[0]["token_ids"] == choices[1]["token_ids"]

    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 5, "do_sample": true}')
    async with stepped_engine(EngineConfig(thinker.folder, max_num_seqs=2)) as engine:
        assert await answer(ApiSettings()) == (7, True)
        assert await answer(ApiSettings(generation_config="vllm")) == (16, False)
        assert await answer(ApiSettings(generation_config=str(tmp_path)), max_tokens=9) == (5, False)
        assert await answer(ApiSettings(override_generation_config={"top_k": None})) == (7, False)
        cold = ApiSettings(generation_config="vllm", override_generation_config={"temperature": 0})
        assert [await answer(cold), await answer(cold, temperature=1)] == [(16, True), (16, False)]
        capped = ApiSettings(override_generation_config={"max_new_tokens": 4})
        asked = [{}, {"max_tokens": 3}, {"max_tokens": 9}, {"max_tokens": 9, "min_tokens": 8}]
        assert [await answer(capped, **fields) for fields in asked] == [(4, True), (3, True), (4, True), (4, True)]


def test_bos_is_added_to_text_unless_the_request_says_not_to(thinker):
    counts = [thinker.complete(add_special_tokens=flag).json()["usage"]["prompt_tokens"] for flag in (None, False)]
    assert counts[0] == counts[1] + 1


def test_only_the_named_page_may_call_and_it_asks_without_a_key(thinker, server):
    def allowed_origin(http, origin):
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        reply = http.options("/v1/chat/completions", headers={"Origin": origin, "Authorization": "", **asking})
        return reply.headers.get("Access-Control-Allow-Origin")

    assert allowed_origin(thinker.http, PAGE) == PAGE
    assert allowed_origin(thinker.http, "https://other.example") is allowed_origin(server.http, PAGE) is None
    assert thinker.complete(headers={"Origin": PAGE}, top_p=7).headers["Access-Control-Allow-Origin"] == PAGE
