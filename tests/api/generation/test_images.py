"""Images through each protocol, with its maker's client, and through batches and the Python engines."""

import base64
import json

import anthropic
import openai
import pytest
from image_host import image_host
from in_process import SteppedEngine
from serving import serve, wait_until
from vision_checkpoints import (
    chat,
    data_url,
    drawn_image,
    openai_messages,
    png_bytes,
    save_vision_model,
    transformers_inputs,
    transformers_processor,
)

from headway import AsyncLLMEngine, Chat, EngineConfig, LLMEngine, SamplingParams
from headway.api.anthropic.request import MessagesRequest
from headway.api.openai.responses.request import ResponsesRequest
from headway.engine.processing.submission import Submission
from headway.errors import InvalidRequestError, OverloadedError, StartupError
from headway.scheduling.admission import controller
from headway.scheduling.targets import Targets

FIRST, SECOND = drawn_image(1), drawn_image(2, (30, 50))
QUESTION = chat(FIRST, "Is it like", SECOND, "?")
BROKEN = "data:image/png;base64," + base64.b64encode(png_bytes(SECOND)[:-60]).decode()
GREEDY = {"model": "m", "max_tokens": 6, "temperature": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("sees"), "idefics3", max_position_embeddings=1024)


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    flags = "--served-model-name", "m", "--allowed-media-domains", "127.0.0.1", "--enable-response-store"
    with serve(folder, *flags, "--data-dir", str(tmp_path_factory.mktemp("store"))) as running:
        yield running
        assert "Traceback" not in running.log
        assert "SECRET" not in running.log


@pytest.fixture(scope="module")
def host():
    with image_host() as running:
        yield running


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def answer(server):
    """To `QUESTION`, by chat completions."""
    fields = {"messages": openai_messages(QUESTION), "return_token_ids": True, "logprobs": True}
    return server.post("/v1/chat/completions", GREEDY | fields).json()


def text_of(answer):
    return answer["choices"][0]["message"]["content"]


