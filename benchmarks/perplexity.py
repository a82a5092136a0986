"""A model's perplexity on a text file, as it is, and with int8 weights or an FP8 KV cache."""

import argparse
import math
from pathlib import Path

import torch
from bare_model import BLOCK_SIZE, MODEL, BareModel, chunk_of, load
from transformers import AutoTokenizer

from headway import host
from headway.engine.runner.base import integers, make_batch
from headway_kernels import fp8
from headway_kernels.cpu.backend import CpuBackend, usable_instruction_sets
from headway_kernels.reference import ReferenceBackend

WINDOW = 512


def load_int8(name: str, threads: int, *, rounded: bool) -> BareModel:
    return load(name, CpuBackend(usable_instruction_sets()[0], threads), WINDOW, int8=rounded)


def load_fp8(name: str, threads: int, *, rounded: bool) -> BareModel:
    """On the reference back end, which rounds keys and values as the CUDA kernels do."""
    return load(name, ReferenceBackend(threads, fp8.DTYPE if rounded else torch.float16), WINDOW)


COMPARISONS = {"int8": load_int8, "fp8": load_fp8}


def perplexity(bare: BareModel, windows: list[list[int]]) -> float:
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
    parser.add_argument("--compare", choices=COMPARISONS, default="int8", help="int8 weights, or an fp8 KV cache")
    parser.add_argument("--threads", type=int, default=host.usable_cores())
    parser.add_argument("--windows", type=int, default=40, help=f"at most this many, of {WINDOW} tokens each")
    arguments = parser.parse_args()
    token_ids = AutoTokenizer.from_pretrained(arguments.model).encode(arguments.text.read_text(encoding="utf-8-sig"))
    windows = [token_ids[end - WINDOW : end] for end in range(WINDOW, len(token_ids) + 1, WINDOW)][: arguments.windows]
    if not windows:
        parser.error(f"the text has {len(token_ids)} tokens, and a window takes {WINDOW}")
    name, threads, compared = arguments.model, arguments.threads, arguments.compare
    plain, rounded = (perplexity(COMPARISONS[compared](name, threads, rounded=flag), windows) for flag in (False, True))
    change = rounded / plain - 1
    print(f"{len(windows) * WINDOW:,} tokens: {plain:.3f}, and {rounded:.3f} with {compared} ({change:+.2%})")


if __name__ == "__main__":
    main()
