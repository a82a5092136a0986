"""A model's perplexity on a text file, with its own weights and with int8."""

import argparse
import math
from pathlib import Path

import torch
from bare_model import BLOCK_SIZE, MODEL, chunk_of, load
from transformers import AutoTokenizer

from headway import host
from headway.engine.runner.base import integers, make_batch
from headway_kernels.cpu.backend import CpuBackend, usable_instruction_sets

WINDOW = 512


def perplexity(name: str, windows: list[list[int]], *, int8: bool) -> float:
    bare = load(name, CpuBackend(usable_instruction_sets()[0], host.usable_cores()), WINDOW, int8=int8)
    losses = []
    for token_ids in windows:
        hidden = bare.model.forward(
            integers(token_ids), make_batch([chunk_of(token_ids)], BLOCK_SIZE), bare.cache.layers
        )
        logits = bare.model.logits(hidden, torch.arange(len(token_ids) - 1))
        losses.append(torch.nn.functional.cross_entropy(logits, integers(token_ids[1:])).item())
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--windows", type=int, default=40, help=f"at most this many, of {WINDOW} tokens each")
    arguments = parser.parse_args()
    token_ids = AutoTokenizer.from_pretrained(arguments.model).encode(arguments.text.read_text(encoding="utf-8-sig"))
    windows = [token_ids[end - WINDOW : end] for end in range(WINDOW, len(token_ids) + 1, WINDOW)][: arguments.windows]
    if not windows:
        parser.error(f"the text has {len(token_ids)} tokens, and a window takes {WINDOW}")
    plain, int8 = (perplexity(arguments.model, windows, int8=int8) for int8 in (False, True))
    print(f"{len(windows) * WINDOW:,} tokens: {plain:.3f}, and {int8:.3f} with int8 ({int8 / plain - 1:+.2%})")


if __name__ == "__main__":
    main()