def image_url(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def input_image(url):
    return {"type": "input_image", "image_url": url}


def image_block(image):
    data = base64.b64encode(png_bytes(image)).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": data}}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def user(*content):
    return [{"role": "user", "content": list(content)}]


def input_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_chat_has_transformers_prompt_and_counts_it(server, folder, answer):
    expected = transformers_inputs(transformers_processor(folder), QUESTION)["input_ids"][0].tolist()
    assert (answer["prompt_token_ids"], answer["usage"]["prompt_tokens"]) == (expected, len(expected))
    assert server.post("/tokenize", {"messages": openai_messages(QUESTION)}).json()["tokens"] == expected


def test_answer_and_cache_go_by_the_image(client, answer):
    fields = GREEDY | {"logprobs": True, "extra_body": {"return_token_ids": True}}
    again, other = (
        client.chat.completions.create(messages=openai_messages(messages), **fields)
        for messages in (QUESTION, chat(drawn_image(3), "Is it like", SECOND, "?"))
    )
    first_logprob = answer["choices"][0]["logprobs"]["content"][0]["logprob"]
    assert again.choices[0].logprobs.content[0].logprob == first_logprob != other.choices[0].logprobs.content[0].logprob
    assert again.usage.prompt_tokens_details.cached_tokens > other.usage.prompt_tokens_details.cached_tokens == 0


def test_every_protocol_gives_the_same_answer_from_data_and_from_a_url(server, client, claude, host, answer):
    url, expected = host.add("/second?SECRET", png_bytes(SECOND)), (text_of(answer), answer["usage"]["prompt_tokens"])
    messages = user(image_url(data_url(FIRST)), text("Is it like"), image_url(url), text("?"))
    chunks = client.chat.completions.create(messages=messages, stream=True, **GREEDY)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected[0]
    assert server.post("/tokenize", {"messages": messages}).json()["count"] == expected[1]

    items = user(input_image(data_url(FIRST)), text("Is it like", "input_text"), input_image(url), text("?"))
    response = client.responses.create(model="m", input=items, max_output_tokens=6, temperature=0)
    assert (response.output_text, response.usage.input_tokens) == expected

    turns = user(
        image_block(FIRST), text("Is it like"), {"type": "image", "source": {"type": "url", "url": url}}, text("?")
    )
    message = claude.messages.create(model="m", messages=turns, max_tokens=6, extra_body={"temperature": 0})
    assert (message.content[0].text, input_tokens(message)) == expected
    assert claude.messages.count_tokens(model="m", messages=turns).input_tokens == expected[1]


def test_tools_image_is_shown_in_every_protocol(server, client, claude):
    call = {"id": "a", "function": {"name": "look", "arguments": "{}"}}
    history = [*user(text("Look")), {"role": "assistant", "tool_calls": [call]}]

    def tokens_with(*result):
        messages = [*history, {"role": "tool", "tool_call_id": "a", "content": list(result)}]
        return server.post("/tokenize", {"messages": messages, "return_token_strs": True}).json()["token_strs"]

    tokens = tokens_with(text("Found"), image_url(data_url(FIRST)))
    assert tokens.count("<image>") == 45
    items = [*user(text("Look")), {"type": "function_call", "call_id": "a", **call["function"]}]
    items.append(
        {"type": "function_call_output", "call_id": "a", "output": [text("Found"), input_image(data_url(FIRST))]}
    )
    assert client.responses.create(model="m", input=items, max_output_tokens=1).usage.input_tokens == len(tokens)
    turns = [
        *user(text("Look")),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
    ]
    turns += user({"type": "tool_result", "tool_use_id": "a", "content": [text("Found"), image_block(FIRST)]})
    assert input_tokens(claude.messages.create(model="m", messages=turns, max_tokens=1)) == len(tokens)


def test_stored_response_keeps_its_image(client):
    first = client.responses.create(model="m", input=user(input_image(data_url(FIRST))), max_output_tokens=2)
    (listed,) = client.responses.input_items.list(first.id).data[0].content
    assert (listed.type, listed.image_url, listed.detail) == ("input_image", data_url(FIRST), "auto")
    second = client.responses.create(model="m", input="And?", previous_response_id=first.id, max_output_tokens=2)
    assert second.usage.input_tokens > first.usage.input_tokens > 45
    assert second.usage.input_tokens_details.cached_tokens > 45
    with pytest.raises(openai.BadRequestError, match=r"in input\[0\].content\[0\]: its file is damaged"):
        client.responses.create(model="m", input=user(input_image(BROKEN)), previous_response_id=first.id)


def test_refusal_names_the_image(server, claude, host):
    elsewhere = host.add("/a?SECRET").replace("127.0.0.1", "localhost")
    for path, body, place, reason in (
        (
            "chat/completions",
            {"messages": user(text("a"), image_url(BROKEN)), "stream": True},
            "messages[0].content[1]",
            "damaged",
        ),
        (
            "chat/completions",
            {"messages": user(image_url(elsewhere))},
            "messages[0].content[0]",
            "--allowed-media-domains",
        ),
        (
            "chat/completions",
            {"messages": user(image_url(host.add("/b?SECRET", status=403)))},
            "messages[0].content[0]",
            "403",
        ),
        (
            "chat/completions",
            {"messages": [{"role": "assistant", "content": [image_url(BROKEN)]}]},
            "messages[0].content[0]",
            "assistant",
        ),
        (
            "chat/completions",
            {"messages": user(text("a"), {"type": "image_url", "image_url": {"detail": "low"}})},
            "messages[0].content[1]",
            "needs its data or its URL",
        ),
        (
            "responses",
            {"input": user({"type": "input_image", "file_id": "file-1"})},
            "input[0].content[0]",
            "uploaded file",
        ),
    ):
        reply = server.post(f"/v1/{path}", body)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, place)
        assert reason in reply.json()["error"]["message"]
    broken = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    turns = user({"type": "tool_result", "tool_use_id": "a", "content": [image_block(FIRST), broken]})
    with pytest.raises(
        anthropic.BadRequestError, match=r"Could not process image in messages\[0\].content\[0\].content\[1\]"
    ):
        claude.messages.create(model="m", messages=turns, max_tokens=1)


