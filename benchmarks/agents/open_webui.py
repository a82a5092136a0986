"""Runs the real Open WebUI against Headway, with the settings of docs/agents.md, and chats with it in Chromium.

python benchmarks/agents/open_webui.py PATH_OF_OPEN_WEBUI
"""

import argparse
import asyncio
import json
import shutil
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
from playwright.async_api import Page, async_playwright
from rig import KEY, NAME, Rig, check, enter_namespace, stretched_server

PORT, PATIENCE_S = 8080, 600  # the namespace has every port free
URL = f"http://127.0.0.1:{PORT}"
BACKGROUND_PRIORITY, TASKS_OF_A_NEW_CHAT = 10, 3  # follow-up questions, a title and tags
# For this check alone: no login, no outside services, and no embedding model, which would need torch.
ISOLATION = {
    "WEBUI_AUTH": "false",
    "OFFLINE_MODE": "true",
    "ENABLE_OLLAMA_API": "false",
    "RAG_EMBEDDING_ENGINE": "openai",
}


def settings_of_the_guide(rig: Rig) -> dict[str, str]:
    return {
        "OPENAI_API_BASE_URL": f"{rig.url}/v1",
        "OPENAI_API_KEY": KEY,
        "DEFAULT_MODELS": NAME,
        "TASK_MODEL_EXTERNAL": "background",
        "TASK_MODEL_PARAMS": json.dumps({"max_tokens": 200}),
    }


@asynccontextmanager
async def open_webui(rig: Rig, program: Path) -> AsyncIterator[None]:
    environment = rig.environment(settings_of_the_guide(rig) | ISOLATION | {"DATA_DIR": str(rig.home)})
    log_file = rig.folder / "open-webui.log"
    with log_file.open("w") as log:
        command = program, "serve", "--host", "127.0.0.1", "--port", str(PORT)
        process = await asyncio.create_subprocess_exec(*command, cwd=rig.home, env=environment, stdout=log, stderr=log)
    try:
        async with asyncio.timeout(PATIENCE_S):
            while not await is_up():
                if process.returncode is not None:
                    sys.exit(f"Open WebUI didn't start:\n{log_file.read_text()[-3000:]}")
                await asyncio.sleep(1)
        yield
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def is_up() -> bool:
    with suppress(aiohttp.ClientConnectionError):
        async with aiohttp.request("GET", f"{URL}/health") as reply:
            return reply.ok
    return False


async def until(condition: Callable[[], object]) -> None:
    async with asyncio.timeout(PATIENCE_S):
        while not condition():  # noqa: ASYNC110 (the state is in a log)
            await asyncio.sleep(0.1)


async def say(page: Page, text: str) -> None:
    await page.locator("#chat-input").fill(text)
    await page.locator("#send-message-button").click()


async def chat(rig: Rig, page: Page) -> bool:
    def calls(priority: int | None = None) -> list[dict]:
        chats = [each for each in rig.requests() if each["route"] == "/v1/chat/completions"]
        return [each for each in chats if priority in (None, each["priority"])]

    await page.goto(URL)
    await page.get_by_role("button", name="Okay, Let's Go!").click()  # under the release notes
    await say(page, "Name three rivers.")
    await until(calls)
    await asyncio.sleep(1)  # the first task has begun by then
    await say(page, "Which of them is the longest?")
    await until(lambda: len(calls(BACKGROUND_PRIORITY)) > TASKS_OF_A_NEW_CHAT or any(c["status"] != 200 for c in calls()))
    turns, tasks = calls(0), calls(BACKGROUND_PRIORITY)
    for each in calls():
        facts = ("priority", "prompt_tokens", "cached_tokens", "completion_tokens", "preemptions", "queue_ms")
        print({name: each.get(name) for name in facts})
    answers = await page.locator("#response-content-container").all_inner_texts()
    results = [
        check("every request is answered", all(each["status"] == 200 for each in rig.requests()), rig.requests()),
        check("the page shows both answers", len(answers) == 2 and all(map(str.strip, answers)), answers),
        check("a turn preempts a task", any(each["preemptions"] for each in tasks), tasks),
        check("no turn is preempted", not any(each["preemptions"] for each in turns), turns),
        check("the next turn is cached", turns[1]["cached_tokens"] >= turns[0]["prompt_tokens"] - 16, turns),
    ]
    return all(results)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", type=Path)
    parser.add_argument("--screenshot", type=Path, help="Where to save a picture of the page at the end.")
    options = parser.parse_args()
    flags = ["--priority-rule", f"model:background={BACKGROUND_PRIORITY}", "--max-num-seqs", "1", "--num-threads", "1"]
    flags += ["--override-generation-config", json.dumps({"max_new_tokens": 200})]  # a small model may never stop
    async with stretched_server(*flags, factor=1) as rig, open_webui(rig, options.program), async_playwright() as driver:
        browser = await driver.chromium.launch(executable_path=shutil.which("chromium"), env=rig.environment({}))
        page = await browser.new_page()
        page.set_default_timeout(120_000)
        try:
            has_passed = await chat(rig, page)
        finally:
            if options.screenshot:
                await page.screenshot(path=options.screenshot)
    sys.exit(not has_passed)


if __name__ == "__main__":
    enter_namespace()
    asyncio.run(main())
