"""How many real JSON schemas a server accepts without `strict`, and whether the answers follow them."""

import argparse
import asyncio
import json
import random
import sys
from collections import Counter
from pathlib import Path

import aiohttp
from jsonschema import Draft202012Validator, validators
from referencing import Registry
from servers import MODEL, Server, serve

PASSED_OVER = "Passing over these keywords of a schema that isn't strict: "
MIN_SHARE = 0.98


async def ask(http: aiohttp.ClientSession, schema: dict, max_tokens: int) -> dict:
    body = {
        "messages": [{"role": "user", "content": "Write a very short example, as JSON."}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "example", "schema": schema}},
        "max_tokens": max_tokens,
        "seed": 0,
    }
    async with http.post("/v1/chat/completions", json=body) as response:
        return await response.json()


async def keywords_passed_over(http: aiohttp.ClientSession, server: Server, schema: dict) -> list[str]:
    """Call it for one schema at a time, so that the log's new lines are this one's."""
    known = len(server.log())
    await ask(http, schema, 1)
    lines = [entry["message"] for entry in server.log()[known:] if entry["message"].startswith(PASSED_OVER)]
    return [keyword for line in lines for keyword in line.removeprefix(PASSED_OVER).split(", ")]


def follows(answer: object, schema: dict, but_for: list[str]) -> bool:
    full = validators.validator_for(schema, default=Draft202012Validator)
    relaxed = validators.extend(full, dict.fromkeys(but_for, lambda *_: ()))
    # Without a registry of its own, a validator would fetch the addresses in `$ref`.
    return any(validator(schema, registry=Registry()).is_valid(answer) for validator in (relaxed, full))


def outcome_of(reply: dict, schema: dict, passed_over: list[str]) -> str:
    if "error" in reply:
        return "refused"
    (choice,) = reply["choices"]
    if choice["finish_reason"] == "length":
        return "unfinished"
    return "valid" if follows(json.loads(choice["message"]["content"]), schema, passed_over) else "invalid"


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of schemas, such as `data` in guidance-ai/jsonschemabench")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-tokens", type=int, default=600)
    options = parser.parse_args()
    files = random.Random(options.seed).sample(sorted(options.folder.rglob("*.json")), options.count)
    schemas = [json.loads(file.read_bytes()) for file in files]
    async with (
        serve(MODEL) as server,
        aiohttp.ClientSession(f"http://127.0.0.1:{server.port}", timeout=aiohttp.ClientTimeout(1800)) as http,
    ):
        passed_over = [await keywords_passed_over(http, server, schema) for schema in schemas]
        replies = await asyncio.gather(*(ask(http, schema, options.max_tokens) for schema in schemas))
    outcomes = list(map(outcome_of, replies, schemas, passed_over))
    for file, outcome, keywords, reply in zip(files, outcomes, passed_over, replies, strict=True):
        if keywords or outcome in ("refused", "invalid"):
            print(f"{file.name}: {outcome}; passed over {keywords}", reply.get("error", {}).get("message", ""))
    counts = Counter(outcomes)
    print(f"{dict(counts)}; {sum(map(bool, passed_over))} with keywords passed over")
    sys.exit(counts["invalid"] > 0 or counts["refused"] > (1 - MIN_SHARE) * options.count)


if __name__ == "__main__":
    asyncio.run(main())
