"""Runs the real Claude Code against Headway, with the settings of docs/agents.md.

python benchmarks/agents/claude_code.py PATH_OF_CLAUDE              # tasks, with the model's tokens scripted
python benchmarks/agents/claude_code.py PATH_OF_CLAUDE --real-model # one question to SmolLM2, with nothing scripted
"""

import argparse
import asyncio
import base64
import itertools
import json
import struct
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path

from rig import HERE, KEY, NAME, Rig, call, check, enter_namespace, scripted_server, stretched_server

CONTEXT = 65_536
SMALL_MODEL = "background"
RULE = "--priority-rule", f"model:{SMALL_MODEL}=10"
THOUGHT = "<think>\nLet me see.\n</think>\n\n"
ALLOWED_TOOLS = "Read,Write,Agent,mcp__sea__tide"


@dataclass
class Outcome:
    """What Claude Code printed at the end of a task, and what the server logged for it."""

    answer: str
    requests: list[dict]
    errors: str

    @property
    def refusals(self) -> list[str]:
        return [request["outcome"] for request in self.requests if request["status"] != 200]

    def is_clean(self, answer: str) -> bool:
        return answer in self.answer and not self.refusals


@dataclass
class ClaudeCode:
    rig: Rig
    program: Path
    gateway_url: str | None = None
    key: str = KEY
    model: str = NAME
    small_model: str = SMALL_MODEL

    def ask(self, question: str | list[dict], *flags: str, timeout_s: float = 300, **variables: str) -> Outcome:
        settings = {
            "ANTHROPIC_BASE_URL": self.gateway_url or self.rig.url,
            "ANTHROPIC_API_KEY": self.key,
            "ANTHROPIC_MODEL": self.model,
            **{f"ANTHROPIC_DEFAULT_{size}_MODEL": self.model for size in ("OPUS", "SONNET")},
            "ANTHROPIC_DEFAULT_HAIKU_MODEL": self.small_model,
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        formats = ["--input-format", "stream-json", "--output-format", "stream-json", "--verbose"]
        tools = ["--allowedTools", ALLOWED_TOOLS, "--disallowedTools", "WebSearch"]
        turn = json.dumps({"type": "user", "message": {"role": "user", "content": question}})
        before = len(self.rig.requests())
        done = self.rig.run(
            [self.program, "-p", *formats, *tools, *flags], settings | variables, timeout_s, turn + "\n"
        )
        results = [each for each in map(json.loads, done.stdout.splitlines()) if each["type"] == "result"]
        answer = "\n".join(each["result"] for each in results if not each["is_error"])
        return Outcome(answer, self.rig.requests()[before:], done.stderr + (done.stdout[-2000:] if not answer else ""))


def black_png() -> bytes:
    def chunk(content: bytes) -> bytes:
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    parts = b"IHDR" + struct.pack(">IIBBBBB", 8, 8, 8, 0, 0, 0, 0), b"IDAT" + zlib.compress(bytes(72)), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts))


def only_grows(rig: Rig) -> bool:
    return all(later.startswith(earlier) for earlier, later in itertools.pairwise(rig.prompts()))


def read(path: Path) -> str:
    return call("Read", file_path=str(path))


def copies_a_file(claude: ClaudeCode) -> bool:
    source, copy = claude.rig.project / "animal.txt", claude.rig.project / "copy.txt"
    source.write_text("walrus")
    copy.unlink(missing_ok=True)
    claude.rig.script(
        {
            "Copy the animal": f"{THOUGHT}I'll read it.\n{read(source)}",
            "\twalrus": THOUGHT + call("Write", file_path=str(copy), content="walrus é\n"),
            str(copy): "It is copied.",
        }
    )
    outcome = claude.ask("Copy the animal")
    counts = [(each["prompt_tokens"] + each["completion_tokens"], each["cached_tokens"]) for each in outcome.requests]
    shares = [cached / earlier for (earlier, _), (_, cached) in itertools.pairwise(counts)]
    print("Of the previous turn's tokens, cached:", ", ".join(f"{share:.1%}" for share in shares))
    is_done = outcome.is_clean("It is copied.") and copy.read_text() == "walrus é\n"
    is_warm = only_grows(claude.rig) and len(shares) == 2 and min(shares) >= 0.95
    return check("reads and writes a file, with thinking and a warm cache", is_done and is_warm, outcome)


def reads_an_image_and_a_pdf(claude: ClaudeCode) -> bool:
    image, pdf = claude.rig.project / "black.png", claude.rig.project / "empty.pdf"
    image.write_bytes(black_png())
    pdf.write_text("%PDF-1.4\n1 0 obj<</Type/Catalog>>endobj\ntrailer<</Root 1 0 R>>\n%%EOF\n")
    claude.rig.script({"Look at both": read(image) + read(pdf), "was left out": "I can't see them."})
    outcome = claude.ask("Look at both")
    is_told = all(f"The {kind} was left out" in claude.rig.prompts()[-1] for kind in ("image", "document"))
    return check("goes on after parallel calls read an image and a PDF", outcome.is_clean("can't") and is_told, outcome)