def test_model_without_vision_gives_the_reason_and_keeps_a_users_text():
    with pytest.raises(InvalidRequestError, match=r"input\[0\].content\[0\]: It is blind"):
        ResponsesRequest.model_validate({"input": user(input_image(BROKEN))}).to_conversation("It is blind.")
    lookalike = f"<image {'0' * 32}>"
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text(lookalike), image_block(FIRST)]}
    (message,) = MessagesRequest.model_validate({"messages": user(result)}).to_conversation("It is blind.").messages
    assert message["content"] == f"{lookalike}\n[The image was left out, because this model reads only text.]"


def test_batch_lines_take_images(client, host, answer):
    fetched = user(
        image_url(data_url(FIRST)), text("Is it like"), image_url(host.add("/2", png_bytes(SECOND))), text("?")
    )
    lines = [
        json.dumps(
            {
                "custom_id": name,
                "method": "POST",
                "url": "/v1/chat/completions",
                "body": GREEDY | {"messages": messages},
            }
        )
        for name, messages in (("whole", fetched), ("broken", user(image_url(BROKEN))))
    ]
    file = client.files.create(file=("in.jsonl", "\n".join(lines).encode()), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")
    wait_until(lambda: client.batches.retrieve(batch.id).status == "completed")
    batch = client.batches.retrieve(batch.id)
    assert text_of(json.loads(client.files.content(batch.output_file_id).text)["response"]["body"]) == text_of(answer)
    assert "its file is damaged" in client.files.content(batch.error_file_id).text


def test_sync_engine_takes_pillow_images_bytes_and_data_urls(folder, answer):
    engine = LLMEngine(EngineConfig(folder, num_threads=1))
    prompts = [Chat(QUESTION), Chat(chat(png_bytes(FIRST), "Is it like", SECOND, "?")), Chat(openai_messages(QUESTION))]
    outputs = engine.generate(prompts, SamplingParams(max_tokens=6, temperature=0))
    assert [list(each.token_ids) for each in outputs] == [answer["choices"][0]["token_ids"]] * 3
    with pytest.raises(InvalidRequestError, match="must be a data: URL"):
        engine.add_request(Chat(user(image_url("http://127.0.0.1/a.png"))))
    with pytest.raises(StartupError, match="needs AsyncLLMEngine"):
        LLMEngine(EngineConfig(folder, allowed_media_domains=["127.0.0.1"]))


async def test_async_engine_takes_pillow_images_and_counts_downloads_in_its_queue(folder, host, answer, monkeypatch):
    monkeypatch.setattr(controller, "MAX_IMAGE_BYTES", 10_000)
    config = EngineConfig(folder, num_threads=1, max_num_seqs=1, allowed_media_domains=["127.0.0.1"])
    async with AsyncLLMEngine.on_replicas(config, [lambda: SteppedEngine(None)]) as engine:

        async def tokens_for(messages):
            outputs = engine.generate(Chat(messages), SamplingParams(max_tokens=6, temperature=0))
            return [token_id async for output in outputs for token_id in output.token_ids]

        fetched = user(
            *chat(FIRST, "Is it like")[0]["content"], image_url(host.add("/3", png_bytes(SECOND))), text("?")
        )
        assert await tokens_for(fetched) == answer["choices"][0]["token_ids"]
        never = Submission([Chat(user(image_url(host.add("/never", None))))], SamplingParams(), 0, Targets())
        with engine.submit(never):  # it takes the one slot's place
            for large in (image_url(host.add("/large", bytes(20_000))), {"type": "image", "image": bytes(20_000)}):
                with pytest.raises(OverloadedError, match="MiB of images"):
                    await tokens_for(user(large))
