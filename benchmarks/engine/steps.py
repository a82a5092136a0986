"""The machine's limits, how near a step on the CPU kernels comes to them, and where its time goes."""

import argparse
import itertools
import random
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
from bare_model import MODEL, BareModel, load

from headway import SamplingParams, host
from headway.engine.models.caches import StateSpec
from headway.engine.runner.cpu import CpuRunner
from headway.sampling.sampler import Draw, sample_rows
from headway.sampling.sequence import SampledSequence
from headway.scheduling.plan import StepPlan
from headway_kernels.backend import Experts, Matrix, Routes
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.cpu.builds import default_build, usable_builds
from headway_kernels.cpu.descriptors import PackedStack, Role

# Each has so many chunks, of so many tokens, from this position on.
STEPS = {
    "1 stream": (1, 1, 96),
    "1 stream at 8,000": (1, 1, 8000),
    "16 streams": (16, 1, 160),
    "64 prompt tokens": (1, 64, 480),
    "512 prompt tokens": (1, 512, 256),
}
PARTS = {
    "linear": "products",
    "linear_by_head": "products",
    "route": "experts",
    "mix_experts": "experts",
    "gated_delta": "recurrence",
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


def least_seconds(bare: BareModel, plan: StepPlan, work: Counter[str], limits: Limits, kind: str) -> float:
    """Moving the weights in use and the cache once, or the arithmetic, whichever takes longer."""
    moved, mixed = work["bytes"], 0
    for chunk, cache in itertools.product(plan.chunks, bare.spec.caches):
        heads, tokens = cache.heads, len(chunk.token_ids)
        if isinstance(cache, StateSpec):
            moved += 2 * heads.state_rows * heads.value_size * 4
            mixed += 3 * tokens * heads.values * heads.key_size * heads.value_size
            continue
        window = cache.window or chunk.end
        moved += min(chunk.end, window + tokens) * heads.cached_vectors * heads.size * 2
        mixed += tokens * min(chunk.start + tokens / 2, window) * heads.queries * (heads.size + heads.value_size)
    return max(moved / limits.memory, 2 * work["multiplications"] / getattr(limits, kind) + 2 * mixed / limits.bfloat16)


def weights_used(x: torch.Tensor, operand: object, routes: Routes | None = None) -> Iterator[tuple[Matrix, int]]:
    """The matrices among an operation's first arguments, each with the number of rows that it multiplies."""
    if isinstance(operand, Experts):
        for expert, rows in Counter(routes.experts.flatten().tolist()).items():
            yield from ((stack.matrices[expert], rows) for stack in operand)
    elif isinstance(operand, Matrix | PackedStack):
        yield from ((matrix, len(x)) for matrix in getattr(operand, "matrices", [operand]))


@contextmanager
def kernel_by_kernel(bare: BareModel, backend: CpuBackend) -> Iterator[Counter[str]]:
    """Unfuses the layers. The counter gets each part's seconds, and the weights' "bytes" and "multiplications"."""
    work: Counter[str] = Counter()

    def timed(part: str, kernel: Callable[..., object], *arguments: object) -> object:
        start_s = time.perf_counter()
        result = kernel(*arguments)
        work[part] += time.perf_counter() - start_s
        for matrix, rows in weights_used(*arguments[:3]):
            sums = sum(each.columns * (1 + (each.role == Role.GATES_AND_UPS)) for each in matrix.parts)
            work.update(bytes=matrix.nbytes, multiplications=rows * matrix.in_features * sums)
        return result

    kernels = {name: partial(timed, part, getattr(backend, name)) for name, part in PARTS.items()}
    with patch.multiple(backend, **kernels), patch.object(bare.model, "fused_blocks", None, create=True):
        yield work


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
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    arguments = parser.parse_args()
    threads = host.usable_cores()
    backend = CpuBackend(arguments.kernels, threads)
    bare = load(arguments.model, backend, 8192, sequences=16, quantization=arguments.quantization)
    bare.cache.memory.zero_()
    limits, kind = machine_limits(threads), arguments.quantization or "bfloat16"
    listed = ", ".join(f"{name} {rate / 1e9:.3g}" for name, rate in limits._asdict().items())
    print(f"{backend.description}. The limits, in GB/s and Gop/s: {listed}\n")

    parts = list(dict.fromkeys(PARTS.values()))
    print(f"| Step | weights, MB | limit, ms | whole | {' | '.join(parts)} |\n{'|---' * (4 + len(parts))}|")
    for name in arguments.steps:
        (chunks, tokens, start), rounds = STEPS[name], []
        for _ in range(arguments.repeats):
            prompts = enumerate(random.choices(range(bare.spec.vocab_size), k=tokens) for _ in range(chunks))
            plan = StepPlan(tuple(bare.chunk_of(prompt, start=start, number=number) for number, prompt in prompts))
            with kernel_by_kernel(bare, backend) as work:
                step_seconds(bare, backend, plan)
            whole_s, least_s = step_seconds(bare, backend, plan), least_seconds(bare, plan, work, limits, kind)
            seconds = least_s, whole_s, *(work[part] for part in parts)
            rounds.append([work["bytes"] / 1e6, *(1000 * each for each in seconds)])
        print(f"| {name} | {' | '.join(f'{statistics.median(column):.1f}' for column in zip(*rounds, strict=True))} |")


if __name__ == "__main__":
    main()
