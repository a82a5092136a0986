"""What clients see of the prefix cache. Each test has salts of its own, since they share a server."""

from in_process import stepped_server
from serving import events

from headway import EngineConfig
from headway.api.http.keys import Keys

PROMPT = list(range(1000, 1040))  # two full blocks


def cached_tokens(server, **body):
    usage = server.complete(**{"prompt": PROMPT, "max_tokens": 1} | body).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_prompt_is_reused_only_under_the_same_salt(server):
    before = server.metric("prefix_cache_hits_total")
    salts = [None, "a\ud83d", "a\ud83e", "", "a\ud83d"]
    assert [cached_tokens(server, cache_salt=salt) for salt in salts] == [0, 0, 0, 32, 32]
    assert server.metric("prefix_cache_hits_total") == before + 64


def test_cached_tokens_count_once_for_all_choices(server):
    assert [cached_tokens(server, cache_salt="choices", n=3) for _ in range(2)] == [0, 32]


def test_chat_stream_reports_cached_tokens_in_its_usage(server):
    request = {
        "cache_salt": "chat" * 10_000,
        "max_tokens": 1,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    usages = [events(server.chat(**request))[-1]["usage"] for _ in range(2)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 32]


async def test_keys_share_a_cache_only_within_their_group(tiny_model, tmp_path):
    groups = {"a": "", "b": "", "c": 'cache_group = "a"', "d": 'cache_group = "a"', "e": 'cache_group = "b"'}
    tables = (f'[keys.{name}]\nkey = "sk-{name}"\n{group}\n' for name, group in groups.items())
    (file := tmp_path / "keys.toml").write_text("".join(tables))
    async with stepped_server(EngineConfig(tiny_model), Keys(["sk-x", "sk-y"], file)) as server:

        async def is_cached(name, salt=None):
            body = {"prompt": list(range(100, 140)), "max_tokens": 1, "cache_salt": salt}
            reply = await server.http.post("/v1/completions", json=body, headers={"Authorization": f"Bearer sk-{name}"})
            return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

        assert [name for name in "abcdexy" if await is_cached(name)] == ["d"]
        assert [name for name in "abcdexy" if not await is_cached(name)] == []
        assert [await is_cached(name, salt="key a") for name in "bcd"] == [False, False, True]
