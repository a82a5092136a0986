"""Builds the runner of an encoder, such as BERT. It has no KV cache, so only its steps need sizes."""

import time
from dataclasses import replace

from torch import Tensor

from headway import host
from headway.engine.config import EngineConfig
from headway.engine.core.startup.capacity import choose_sizes, require_memory
from headway.engine.core.startup.runner_builder import CPU_WORKING_BYTES, GPU_MARGIN_BYTES, BuiltRunner, limits_for
from headway.engine.models.encoders.encoder import Encoder
from headway.engine.models.loader import load_pooling_model
from headway.engine.models.spec import ModelSpec
from headway.engine.process.messages import Log
from headway.engine.runner.pooling import EncoderRunner
from headway.engine.weights.loader import WeightLoader
from headway.scheduling.cost import StepCost, work_of
from headway.scheduling.limits import CacheCosts
from headway.scheduling.plan import Chunk, StepPlan
from headway_kernels.gpu import Gpu

CPU_STEP_TOKENS, GPU_STEP_TOKENS = 1024, 8192
TRIAL_STEPS = (1, 4), (8, 4), (1, 32), (1, 128)  # inputs, and the tokens of each


def build_encoder_runner(
    config: EngineConfig, spec: ModelSpec, weights: WeightLoader, gpu: Gpu | None, log: Log
) -> BuiltRunner:
    sizes = choose_sizes(config, spec, log, on_gpu=gpu is not None)
    sizes = replace(sizes, step_tokens=config.max_num_batched_tokens or (GPU_STEP_TOKENS if gpu else CPU_STEP_TOKENS))
    weight_bytes = int(weights.source.count * weights.backend.bytes_per_weight(weights.bits))
    needs = {"the weights": weight_bytes, "working space": GPU_MARGIN_BYTES if gpu else CPU_WORKING_BYTES}
    require_memory(*(("GPU memory", gpu.memory()[0]) if gpu else ("memory", host.available_bytes())), needs)

    encoder, pooler = load_pooling_model(spec, weights, sizes.context)
    assert isinstance(encoder, Encoder)
    runner = EncoderRunner(encoder, pooler, gpu.upload if gpu else Tensor.cpu)
    host.release_freed_memory()
    limits = replace(
        limits_for(config, spec, sizes, on_gpu=gpu is not None),
        cache=CacheCosts(keeps_all=False),
        whole_prompts=True,
        steps_resume=not gpu,
    )
    return BuiltRunner(runner, limits, _measure_step_cost(runner, sizes.context), sizes)


def _measure_step_cost(runner: EncoderRunner, context: int) -> StepCost:
    def seconds_for(plan: StepPlan) -> float:
        start_s = time.perf_counter()
        runner.submit(plan, {}, {}, lambda: None)
        runner.collect()
        return time.perf_counter() - start_s

    plans = [
        StepPlan(tuple(Chunk(number, 0, (0,) * min(tokens, context), (), samples=True) for number in range(inputs)))
        for inputs, tokens in TRIAL_STEPS
    ]
    # The first run of each may compile kernels.
    return StepCost.fitted_to([(work_of(plan), min(seconds_for(plan), seconds_for(plan))) for plan in plans])
