"""What the checks of third-party clients share: a network of loopback alone, a scratch home, and two servers.

Such clients call home by default, so each check begins with `enter_namespace`. SmolLM2-135M-Instruct must be in the
Hugging Face cache by then, as it is after the tests have run.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from script import PROMPTS_FILE, SCRIPT_FILE

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))

from servers import MODEL, Server, serve  # noqa: E402

NAME, KEY = "local", "sk-dummy-key-of-the-rig"
TINY_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
# SmolLM2's layout, with a place for reasoning.
THINKING_TEMPLATE = r"""
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}
    {{- message.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""


def enter_namespace() -> None:
    """Starts this program anew in a network namespace that has only loopback, unless it is in one."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, *sys.orig_argv[1:]]
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *inside])
    os.environ["HF_HUB_OFFLINE"] = "1"


def call(name: str, **arguments: object) -> str:
    """A tool call as the scripted model writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@dataclass
class Rig:
    """A running server, and scratch folders for its client."""

    server: Server
    folder: Path

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server.port}"

    @property
    def home(self) -> Path:
        return self.folder / "home"

    @property
    def project(self) -> Path:
        """The client's working directory."""
        return self.folder / "project"

    def script(self, answers: Mapping[str, str]) -> None:
        """From now on, the scripted model writes the answer whose cue, its key, comes last in the prompt."""
        (self.folder / "model" / SCRIPT_FILE).write_text(json.dumps(answers))
        (self.folder / "model" / PROMPTS_FILE).write_text("")

    def prompts(self) -> list[str]:
        """What the scripted model was asked since it got its script."""
        return list(map(json.loads, (self.folder / "model" / PROMPTS_FILE).read_text().splitlines()))

    def requests(self) -> list[dict]:
        """The log's entry for each request so far."""
        return [entry for entry in self.server.log() if "outcome" in entry]

    def environment(self, settings: Mapping[str, str]) -> dict[str, str]:
        """All of a client's environment. It gets none of ours, which may hold real keys."""
        return {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": str(self.home), "TMPDIR": str(self.home), **settings}

    def run(
        self, command: Sequence[str | Path], settings: Mapping[str, str], timeout_s: float = 300, stdin: str = ""
    ) -> subprocess.CompletedProcess[str]:
        """Runs a client to its end."""
        environment = self.environment(settings)
        return subprocess.run(
            command, cwd=self.project, env=environment, input=stdin, capture_output=True, text=True, timeout=timeout_s
        )


@asynccontextmanager
async def scripted_server(*flags: str, context: int = 65536) -> AsyncIterator[Rig]:
    """A tiny model with SmolLM2's tokenizer, which writes what `Rig.script` says. It may reason in <think> tags."""
    with tempfile.TemporaryDirectory() as scratch:
        model = _copy_of_model(Path(scratch), TINY_SHAPE | {"max_position_embeddings": context}, with_weights=False)
        (model / "chat_template.jinja").write_text(THINKING_TEMPLATE)
        (model / "sitecustomize.py").write_text(f"import script; script.install({str(model)!r})")
        paths = os.pathsep.join(filter(None, [str(model), str(HERE), os.environ.get("PYTHONPATH")]))
        async with _serving(model, "--load-format", "dummy", *flags, PYTHONPATH=paths) as rig:
            rig.script({})
            yield rig


@asynccontextmanager
async def stretched_server(*flags: str, factor: int = 4, **changes: object) -> AsyncIterator[Rig]:
    """The real SmolLM2, with its context of 8,192 tokens stretched by YaRN. `changes` go into its config.json."""
    yarn = {"rope_type": "yarn", "factor": float(factor), "original_max_position_embeddings": 8192}
    changes |= {"rope_scaling": yarn} if factor > 1 else {}
    with tempfile.TemporaryDirectory() as scratch:
        model = _copy_of_model(Path(scratch), changes, with_weights=True)
        async with _serving(model, *flags) as rig:
            yield rig


def _copy_of_model(scratch: Path, changes: dict, *, with_weights: bool) -> Path:
    from huggingface_hub import hf_hub_download

    original, copy = Path(hf_hub_download(MODEL, "config.json")).parent, scratch / "model"
    shutil.copytree(original, copy, ignore=None if with_weights else shutil.ignore_patterns("*.safetensors"))
    (copy / "config.json").write_text(json.dumps(json.loads((original / "config.json").read_text()) | changes))
    return copy


@asynccontextmanager
async def _serving(model: Path, *flags: str, **variables: str) -> AsyncIterator[Rig]:
    for name in ("home", "project"):
        (model.parent / name).mkdir()
    with patch.dict(os.environ, variables, XDG_STATE_HOME=str(model.parent / "state")):
        async with serve(str(model), "--served-model-name", NAME, "--api-key", KEY, *flags) as server:
            yield Rig(server, model.parent)


def check(name: str, holds: object, evidence: object = "") -> bool:
    """Prints the outcome of one check, with the evidence if it failed."""
    print(f"{'ok    ' if holds else 'FAILED'} {name}" + ("" if holds else f"\n{evidence}"), flush=True)
    return bool(holds)
