import json

import pytest

JSON = {"Content-Type": "application/json"}
BROKEN_SCHEMA = {"properties": {"a": {"$ref": "#/nowhere"}}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": BROKEN_SCHEMA, "strict": True}}


def assert_refused(reply, cause, status=400):
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert cause in error["message"]
    assert len(error["message"]) < 400


def short(value):
    return ascii(value)[:50]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [[]]}, "empty"),
        ({"prompt": None}, "prompt"),
        ({"prompt": 5}, "prompt: must be a string or a list of token ids"),
        ({"prompt": [1, "a"]}, "prompt: must be"),
        ({"prompt": [True]}, "prompt: must be"),
        ({"prompt": ["a", [1]]}, "prompt: must be"),
        ({"prompt": ["a", ""]}, "empty: it has no tokens. This is about prompt[1]"),
        ({"prompt": ["a"] * 9, "n": 128}, "at most 1024 choices"),
        ({"prompt": ["a"] * 1025}, "at most 1024 choices, but 1025 prompts"),
        ({"prompt": [49152]}, "token ids are ints from 0 to 49151"),
        ({"prompt": [-1]}, "holds -1"),
        ({"prompt": [10**30]}, "token ids are"),
        ({"prompt": [5] * 2048}, "This model's maximum context length is 2048"),
        ({"prompt": "word " * 3000}, "maximum context length"),
        ({"prompt": "word " * 10**6}, "maximum context length"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": "8"}, "max_tokens"),
        ({"max_tokens": 10**30}, "max_tokens"),
        ({"max_completion_tokens": -1}, "max_completion_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"top_p": float("inf")}, "top_p"),
        ({"top_k": 2**70}, "top_k"),
        ({"seed": 2**70}, "seed"),
        ({"logprobs": 21}, "logprobs"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"logit_bias": {"the": 1}}, "logit_bias"),
        ({"logit_bias": {"\ud83d": 1}}, "logit_bias"),
        ({"logit_bias": {"5": float("nan")}}, "logit_bias"),
        ({"stop": [""]}, "stop"),
        ({"stop": 5}, "stop"),
        ({"stop_token_ids": [49152]}, "stop_token_ids"),
        ({"priority": "urgent"}, "priority"),
        ({"priority": 1.5}, "priority"),
        ({"priority": True}, "priority"),
        ({"priority": 2**31}, "priority"),
        ({"priority": 0, "scheduling_params": {"priority": 2}}, "scheduling_params.priority is 2"),
        ({"scheduling_params": {"priorty": 1}}, "the known keys are: priority"),
        ({"scheduling_params": {"max_queue_ms": 0}}, "max_queue_ms: Input should be greater than 0"),
        ({"scheduling_params": {"ttft_slo_ms": -1}}, "ttft_slo_ms: Input should be greater than 0"),
        ({"scheduling_params": {"tpot_slo_ms": float("nan")}}, "tpot_slo_ms: Input should be a finite number"),
        ({"scheduling_params": {"tpot_slo_ms": 1e300}}, "tpot_slo_ms: Input should be less than"),
        ({"scheduling_params": {"tpot_slo_ms": True}}, "tpot_slo_ms: Input should be a valid number"),
        ({"scheduling_params": {"buffer_response": "yes"}}, "buffer_response: Input should be a valid boolean"),
        ({"scheduling_params": [1]}, "scheduling_params: must be a JSON object"),
        ({"service_tier": "gold"}, "service_tier"),
        ({"n": 0}, "n must be an integer from 1 to 128"),
        ({"n": 129}, "n must be an integer from 1 to 128"),
        ({"n": True}, "n: Input should be a valid integer"),
        ({"best_of": 2}, "best_of = 2 is not supported"),
        ({"cache_salt": 5}, "cache_salt: Input should be a valid string"),
        ({"min_tokens": 9}, "min_tokens must be an integer from 0 to 8"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens must be -1 or at least 1"),
        ({"prompt": [[5] * 2000] * 30, "echo": True, "logprobs": 20}, "at most 1048576 logprobs"),
        ({"guided_regex": "("}, "guided_regex can't be enforced"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "only one of guided_regex and guided_choice"),
        ({"guided_regex": "a" * 2**19}, "the limit is 524288"),
        ({"guided_json": {"$ref": "#"}}, "no token is allowed"),
        ({"guided_json": {"uniqueItems": True}}, "uniqueItems"),
        ({"guided_json": "{"}, "not valid JSON"),
        ({"guided_json": {"type": "wizard"}}, "wizard"),
        ({"guided_json": {"$ref": "http://127.0.0.1:1/schema"}}, "guided_json can't be enforced"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one of"),
        ({"structured_outputs": {"regexp": "a"}}, "unknown key 'regexp'"),
        ({"structured_outputs": {"grammar": "what?"}}, "neither Lark"),
        ({"structured_outputs": {"grammar": "start: missing"}}, "missing"),
        ({"structured_outputs": {"grammar": "start: <no_such_token>"}}, "no_such_token"),
        ({"tools": [{"type": "function"}]}, "not supported on this route"),
        ({"suffix": "\ud83d"}, "suffix"),
        ({"\ud83d": 1}, "Unicode"),
    ],
    ids=short,
)
def test_bad_completion_is_refused_with_its_cause(server, body, cause, stream):
    assert_refused(server.complete(**body, stream=stream), cause)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "hi"}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages[0]: a user message needs content"),
        ({"messages": [{"role": "wizard", "content": "hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "text parts"),
        ({"messages": [{"role": "user", "content": "word " * 3000}]}, "maximum context length"),
        ({"messages": [{"role": "user", "content": "a"}] * 20_001}, "at most 20000"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools[0].type: must be 'function'"),
        ({"chat_template_kwargs": {"a": json.loads("[" * 200 + "]" * 200)}}, "more than 100 levels"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tool_choice": "any"}, "tool_choice: must be"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "not among the tools"),
        ({"tools": [TOOL], "tool_choice": "required"}, "'f' can't be enforced: $ref at"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}, "schema is required"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "can't set 'chat_template'"),
        ({"add_generation_prompt": True, "continue_final_message": True}, "can't both be true"),
        ({"reasoning_effort": "heroic"}, "reasoning_effort"),
        ({"prompt_logprobs": 1}, "can't be streamed"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"echo": True}, "echo"),
    ],
    ids=short,
)
def test_bad_chat_is_refused_with_its_cause(server, body, cause):
    assert_refused(server.chat(**body, stream=True), cause)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/responses", {"input": []}, "input is empty"),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "a"}]}, "--enable-response-store"),
        ("/v1/responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "text parts"),
        ("/v1/responses", {"input": "a", "previous_response_id": "resp_1"}, "previous_response_id"),
        ("/v1/responses", {"input": "a", "store": True}, "store"),
        ("/v1/responses", {"input": "a", "n": 2}, "n = 2"),
        (
            "/v1/responses",
            {"input": "a", "text": {"format": {"type": "json_schema", "strict": True, "schema": {"type": 1}}}},
            "text.format can't be enforced: type at '#'",
        ),
        ("/v1/responses", {"input": "é", "text": {"é": float("nan")}}, "text: holds nan"),
        ("/v1/responses", {"input": "a", "metadata": {"a": "a" * 2**22}}, "metadata: may have at most 4194304"),
        ("/tokenize", {}, "either prompt or messages"),
        ("/tokenize", {"prompt": "a" * 2**23}, "characters are tokenized at once"),
        ("/detokenize", {"tokens": [2**40]}, "token ids are"),
    ],
    ids=short,
)
def test_bad_request_to_another_route_is_refused_with_its_cause(server, path, body, cause):
    assert_refused(server.post(path, body), cause)


@pytest.mark.parametrize(
    ("content", "headers", "cause"),
    [
        (b'{"prompt": ', JSON, "not valid JSON"),
        (b'{"prompt": "\xff"}', JSON, "not valid JSON"),
        (b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", JSON, "not valid JSON"),
        (b'{"prompt" "a"}', JSON, "Expecting ':' delimiter at character 10"),
        (b"[" * 100_000, JSON, "nested too deeply"),
        (b"", JSON, "JSON object"),
        (b"[]", JSON, "JSON object"),
        (b"null", JSON, "JSON object"),
        (b'{"prompt": "Hi"}', {}, "Content-Type"),
        (b'{"prompt": "Hi"}', {"Content-Type": "application/x-www-form-urlencoded"}, "Content-Type"),
        (b'{"prompt": "Hi"}', JSON | {"X-Vllm-Priority": "high"}, "X-Vllm-Priority"),
        (b'{"prompt": "Hi"}', JSON | {"X-Vllm-Priority": str(2**31)}, "X-Vllm-Priority"),
    ],
    ids=short,
)
def test_bad_body_or_header_is_refused_with_its_cause(server, content, headers, cause):
    assert_refused(server.http.post("/v1/completions", content=content, headers=headers), cause)


def called_with(arguments):
    return [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        ({"user": json.loads("[" * 256 + "]" * 256)}, "the limit is 256 levels"),
        ({"user": [{}] * 2**19}, "at most 524288 strings, keys, lists and objects"),
        (dict.fromkeys(map(str, range(1000))), "The body may have at most 1000 fields"),
        ({"stop": ["a"] * (2**17 + 1)}, "stop may have at most 131072 strings"),
        ({"stop": "a" * 4097}, "stop may have at most 4096 characters in one string"),
        ({"stop": ["a" * 4096] * 1025}, "stop may have at most 4194304 characters in all"),
        ({"n": 128, "stop_token_ids": list(range(2**15 + 1))}, "at most 4194304 entries over all choices"),
        ({"guided_json": {"title": "a" * 2**20}}, "guided_json may have at most 1048576 characters"),
        ({"structured_outputs": {"json": " " * 2**20}}, "structured_outputs may have at most 1048576 characters"),
        ({"guided_grammar": "\n" * 2**19}, "the limit for GBNF is 65536"),
        ({"tools": [{"function": {"name": "f", "description": "a" * 2**20}}] * 4}, "tools: may have at most 4194304"),
        ({"chat_template_kwargs": {"a": "a" * 2**22}}, "chat_template_kwargs: may have at most 4194304"),
        ({"messages": called_with("[]," * 2**17) * 3}, "at most 524288 are commas and opening brackets"),
        ({"messages": called_with("1" * 2**21) * 3}, "at most 4194304 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_chat_over_a_limit_is_told_the_limit(server, body, limit):
    assert_refused(server.chat(**body), limit)


def test_bias_for_the_whole_vocabulary_is_taken(server):
    bias = dict.fromkeys(range(49152), -100) | {49151: 100}
    assert server.complete(logit_bias=bias, max_tokens=1, return_token_ids=True).json()["choices"][0]["token_ids"] == [
        49151
    ]


def test_huge_body_is_refused(server):
    assert_refused(server.complete(prompt="a" * 2**25), "larger than 32 MiB", status=413)


def test_wrong_route_method_and_model(server):
    assert_refused(server.http.get("/v1/nothing"), "GET /v1/nothing", status=404)
    assert_refused(server.http.get("/v1/completions"), "Method Not Allowed", status=405)
    assert_refused(server.complete(model="\ud83d"), "does not exist", status=404)


def test_unknown_field_is_ignored_and_logged_once_as_text(server):
    for _ in range(2):
        assert server.complete(**{"odd\nfield": 1}).status_code == 200
    assert server.log.count(r"unknown request field 'odd\nfield'") == 1
