"""Runs the real Codex against Headway, with the settings of docs/agents.md.

python benchmarks/agents/codex.py PATH_OF_CODEX              # tasks, with the model's tokens scripted
python benchmarks/agents/codex.py PATH_OF_CODEX --real-model # one question to SmolLM2, with nothing scripted
"""

import argparse
import asyncio
import itertools
import json
import sys
from dataclasses import dataclass
from pathlib import Path

from claude_code import THOUGHT, Outcome, black_png, only_grows
from rig import HERE, KEY, NAME, Rig, call, check, enter_namespace, scripted_server, stretched_server

CONTEXT = 32_768
# By these names, Codex offers a patch tool and a search for tools, or else one tool that runs JavaScript.
WITH_PATCHES, WITH_CODE = "gpt-5.5", "gpt-6-sol"
SUB_AGENT_PRIORITY = 5
FULL_STOP_ID = 30  # in SmolLM2's vocabulary
RULES = [f"header:x-openai-subagent:*={SUB_AGENT_PRIORITY}", f"model:{WITH_PATCHES}=0", f"model:{WITH_CODE}=0"]
CONFIG = """
model = "{model}"
model_provider = "headway"
model_context_window = {context}
web_search = "disabled"
show_raw_agent_reasoning = true
{more}

[model_providers.headway]
name = "Headway"
base_url = "{url}/v1"
env_key = "HEADWAY_KEY"
stream_idle_timeout_ms = 3600000
"""
MCP_SERVER = f"""
[mcp_servers.sea]
command = {json.dumps(sys.executable)}
args = [{json.dumps(str(HERE / "mcp_server.py"))}]
default_tools_approval_mode = "approve"
required = true
"""


@dataclass
class Codex:
    rig: Rig
    program: Path

    def ask(
        self, *arguments: str, model: str = NAME, context: int = CONTEXT, more: str = "", timeout_s: float = 300
    ) -> Outcome:
        (folder := self.rig.home / ".codex").mkdir(exist_ok=True)
        (folder / "config.toml").write_text(CONFIG.format(model=model, context=context, more=more, url=self.rig.url))
        command = [self.program, "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", *arguments]
        before = len(self.rig.requests())
        done = self.rig.run(command, {"HEADWAY_KEY": KEY}, timeout_s)
        return Outcome(done.stdout if done.returncode == 0 else "", self.rig.requests()[before:], done.stderr[-2000:])


def shell(command: str) -> str:
    return call("exec_command", cmd=command)


def copies_a_file(codex: Codex) -> bool:
    (codex.rig.project / "animal.txt").write_text("walrus")
    codex.rig.script(
        {
            "Copy the animal": f"{THOUGHT}I'll read it.\n{shell('cat animal.txt')}",
            "\nwalrus": THOUGHT + shell("cp -v animal.txt copy.txt"),
            "-> 'copy.txt'": "It is copied.",
        }
    )
    outcome = codex.ask("Copy the animal")
    counts = [(each["prompt_tokens"] + each["completion_tokens"], each["cached_tokens"]) for each in outcome.requests]
    shares = [cached / earlier for (earlier, _), (_, cached) in itertools.pairwise(counts)]
    print("Of the previous turn's tokens, cached:", ", ".join(f"{share:.1%}" for share in shares))
    is_done = outcome.is_clean("It is copied.") and (codex.rig.project / "copy.txt").read_text() == "walrus"
    has_thoughts = codex.rig.prompts()[-1].count(THOUGHT) == 2 and "Let me see." in outcome.errors
    is_warm = only_grows(codex.rig) and len(shares) == 2 and min(shares) >= 0.95
    return check("runs two commands, with reasoning and a warm cache", is_done and has_thoughts and is_warm, outcome)


def calls_an_mcp_tool(codex: Codex) -> bool:
    codex.rig.script({"When is high tide": call("mcp__sea__tide", harbour="Oban"), "Oban is at noon": "At noon."})
    outcome = codex.ask("When is high tide", more=MCP_SERVER)
    return check("calls an MCP tool in its namespace", outcome.is_clean("At noon.") and only_grows(codex.rig), outcome)


def finds_a_tool_and_patches(codex: Codex) -> bool:
    patch = '*** Begin Patch\n*** Add File: tide.txt\n+"noon" \\ é\n*** End Patch\n'
    codex.rig.script(
        {
            "Note the tide": call("tool_search", query="high tide"),
            "tide in a harbour": call("mcp__sea__tide", harbour="Oban"),
            "Oban is at noon": call("apply_patch", input=patch),
            "A tide.txt": "It is noted.",
        }
    )
    outcome = codex.ask("Note the tide", model=WITH_PATCHES, more=MCP_SERVER)
    is_done = outcome.is_clean("It is noted.") and (codex.rig.project / "tide.txt").read_text() == '"noon" \\ é\n'
    return check("finds an MCP tool, calls it and applies a patch", is_done and only_grows(codex.rig), outcome)