def drops_a_pasted_image(claude: ClaudeCode) -> bool:
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(black_png()).decode()}
    claude.rig.script({"Name this colour": "I can't see it."})
    outcome = claude.ask([{"type": "image", "source": source}, {"type": "text", "text": "Name this colour"}])
    has_recovered = outcome.refusals == ["invalid_request"] and "can't see" in outcome.answer
    return check("drops a pasted image after one refusal", has_recovered, outcome)


def delegates(claude: ClaudeCode) -> bool:
    task = call("Agent", description="Count", prompt="Count the sheep", subagent_type="general-purpose", model="haiku")
    claude.rig.script({"Delegate this": task, "Count the sheep": "Nine sheep.", "Nine sheep.": "It counted nine."})
    outcome = claude.ask("Delegate this")
    went_last = [request["priority"] for request in outcome.requests].count(10) == 1
    is_done = outcome.is_clean("It counted nine.")
    return check("gets an answer from a sub-agent, whose small model goes last", is_done and went_last, outcome)


def finds_and_calls_an_mcp_tool(claude: ClaudeCode) -> bool:
    servers = {"mcpServers": {"sea": {"command": sys.executable, "args": [str(HERE / "mcp_server.py")]}}}
    claude.rig.script(
        {
            "When is high tide": call("ToolSearch", query="select:mcp__sea__tide", max_results=1),
            "tide in a harbour": call("mcp__sea__tide", harbour="Oban"),
            "Oban is at noon": "At noon.",
        }
    )
    outcome = claude.ask("When is high tide", "--mcp-config", json.dumps(servers))
    return check("finds an MCP tool and calls it", outcome.is_clean("At noon.") and only_grows(claude.rig), outcome)


def counts_its_context(claude: ClaudeCode) -> bool:
    outcome = claude.ask("/context")
    has_counted = {request["route"] for request in outcome.requests} == {"/v1/messages/count_tokens"}
    return check("counts its context", outcome.is_clean("Tokens") and has_counted, outcome)


def reads_more_than_fits(claude: ClaudeCode, **variables: str) -> tuple[Outcome, bool]:
    """The outcome, and whether it went on from a summary."""
    files = [claude.rig.project / f"long{number}.txt" for number in range(8)]
    for file in files:
        file.write_text(450 * "a line that has quite a few words in it\n" + f"End of {file.stem}.")
    answers = [*map(read, files), "I have read them all."]
    cues = ["Read the long files", *(f"End of {file.stem}." for file in files)]
    about_summary = {"<summary>": "<summary>Many words.</summary>", "Many words.": answers[-1]}
    claude.rig.script(dict(zip(cues, answers, strict=True)) | about_summary)
    outcome = claude.ask("Read the long files", **variables)
    return outcome, "read them all" in outcome.answer and "Many words." in claude.rig.prompts()[-1]


def compacts_in_time(claude: ClaudeCode) -> bool:
    outcome, has_compacted = reads_more_than_fits(claude)
    return check("compacts before its context is full", has_compacted and not outcome.refusals, outcome)


def compacts_when_refused(claude: ClaudeCode) -> bool:
    outcome, has_compacted = reads_more_than_fits(claude, CLAUDE_CODE_MAX_CONTEXT_TOKENS="1000000")
    was_refused = outcome.refusals == ["context_length_exceeded"]
    return check("compacts when told that its prompt is too long", has_compacted and was_refused, outcome)


TASKS = (
    copies_a_file,
    reads_an_image_and_a_pdf,
    drops_a_pasted_image,
    delegates,
    finds_and_calls_an_mcp_tool,
    counts_its_context,
    compacts_in_time,
    compacts_when_refused,
)


async def run_scripted(program: Path, flags: list[str]) -> bool:
    async with scripted_server(*RULE, *flags, context=CONTEXT) as rig:
        passed = [task(ClaudeCode(rig, program)) for task in TASKS]
        return check("the log has no key", KEY not in rig.server.log_file.read_text()) and all(passed)


async def run_real_model(program: Path, flags: list[str]) -> bool:
    """So small a model is lost in such a prompt, and might never end. Stop sequences end it after a sentence."""
    one_sentence = {"stop_sequences": [".", "\n", "?", "!"], "min_tokens": 4}
    async with stretched_server(*RULE, *flags) as rig:
        outcome = ClaudeCode(rig, program).ask(
            "What is the capital of France?",
            timeout_s=3600,
            CLAUDE_CODE_MAX_OUTPUT_TOKENS="200",
            CLAUDE_CODE_EXTRA_BODY=json.dumps(one_sentence),
        )
        print("Its answer:", ascii(outcome.answer), *(request["message"] for request in outcome.requests), sep="\n")
        return check("gets an answer from the real model", outcome.answer and not outcome.refusals, outcome)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `headway serve`.")
    parser.add_argument("claude", type=Path)
    parser.add_argument("--real-model", action="store_true")
    arguments, server_flags = parser.parse_known_args()
    enter_namespace()
    run = run_real_model if arguments.real_model else run_scripted
    sys.exit(not asyncio.run(run(arguments.claude.absolute(), server_flags)))
