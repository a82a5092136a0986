"""Runs the real LiteLLM proxy in front of Headway, with the settings of docs/agents.md.

    python benchmarks/agents/litellm_proxy.py PATH_OF_LITELLM [--claude PATH_OF_CLAUDE]

The proxy reaches us by either protocol, and each of the two SDKs reaches the proxy. The model's tokens are scripted.
"""

import argparse
import asyncio
import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import anthropic
import httpx
import openai
from claude_code import ClaudeCode, copies_a_file
from rig import KEY, NAME, Rig, call, check, enter_namespace, scripted_server

PORT = 4000  # the namespace is our own, so it is free
URL = f"http://127.0.0.1:{PORT}"
START_S = 300
PROXY_KEY = "sk-dummy-key-of-the-proxy"
CONFIG = """
model_list:
  - model_name: by-openai
    litellm_params: {{model: hosted_vllm/{name}, api_base: "{url}/v1", api_key: {key}}}
  - model_name: by-anthropic
    litellm_params: {{model: anthropic/{name}, api_base: "{url}", api_key: {key}}}
  - model_name: background-by-openai
    litellm_params: {{model: hosted_vllm/{name}, api_base: "{url}/v1", api_key: {key}, extra_headers: {last}}}
  - model_name: background-by-anthropic
    litellm_params: {{model: anthropic/{name}, api_base: "{url}", api_key: {key}, extra_headers: {last}}}
"""
ROUTES = {"by-openai": "/v1/chat/completions", "by-anthropic": "/v1/messages"}
QUESTION = {"role": "user", "content": "How is the weather?"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
SCRIPT = {"the weather?": "I'll look.\n" + call("weather", city="Tromsø"), "Sleet.": "It sleets."}


@contextlib.contextmanager
def proxy(rig: Rig, program: Path) -> Iterator[None]:
    config, log = rig.home / "litellm.yaml", rig.home / "litellm.log"
    config.write_text(CONFIG.format(name=NAME, url=rig.url, key=KEY, last='{X-Vllm-Priority: "10"}'))
    offline = dict.fromkeys(("LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"), "True")
    environment = rig.environment(offline | {"LITELLM_MASTER_KEY": PROXY_KEY})
    command = [program, "--config", config, "--host", "127.0.0.1", "--port", str(PORT)]
    with (
        log.open("w") as sink,
        subprocess.Popen(command, cwd=rig.home, env=environment, stdout=sink, stderr=sink) as it,
    ):
        try:
            deadline_s = time.monotonic() + START_S
            while not is_up():
                if it.poll() is not None or time.monotonic() > deadline_s:
                    sys.exit(f"LiteLLM didn't start:\n{log.read_text()[-3000:]}")
                time.sleep(1)
            yield
        finally:
            it.terminate()


def is_up() -> bool:
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{URL}/health/liveliness").is_success
    return False


def with_openai(model: str, *, stream: bool) -> tuple[dict, str]:
    """A call's arguments, and the answer to its result."""
    completions = openai.OpenAI(base_url=URL, api_key=PROXY_KEY, max_retries=0).chat.completions
    asked = {"model": model, "tools": [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]}

    def ask(*messages: dict):
        if not stream:
            return completions.create(messages=messages, **asked).choices[0].message
        with completions.stream(messages=messages, **asked) as events:
            return events.get_final_completion().choices[0].message

    first = ask(QUESTION)
    (made,) = first.tool_calls
    result = {"role": "tool", "tool_call_id": made.id, "content": "Sleet."}
    return json.loads(made.function.arguments), ask(QUESTION, first.model_dump(exclude_none=True), result).content


def with_anthropic(model: str, *, stream: bool) -> tuple[dict, str]:
    api = anthropic.Anthropic(base_url=URL, api_key=PROXY_KEY, max_retries=0).messages
    asked = {"model": model, "max_tokens": 200, "tools": [{"name": "weather", "input_schema": CITY}]}

    def ask(*messages: dict):
        if not stream:
            return api.create(messages=messages, **asked).content
        with api.stream(messages=messages, **asked) as events:
            return events.get_final_message().content

    first = ask(QUESTION)
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": first[-1].id, "content": "Sleet."}]}
    return first[-1].input, ask(QUESTION, {"role": "assistant", "content": first}, result)[-1].text


def checks(rig: Rig) -> Iterator[bool]:
    rig.script(SCRIPT)
    for model, route in ROUTES.items():
        for converse in (with_openai, with_anthropic):
            for name, stream, priority in [(model, False, 0), (model, True, 0), (f"background-{model}", True, 10)]:
                before = len(rig.requests())
                said = converse(name, stream=stream)
                seen = [(each["route"], each["status"], each["priority"]) for each in rig.requests()[before:]]
                is_right = said == ({"city": "Tromsø"}, "It sleets.") and seen == 2 * [(route, 200, priority)]
                yield check(f"{converse.__name__}, {name}, {'streamed' if stream else 'whole'}", is_right, (said, seen))
        yield knows_a_full_context(model)


def knows_a_full_context(model: str) -> bool:
    """LiteLLM goes by our message to fall back on a model with a longer context."""
    body = {"model": model, "messages": [{"role": "user", "content": 70_000 * "word "}]}
    reply = httpx.post(f"{URL}/v1/chat/completions", json=body, headers={"X-Api-Key": PROXY_KEY}, timeout=120)
    return check(f"{model}, too long a prompt", "ContextWindowExceededError" in reply.text, reply.text)


def claude_code_checks(rig: Rig, program: Path) -> Iterator[bool]:
    for model in ROUTES:
        print(f"Claude Code, {model}:")
        yield copies_a_file(ClaudeCode(rig, program, URL, PROXY_KEY, model, f"background-{model}"))


async def main(litellm: Path, claude: Path | None, flags: list[str]) -> bool:
    async with scripted_server(*flags) as rig:
        with proxy(rig, litellm):
            return all([*checks(rig), *(claude_code_checks(rig, claude) if claude else ())])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `headway serve`.")
    parser.add_argument("litellm", type=lambda path: Path(path).absolute())
    parser.add_argument("--claude", type=lambda path: Path(path).absolute(), help="also run it through the proxy")
    arguments, server_flags = parser.parse_known_args()
    enter_namespace()
    sys.exit(not asyncio.run(main(arguments.litellm, arguments.claude, server_flags)))
