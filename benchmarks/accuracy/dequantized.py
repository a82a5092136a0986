"""Compares Headway on a quantised checkpoint with transformers on the same weights, as their maker dequantises them.

It fails if logprobs differ by 0.01 or more on average with float32 activations, or if the default's perplexity is off
by more than 1%.
"""

import argparse
import math
import sys
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from headway import EngineConfig, LLMEngine, SamplingParams

WINDOW = 512
CACHE_BYTES = 256 << 20
MAX_MEAN_DIFFERENCE = 0.01
MAX_PERPLEXITY_CHANGE = 0.01


def transformers_logprobs(twin: Path, windows: list[list[int]]) -> Tensor:
    """Of every token but each window's first."""
    model = AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32)
    with torch.no_grad():
        rows = [
            model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None]) for ids in torch.tensor(windows)
        ]
    return torch.cat(rows).flatten()


def headway_logprobs(config: EngineConfig, windows: list[list[int]]) -> Tensor:
    outputs = LLMEngine(config).generate(windows, SamplingParams(max_tokens=0, prompt_logprobs=0))
    return torch.tensor([token.logprob for output in outputs for token in output.prompt_logprobs])


def compare(label: str, actual: Tensor, expected: Tensor) -> tuple[float, float]:
    """Prints and returns the mean absolute difference of the logprobs, and the relative change in perplexity."""
    difference, change = float((actual - expected).abs().mean()), math.expm1((expected - actual).mean())
    print(f"{label}: perplexity {math.exp(-actual.mean()):.3f} ({change:+.2%}), mean difference {difference:.4f}")
    return difference, change


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="as for headway serve")
    parser.add_argument("twin", type=Path, help="a folder with the dequantised model and its tokenizer")
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=4, help=f"at most this many, of {WINDOW} tokens each")
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    token_ids = AutoTokenizer.from_pretrained(arguments.twin).encode(arguments.text.read_text(encoding="utf-8-sig"))
    windows = [token_ids[end - WINDOW : end] for end in range(WINDOW, len(token_ids) + 1, WINDOW)][: arguments.windows]
    if not windows:
        parser.error(f"the text has {len(token_ids)} tokens, and a window takes {WINDOW}")

    torch.set_num_threads(arguments.threads)
    expected = transformers_logprobs(arguments.twin, windows)
    print(f"transformers on {len(windows) * WINDOW:,} tokens: perplexity {math.exp(-expected.mean()):.3f}")
    settings = {"device": "cpu", "kernels": arguments.kernels, "num_threads": arguments.threads}
    settings |= {"max_model_len": WINDOW + 1, "kv_cache_memory_bytes": CACHE_BYTES}
    in_float32 = headway_logprobs(EngineConfig(arguments.checkpoint, dtype="float32", **settings), windows)
    difference, _ = compare("--dtype float32", in_float32, expected)
    _, change = compare("default", headway_logprobs(EngineConfig(arguments.checkpoint, **settings), windows), expected)
    if not (difference < MAX_MEAN_DIFFERENCE and abs(change) <= MAX_PERPLEXITY_CHANGE):
        sys.exit("Headway is too far from transformers.")


if __name__ == "__main__":
    main()
