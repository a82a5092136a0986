"""A model's perplexity on a text file: with 16-bit weights and float32 activations, and with each coarser variant."""

import argparse
import math
from pathlib import Path

import torch
from bare_model import BLOCK_SIZE, MODEL, BareModel, load
from transformers import AutoTokenizer

from headway import host
from headway.engine.runner.batches import integers, make_batch
from headway_kernels import fp8
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.cpu.builds import default_build
from headway_kernels.reference import ReferenceBackend

WINDOW = 512
PLAIN = default_build(torch.float32)


def load_variant(name: str, variant: str, threads: int) -> BareModel:
    if variant == "fp8":  # the reference back end rounds keys and values as the CUDA kernels do
        return load(name, ReferenceBackend(threads, fp8.DTYPE), WINDOW)
    build, _, quantization = variant.partition(":")
    return load(name, CpuBackend(build or PLAIN, threads), WINDOW, quantization=quantization or None)


def perplexity(bare: BareModel, windows: list[list[int]], first: int) -> float:
    """Of the tokens after position `first` in each window."""
    losses = []
    for token_ids in windows:
        batch = make_batch([bare.chunk_of(token_ids)], BLOCK_SIZE, bare.cache.costs.state_blocks)
        hidden = bare.model.forward(integers(token_ids), batch, bare.cache.layers)
        logits = bare.model.logits(hidden, torch.arange(first, len(token_ids) - 1))
        losses.append(torch.nn.functional.cross_entropy(logits, integers(token_ids[first + 1 :])).item())
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("variants", nargs="+", help="KERNELS:QUANTIZATION, of which either may be left out, or fp8")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--threads", type=int, default=host.usable_cores())
    parser.add_argument("--windows", type=int, default=40, help=f"at most this many, of {WINDOW} tokens each")
    parser.add_argument("--second-halves", action="store_true", help="score only those, as llama-perplexity does")
    arguments = parser.parse_args()
    token_ids = AutoTokenizer.from_pretrained(arguments.model).encode(arguments.text.read_text(encoding="utf-8-sig"))
    windows = [token_ids[end - WINDOW : end] for end in range(WINDOW, len(token_ids) + 1, WINDOW)][: arguments.windows]
    if not windows:
        parser.error(f"the text has {len(token_ids)} tokens, and a window takes {WINDOW}")

    def measure(variant: str) -> float:
        first = WINDOW // 2 if arguments.second_halves else 0
        return perplexity(load_variant(arguments.model, variant, arguments.threads), windows, first)

    print(f"{len(windows) * WINDOW:,} tokens: {(plain := measure('')):.3f}", flush=True)
    for variant in arguments.variants:
        print(f"{variant}: {(own := measure(variant)):.3f} ({own / plain - 1:+.2%})", flush=True)


if __name__ == "__main__":
    main()
