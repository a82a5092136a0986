"""Each format through both routes, on a tiny model that has the families' tags as special tokens."""

import contextlib
import json
from dataclasses import replace

import httpx
import pytest
from answers import schema
from checkpoints import byte_level_tokenizer, save_tiny_model
from serving import events

from headway import AsyncLLMEngine, EngineConfig
from headway.api.app import create_app
from headway.api.chat.conversation import ChatProcessor
from headway.api.http.keys import Keys
from headway.sampling.grammar import Grammar

FUNCTION = {"name": "f", "parameters": schema(a={"type": "string", "maxLength": 9}, b={"type": "boolean"})}
ARGUMENTS = '{"a": "天 \\"🌦\\"\\n", "b": true}'
FORM = {"type": "json_schema", "schema": {"const": "yes"}}
NEXT = "<|end|><|start|>assistant"
# What stands before the call, and the token after it. The checkpoint doesn't list any of those as an end.
SCRIPTS = {
    "qwen xml": ("Hm.\n</think>\n\nLook.\n\n", "</s>"),
    "glm4.5": ("\n<think>Hm.</think>\nLook.\n", "<|observation|>"),
    "harmony": (f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>commentary<|message|>Look.", "<|call|>"),
    "gemma4": ("<|channel>thought\nHm.<channel|>Look.", "<|tool_response>"),
    "deepseek r1": ("<think>Hm.</think>Look.", "</s>"),
    "magistral": ("[THINK]Hm.[/THINK]Look.", "</s>"),
}


def of_chat(message):
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    return message.get("reasoning", ""), message["content"] or "", calls


def of_chat_events(reply):
    deltas = [event["choices"][0]["delta"] for event in events(reply)]
    calls = []
    for function in (call["function"] for delta in deltas for call in delta.get("tool_calls", ())):
        name, arguments = (function["name"], "") if "name" in function else calls.pop()
        calls.append((name, arguments + function["arguments"]))
    return *("".join(delta.get(key, "") for delta in deltas) for key in ("reasoning", "content")), calls


def of_response(response):
    items = response["output"]
    texts = (
        "".join(each["content"][0]["text"] for each in items if each["type"] == kind)
        for kind in ("reasoning", "message")
    )
    return *texts, [(each["name"], each["arguments"]) for each in items if each["type"] == "function_call"]


async def answer(http, *, form=None, **fields):
    """The reasoning, content and calls, on which both routes agree, whole and streamed. Then the finish reason."""
    chat = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"function": FUNCTION}], "response_format": form}
    responses = {"input": "Hi", "tools": [FUNCTION], "text": {"format": form}}
    whole, streamed, response, response_events = [
        await http.post(path, json=body | fields | {"stream": stream, "seed": 1})
        for path, body in (("/v1/chat/completions", chat), ("/v1/responses", responses))
        for stream in (False, True)
    ]
    assert whole.status_code == 200, whole.text
    (choice,) = whole.json()["choices"]
    found = of_chat(choice["message"])
    assert of_chat_events(streamed) == found
    assert of_response(response.json()) == of_response(events(response_events)[-1]["response"]) == found
    return *found, choice["finish_reason"]


@contextlib.contextmanager
def scripted(token_ids):
    """The model writes these tokens, and would go on after them."""
    lark = "start: " + " ".join(f"<[{token_id}]>" for token_id in token_ids) + ' "more"'
    applied_to = ChatProcessor.applied_to
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            ChatProcessor, "applied_to", lambda *each: replace(applied_to(*each), grammar_after=lambda _: Grammar(lark))
        )
        yield


async def test_both_routes_read_and_enforce_each_format(tmp_path, templates, added_tokens):
    save_tiny_model(tmp_path, max_position_embeddings=2048)
    wrapper = byte_level_tokenizer()
    wrapper.add_tokens(list({tag: None for family in SCRIPTS for tag in added_tokens[family]}), special_tokens=True)
    wrapper.save_pretrained(tmp_path)
    ends = ("</think>", "[/THINK]", "<channel|>", "<|end|>")
    brief = {"logit_bias": dict.fromkeys(wrapper.convert_tokens_to_ids(ends), 10), "parallel_tool_calls": False}

    async with AsyncLLMEngine(EngineConfig(str(tmp_path), num_threads=1)) as engine:
        app = create_app(engine, Keys([], None), stream_hold_s=30)
        model, tokenizer = app.state.model, engine.inputs.tokenizer
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http:
            for family, (before, end) in SCRIPTS.items():
                tokenizer.chat_template = tokenizer.default_chat_template = templates[family]
                text = before + model.dialect.call_format.spell([("f", ARGUMENTS)]) + end
                with scripted(tokenizer.encode(text, add_special_tokens=False)):
                    assert await answer(http) == ("Hm.", "Look.", [("f", ARGUMENTS)], "tool_calls"), family

                _, content, ((name, arguments),), reason = await answer(http, tool_choice="required", **brief)
                assert (content, name, list(json.loads(arguments)), reason) == ("", "f", ["a", "b"], "tool_calls")

                _, *rest = await answer(http, form=FORM, tool_choice="none", **brief)
                assert rest == ['"yes"', [], "stop"], family
                del model.dialect  # so that it is found anew
