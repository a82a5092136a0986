"""The host's time for a GPU's decode step, with the device stubbed out. Past the step's own time, a GPU would idle.

Everything else is real: the scheduler, the runner, the sampler, and the encoding of the step's report.
"""

import argparse
import gc
import math
import random
import statistics
import time
from collections import defaultdict

import msgspec
import torch
from torch import Tensor

from headway import EngineConfig, SamplingParams
from headway.engine.core.engine_core import EngineCore
from headway.engine.models.caches import KVSpec
from headway.engine.process.messages import EngineCoreRequest
from headway.engine.runner.block_tables import BlockTables
from headway.engine.runner.cache_layout import plan_layout
from headway.engine.runner.gpu import GpuRunner
from headway.engine.runner.kv_cache import KVCache
from headway.engine.runner.sampler import open_sampler
from headway.sampling import in_torch
from headway.sampling.batched import Columns, SamplingTensors
from headway.scheduling.cost import StepCost
from headway.scheduling.limits import Limits
from headway.scheduling.targets import Targets
from headway_kernels.gpu import InterpretedGpu
from headway_kernels.layers import Heads
from headway_kernels.reference import ReferenceBackend

VOCAB_SIZE = 32  # so few that an operation on the logits takes about as long as launching it on a GPU would
BLOCK_SIZE = 16
STEP_TOKENS = 2048
SAMPLED = SamplingParams(temperature=0.7, top_p=0.8, top_k=20, repetition_penalty=1.05)
WARM_UP_STEPS = 32


class StubModel:
    def __init__(self) -> None:
        self._logits = torch.randn(STEP_TOKENS, VOCAB_SIZE)

    def forward(self, *inputs: object) -> Tensor:
        return self._logits

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        return hidden[: len(rows)]


def stub_sampling_kernels() -> None:
    """Their launches do nothing but give a valid token. So Triton's own time for two launches isn't counted."""
    from headway_kernels.cuda import sampling

    sampling.adjust_logits = defaultdict(lambda: lambda *_, **__: None)
    sampling.draw_tokens = defaultdict(lambda: lambda token_ids, *_, **__: token_ids.zero_())


def stub_device_work() -> None:
    """The CPU would do that work here. Every operation is still launched, but on one column of tables or one row."""
    look_up, choose_tokens = BlockTables._look_up, in_torch.choose_tokens

    def choose_one_token(logits: Tensor, tensors: SamplingTensors, on_host: Columns) -> Tensor:
        return choose_tokens(logits[:1], tensors._replace(settings=tensors.settings[:1]), on_host).expand(len(logits))

    BlockTables._look_up = lambda tables, *parts, width, states: look_up(tables, *parts, width=1, states=states)
    in_torch.choose_tokens = choose_one_token


def decoding_core(requests: int, length: int, steps: int, previews: str) -> EngineCore:
    """A core whose requests are all decoding, and have about `length` tokens."""
    context, gpu, rng = 2 * length + steps + 1024, InterpretedGpu(), random.Random(0)
    blocks = requests * math.ceil(context / BLOCK_SIZE)
    backend = ReferenceBackend(threads=1)
    layout = plan_layout([KVSpec(Heads(1, 1, 2))], backend.kv_bytes_per_slot, BLOCK_SIZE, context)
    cache = KVCache(backend, layout, blocks)
    sampler = open_sampler(EngineConfig("stub", gpu_preview=previews), gpu, VOCAB_SIZE, requests)
    runner = GpuRunner(StubModel(), cache, gpu, sampler, slots=requests, context=context)
    runner.record_graphs(STEP_TOKENS)
    guard = {"max_starvation_s": EngineConfig.max_starvation_s, "starvation_share": EngineConfig.starvation_share}
    limits = Limits(requests, STEP_TOKENS, blocks, BLOCK_SIZE, prompts_run_alone=False, **guard)
    core = EngineCore(limits, StepCost([5e-3, 1e-6, 2e-5, 4e-8, 1e-9]), runner, overlap=True, may_abandon=False)
    for number in range(requests):
        # Their lengths differ, so that one in 16 needs a new block in each step.
        prompt = rng.choices(range(VOCAB_SIZE), k=length + number % BLOCK_SIZE)
        request = EngineCoreRequest(number, prompt, len(prompt), context, frozenset(), SAMPLED, number, 0, number)
        core.add(msgspec.structs.replace(request, targets=Targets(streamed=True), cache_scope=b""))
    while not all(sequence.decoding for sequence in core.scheduler.sequences.values()):
        core.step()
    return core


def timed_step(core: EngineCore, requests: int) -> float:
    start_s = time.perf_counter()
    report = core.step()
    msgspec.msgpack.encode(report)
    seconds = time.perf_counter() - start_s
    if report.size != requests:
        raise RuntimeError(f"The step had {report.size} tokens, not {requests}.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--lengths", type=int, nargs="+", default=[512, 2048, 8192])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--gpu-preview", default="")
    options = parser.parse_args()
    stub_device_work()
    if EngineConfig("stub", gpu_preview=options.gpu_preview).previews("sampler"):
        stub_sampling_kernels()
    steps = WARM_UP_STEPS + options.steps
    cores = {length: decoding_core(options.requests, length, steps, options.gpu_preview) for length in options.lengths}
    gc.freeze()
    seconds: dict[int, list[float]] = {length: [] for length in cores}
    for _ in range(0, steps, BLOCK_SIZE):  # in turns, so that all see the same machine
        for length, core in cores.items():
            seconds[length] += (timed_step(core, options.requests) for _ in range(BLOCK_SIZE))

    print("| Tokens in each request | 10th percentile, ms | Median, ms | 90th percentile, ms |\n|---|---|---|---|")
    for length, times_s in seconds.items():
        deciles_s = statistics.quantiles(times_s[WARM_UP_STEPS:], n=10)
        print(f"| {length:,} | {' | '.join(f'{1000 * each:.2f}' for each in deciles_s[::4])} |")


if __name__ == "__main__":
    main()
