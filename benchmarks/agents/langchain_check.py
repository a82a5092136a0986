"""Runs langchain-tests' standard suite for chat models against the real SmolLM2-135M-Instruct.

    python benchmarks/agents/langchain_check.py PATH_OF_PYTHON [--only-scripted]

That Python needs langchain-tests, langchain-openai and langchain-anthropic. A few tests need a better model. To show
that nothing else keeps them from passing, they run again with the model's tokens scripted.
"""

import argparse
import asyncio
import json
import shutil
import sys
from pathlib import Path

from rig import HERE, KEY, NAME, Rig, call, check, enter_namespace, scripted_server, stretched_server

# With what this model does instead.
NEED_A_BETTER_MODEL = {
    "test_agent_loop": "it doesn't call the tool unless it is forced to",
    "test_json_mode": "it writes valid JSON, but not with the keys that the prompt asks for",
    "test_structured_output_optional_param": "it doesn't end its joke within the limit on tokens",
}
HALF_A_JOKE, JOKE = {"setup": "Why purr?", "punchline": None}, {"setup": "Why purr?", "punchline": "Why not."}
WEATHER = {"the weather in": call("get_weather", location="San Francisco"), "It's sunny": "It is sunny."}
# One asks for a joke as JSON, and the other as a call.
SCRIPTS = {
    "TestChatOpenAI": WEATHER | {"no punchline": json.dumps(HALF_A_JOKE), "joke about cats": json.dumps(JOKE)},
    "TestChatAnthropic": WEATHER
    | {"no punchline": call("Joke", **HALF_A_JOKE), "joke about cats": call("Joke", **JOKE)},
}


def run_suite(rig: Rig, python: Path, selection: str) -> tuple[str, list[str]]:
    """pytest's output, and its lines for the tests that didn't pass."""
    suite = shutil.copy(HERE / "langchain_suite.py", rig.project)
    options = ["-q", "--tb=short", "--asyncio-mode=auto", "--benchmark-disable", "-k", selection]
    settings = {"HEADWAY_URL": rig.url, "HEADWAY_MODEL": NAME, "HEADWAY_KEY": KEY}
    done = rig.run([python, "-m", "pytest", suite, *options], settings, timeout_s=3600)
    if " passed" not in done.stdout:
        sys.exit(f"No test passed:\n{done.stdout}{done.stderr}")
    lines = done.stdout.splitlines()
    failures = [line for line in lines if line.startswith(("FAILED ", "ERROR langchain_suite"))]
    print(*failures, lines[-1], sep="\n")
    return done.stdout, failures


async def with_real_model(python: Path, flags: list[str]) -> bool:
    async with stretched_server(*flags, factor=1) as rig:
        output, failures = run_suite(rig, python, "test")
        refusals = [request["message"] for request in rig.requests() if request["status"] != 200]
    is_explained = all(any(f"::{name}" in line for name in NEED_A_BETTER_MODEL) for line in failures)
    return check("no request is refused", not refusals, refusals) & check("only those fail", is_explained, output)


async def with_scripted_model(python: Path, flags: list[str]) -> bool:
    passed = []
    async with scripted_server(*flags) as rig:
        for suite, script in SCRIPTS.items():
            rig.script(script)
            output, failures = run_suite(rig, python, f"{suite} and ({' or '.join(NEED_A_BETTER_MODEL)})")
            passed.append(check(f"{suite}: those that need a better model pass with a script", not failures, output))
    return all(passed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `headway serve`.")
    parser.add_argument("python", type=Path)
    parser.add_argument("--only-scripted", action="store_true")
    arguments, server_flags = parser.parse_known_args()
    enter_namespace()
    runs = [with_scripted_model] if arguments.only_scripted else [with_scripted_model, with_real_model]
    passed = [asyncio.run(run(arguments.python.absolute(), server_flags)) for run in runs]
    sys.exit(not all(passed))
