"""Several gloo ranks against one: greedy tokens under preemption, and what each rank holds."""

import argparse
import asyncio
from collections.abc import Sequence
from types import SimpleNamespace

import psutil
from torch import Tensor

from headway import AsyncLLMEngine, EngineConfig, RequestOutput, SamplingParams
from headway.engine.models.layers.parallel import Partition
from headway.engine.models.loader import load_model, read_spec
from headway.engine.models.spec import ModelSpec
from headway.engine.runner.cache_layout import plan_layout
from headway.engine.weights import checkpoint
from headway.engine.weights.loader import WeightLoader
from headway.engine.weights.tensors import CheckpointTensors
from headway_kernels.backend import Matrix
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.layers import SILU, Activation
from headway_kernels.quantized import Weight

PROMPTS = ["The three primary colours are", "def fibonacci(n):", "The capital of Australia is", "Once upon a time"]
GREEDY = SamplingParams(temperature=0, max_tokens=24, logprobs=0, ignore_eos=True)
CACHE_TOKENS = 32  # enough for one request, so a newcomer takes the KV of the one that runs


class Scales(CpuBackend):
    """Counts the bytes of all that it packs."""

    packed_bytes = 0

    def pack(self, *weights: Weight, bias: Tensor | None = None) -> Matrix:
        return self._weighed(super().pack(*weights, bias=bias))

    def pack_gated(self, gate: Weight, up: Weight, bias: Tensor | None = None, activation: Activation = SILU) -> Matrix:
        return self._weighed(super().pack_gated(gate, up, bias, activation))

    def _weighed(self, matrix: Matrix) -> Matrix:
        self.packed_bytes += matrix.nbytes
        return matrix


def weight_bytes(model: str, spec: ModelSpec, part: Partition) -> int:
    source, scales = (
        CheckpointTensors(checkpoint.fetch_files(model, None, with_weights=True)),
        Scales("portable", threads=1),
    )
    load_model(spec, WeightLoader(source, source.dtype, scales), CACHE_TOKENS, SimpleNamespace(partition=part))
    return scales.packed_bytes


async def answers(engine: AsyncLLMEngine) -> list[RequestOutput]:
    """Each request arrives when the one before it is halfway, and is more urgent."""

    async def answer(prompt: str, priority: int, halfway: asyncio.Event) -> RequestOutput:
        parts = []
        async for output in engine.generate(prompt, GREEDY, priority=priority):
            parts.append(output)
            if sum(len(part.token_ids) for part in parts) >= GREEDY.max_tokens // 2:
                halfway.set()
        return RequestOutput.join(parts)

    tasks = []
    for number, prompt in enumerate(PROMPTS):
        tasks.append(asyncio.create_task(answer(prompt, -number, halfway := asyncio.Event())))
        await halfway.wait()
    return await asyncio.gather(*tasks)


async def run(model: str, ranks: int) -> list[RequestOutput]:
    spec = read_spec(checkpoint.fetch_config(model, None))
    caches, slot_bytes = list(map(Partition(0, ranks).cache, spec.caches)), Scales("portable", 1).kv_bytes_per_slot
    layout = plan_layout(caches, slot_bytes, EngineConfig.block_size, spec.max_positions)
    cache_bytes = layout.costs.least_blocks(CACHE_TOKENS, layout.block_size) * layout.block_bytes
    config = EngineConfig(model, device="cpu", tensor_parallel_size=ranks, kv_cache_memory_bytes=cache_bytes)
    async with AsyncLLMEngine(config) as engine:
        outputs = await answers(engine)
        resident = [process.memory_info().rss for process in psutil.Process().children(recursive=True)]
    weights = [weight_bytes(model, spec, Partition(rank, ranks)) for rank in range(ranks)]
    print(f"| {ranks} | {megabytes(weights)} | {megabytes(resident)} | {sum(each.preemptions for each in outputs)} |")
    return outputs


def megabytes(counts: Sequence[int]) -> str:
    return " + ".join(f"{count / 1e6:,.0f}" for count in counts)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--ranks", type=int, default=2)
    arguments = parser.parse_args()
    print("| Ranks | Weights, MB | Resident, MB | Preemptions |\n|---|---|---|---|")
    alone, split = await run(arguments.model, 1), await run(arguments.model, arguments.ranks)
    pairs = [pair for a, b in zip(alone, split, strict=True) for pair in zip(a.logprobs, b.logprobs, strict=True)]
    same = sum(a.token_id == b.token_id for a, b in pairs)
    furthest = max(abs(a.logprob - b.logprob) for a, b in pairs)
    print(f"{same} of {len(pairs)} greedy tokens are the same, and their logprobs differ by at most {furthest:.1e}")
    raise SystemExit(same != len(pairs))


if __name__ == "__main__":
    asyncio.run(main())