def answers_in_a_schema(codex: Codex) -> bool:
    """The answer's grammar then also has the calls, and with them the patch tool's grammar."""
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "additionalProperties": False}
    (file := codex.rig.home / "schema.json").write_text(json.dumps(schema | {"required": ["ok"]}))
    patch = "*** Begin Patch\n*** Add File: empty.txt\n+\n*** End Patch\n"
    codex.rig.script({"Add a file": call("apply_patch", input=patch), "A empty.txt": '{"ok": true}'})
    outcome = codex.ask("--output-schema", str(file), "Add a file", model=WITH_PATCHES)
    is_done = outcome.is_clean('{"ok": true}') and (codex.rig.project / "empty.txt").exists()
    return check("applies a patch under its grammar, and answers in a schema", is_done, outcome)


def delegates(codex: Codex) -> bool:
    codex.rig.script(
        {
            "Delegate this": call("exec", input="text(6 * 7 + ' sheep')"),
            "42 sheep": call("collaboration__spawn_agent", task_name="count", message="Count them", fork_turns="none"),
            '"task_name":"/root/count"': call("collaboration__wait_agent"),
            "Payload:\nCount them": "Nine are black.",
            "Nine are black.": "It counted nine.",
        }
    )
    outcome = codex.ask("Delegate this", model=WITH_CODE)
    priorities = [each["priority"] for each in outcome.requests]
    is_done = outcome.is_clean("It counted nine.") and priorities.count(SUB_AGENT_PRIORITY) == 1
    return check("runs code, and gets an answer from a sub-agent of a worse priority", is_done, outcome)


def meets_images(codex: Codex) -> bool:
    (image := codex.rig.project / "black.png").write_bytes(black_png())
    codex.rig.script({"Look at it": call("view_image", path=str(image)), "image was left out": "I can't see it."})
    viewed, attached = codex.ask("Look at it"), codex.ask("Name this colour", "--image", str(image))
    is_told = attached.refusals == ["invalid_request"] and "This model takes no images" in attached.errors
    holds = viewed.is_clean("I can't see it.") and is_told
    return check("goes on after viewing an image, and is told why it can't attach one", holds, (viewed, attached))


def compacts(codex: Codex) -> bool:
    """It goes by the context's length in its settings. With too large a one, it must understand our refusal."""
    reads = [shell(f"yes 'a line with a few words' | head -n 900; echo End of part $(({n}))") for n in range(9)]
    cues = ["Read the parts", *(f"End of part {n}" for n in range(9))]
    script = dict(zip(cues, [*reads, "All are read."], strict=True))
    codex.rig.script(script | {"COMPACTION": "Many words.", "Many words.": "All are read.", "Go on": "Going on."})
    in_time = codex.ask("Read the parts")
    too_late = codex.ask("Read the parts", context=8 * CONTEXT)
    resumed = codex.ask("resume", "--last", "Go on")
    has_compacted = all("context compacted" in each.errors for each in (in_time, resumed))
    is_told = too_late.refusals == ["context_length_exceeded"] and "ran out of room" in too_late.errors
    holds = has_compacted and is_told and in_time.is_clean("All are read.") and "Going on." in resumed.answer
    return check("compacts in time, and knows a prompt that is too long", holds, (in_time, too_late, resumed))


TASKS = (
    copies_a_file,
    calls_an_mcp_tool,
    finds_a_tool_and_patches,
    answers_in_a_schema,
    delegates,
    meets_images,
    compacts,
)


async def run_scripted(program: Path, flags: list[str]) -> bool:
    async with scripted_server(*(f"--priority-rule={rule}" for rule in RULES), *flags, context=CONTEXT) as rig:
        passed = [task(Codex(rig, program)) for task in TASKS]
        return check("the log has no key", KEY not in rig.server.log_file.read_text()) and all(passed)


async def run_real_model(program: Path, flags: list[str]) -> bool:
    """So small a model rambles after such a prompt. Codex fails at a limit, so a full stop ends the answer."""
    limit = json.dumps({"max_new_tokens": 120, "temperature": 0, "repetition_penalty": 1.1})
    async with stretched_server("--override-generation-config", limit, *flags, eos_token_id=FULL_STOP_ID) as rig:
        outcome = Codex(rig, program).ask("What is the capital of France?", timeout_s=3600)
        print("Its answer:", ascii(outcome.answer), *(request["message"] for request in outcome.requests), sep="\n")
        return check("gets an answer from the real model", outcome.answer.strip() and not outcome.refusals, outcome)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `headway serve`.")
    parser.add_argument("codex", type=Path)
    parser.add_argument("--real-model", action="store_true")
    arguments, server_flags = parser.parse_known_args()
    enter_namespace()
    run = run_real_model if arguments.real_model else run_scripted
    sys.exit(not asyncio.run(run(arguments.codex.absolute(), server_flags)))
