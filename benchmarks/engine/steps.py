"""The machine's limits, how near a step on the CPU kernels comes to them, and where its time goes."""

import argparse
import random
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from bare_model import MODEL, BareModel, chunk_of, load

from headway import SamplingParams, host
from headway.engine.runner.cpu import CpuRunner
from headway.sampling.sampler import Draw, sample_rows
from headway.sampling.sequence import SampledSequence
from headway.scheduling.plan import StepPlan
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.cpu.builds import default_build, usable_builds

# Each has so many chunks, of so many tokens, from this position on.
STEPS = {
    "1 stream": (1, 1, 96),
    "1 stream at 8,000": (1, 1, 8000),
    "16 streams": (16, 1, 160),
    "64 prompt tokens": (1, 64, 480),
}
PARTS = {
    "linear": "products",
    "gated_linear": "products",
    "attend": "attention",
    "rotate_and_cache": "rest of the layer",
    "add_rms_norm": "rest of the layer",
    "choose": "sampling",
}
TOP_P = SamplingParams(temperature=0.8, top_p=0.95)


class Limits(NamedTuple):
    """Bytes a second, and then operations a second for each kind of weight."""

    memory: float
    float32: float
    bfloat16: float
    int8: float
    int4: float


def machine_limits(threads: int) -> Limits:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "limits"), Path(__file__).with_name("limits.cpp")
        subprocess.run(
            ["c++", "-O2", "-march=native", "-ffp-contract=fast", "-pthread", source, "-o", program], check=True
        )
        return Limits(*map(float, subprocess.check_output([program, str(threads)]).split()))


def least_seconds(bare: BareModel, plan: StepPlan, limits: Limits, kind: str) -> float:
    """Reading the weights and the KV once, or the arithmetic, whichever takes longer."""
    spec, head = bare.spec, bare.spec.vocab_size * bare.spec.hidden_size
    layer_weights = spec.matrix_weights - head * (1 if spec.tied_embeddings else 2)
    read, multiplied, attended = bare.weight_bytes, 0, 0
    for chunk in plan.chunks:
        read += chunk.end * spec.layers * spec.heads.kv * spec.heads.size * 4
        pairs = len(chunk.token_ids) * (chunk.start + chunk.end)
        attended += pairs * spec.layers * spec.heads.queries * spec.heads.size
        multiplied += head + len(chunk.token_ids) * layer_weights
    return max(read / limits.memory, 2 * multiplied / getattr(limits, kind) + 2 * attended / limits.bfloat16)


def time_each_kernel(backend: CpuBackend) -> Counter[str]:
    """Makes the back end run its layers kernel by kernel, and add their seconds to the counter."""
    seconds: Counter[str] = Counter()

    def timed(part: str, kernel: Callable[..., object], *arguments: object) -> object:
        start_s = time.perf_counter()
        result = kernel(*arguments)
        seconds[part] += time.perf_counter() - start_s
        return result

    backend.fuse = lambda layers: None
    backend._native = argparse.Namespace(**vars(backend._native))
    for name, part in PARTS.items():
        setattr(backend._native, name, partial(timed, part, getattr(backend._native, name)))
    return seconds


def step_seconds(bare: BareModel, backend: CpuBackend, plan: StepPlan) -> float:
    runner = CpuRunner(bare.model, bare.cache, partial(sample_rows, choose=backend.choose))
    draws = {chunk.sequence_id: [Draw(SampledSequence(TOP_P, 0, 1), 1, [0])] for chunk in plan.chunks}
    start_s = time.perf_counter()
    runner.submit(plan, draws, {}, lambda: None)
    return time.perf_counter() - start_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--kernels", choices=usable_builds(), default=default_build(torch.bfloat16))
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--repeats", type=int, default=30)
    arguments = parser.parse_args()
    threads = host.usable_cores()
    fused_backend, timed_backend = (CpuBackend(arguments.kernels, threads) for _ in range(2))
    seconds = time_each_kernel(timed_backend)
    fused, timed = (
        load(arguments.model, backend, 8192, quantization=arguments.quantization)
        for backend in (fused_backend, timed_backend)
    )
    for layer in (*fused.cache.layers, *timed.cache.layers):
        layer.fill_(0.1)
    limits, kind = machine_limits(threads), arguments.quantization or "bfloat16"
    listed = ", ".join(f"{name} {rate / 1e9:.3g}" for name, rate in limits._asdict().items())
    print(f"{fused_backend.description}. The limits, in GB/s and Gop/s: {listed}\n")

    parts = list(dict.fromkeys(PARTS.values()))
    print(f"| Step, ms | limit | whole | {' | '.join(parts)} |\n{'|---' * (3 + len(parts))}|")
    for name, (chunks, tokens, start) in STEPS.items():
        prompts = [random.choices(range(fused.spec.vocab_size), k=tokens) for _ in range(chunks)]
        plan = StepPlan(tuple(chunk_of(prompt, start=start, number=number) for number, prompt in enumerate(prompts)))
        rounds = []
        for _ in range(arguments.repeats):
            seconds.clear()
            step_seconds(timed, timed_backend, plan)
            rounds.append([step_seconds(fused, fused_backend, plan), *(seconds[part] for part in parts)])
        figures = least_seconds(fused, plan, limits, kind), *map(statistics.median, zip(*rounds, strict=True))
        print(f"| {name} | {' | '.join(f'{1000 * figure:.1f}' for figure in figures)} |")


if __name__ == "__main__":
    main()
