"""Makes an engine process write the answers of a script, for a client that needs a model to choose a tool call.

Only the logits are changed. The sampler, the scheduler, the cache and the frontend run as always.
"""

import functools
import json
import sys
from pathlib import Path

SCRIPT_FILE, PROMPTS_FILE = "script.json", "prompts.jsonl"
UNSCRIPTED = "The script has no answer to this."
END_OF_TURN = "<|im_end|>"
CERTAIN = 1e4  # a logit that no temperature overcomes


def answer_to(prompt: str, script: dict[str, str]) -> str:
    """The answer whose cue comes last in the prompt."""
    cues = [cue for cue in script if cue in prompt]
    return script[max(cues, key=prompt.rfind)] if cues else UNSCRIPTED


def install(model_folder: str) -> None:
    if "headway.engine.core.main" not in sys.orig_argv:
        return
    from tokenizers import Tokenizer

    from headway.engine.runner.cpu import CpuRunner

    folder = Path(model_folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    sample = CpuRunner._sample

    @functools.lru_cache(64)
    def answer_ids(prompt_ids: tuple[int, ...], seed: int) -> list[int]:
        """The seed tells a repeated request from one that goes on."""
        prompt = tokenizer.decode(prompt_ids, skip_special_tokens=False)
        with open(folder / PROMPTS_FILE, "a") as prompts:
            print(json.dumps(prompt), file=prompts)
        return tokenizer.encode(answer_to(prompt, json.loads((folder / SCRIPT_FILE).read_text())) + END_OF_TURN).ids

    def sample_from_script(runner, logits, draws, *rest):
        if logits is not None and (folder / SCRIPT_FILE).exists():  # the start-up's trial steps have no script
            for row, draw in enumerate(draw for own in draws.values() for draw in own):
                length = draw.sequence.prompt_length
                ids = answer_ids(tuple(draw.history[:length]), draw.sequence.seed)
                logits.numpy()[row, ids[min(draw.position - length, len(ids) - 1)]] = CERTAIN
        return sample(runner, logits, draws, *rest)

    CpuRunner._sample = sample_from_script
