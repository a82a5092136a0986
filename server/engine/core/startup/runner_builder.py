"""Builds the runner: loads the model, fits a KV cache into the memory at hand, and measures what a step costs."""

import logging
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple, cast

from rich.console import Console
from rich.progress import Progress
from torch import Tensor

from headway import host
from headway.engine.config import EngineConfig
from headway.engine.core.startup.capacity import (
    Sizes,
    choose_sizes,
    fit_cache,
    fit_prefixes,
    least_cache_bytes,
    least_prompt_tokens,
    lengthen_steps,
    require_memory,
)
from headway.engine.core.startup.draft_builder import NO_WINDOWS, DraftBuilder, MtpBuilder, Started
from headway.engine.core.startup.profiler import Profiler
from headway.engine.core.startup.swap import add_swap, staging_bytes
from headway.engine.core.startup.vision_builder import FEATURE_CACHE_BYTES, VisionBuilder
from headway.engine.distributed.collectives import Collectives
from headway.engine.distributed.ranks import Coordinator, FollowerRunner
from headway.engine.models.layers.lora import LoraBank
from headway.engine.models.layers.parallel import WHOLE
from headway.engine.models.loader import load_model, load_pooling_model
from headway.engine.models.pooler import Pooler
from headway.engine.models.registry import CausalLM
from headway.engine.models.spec import ModelSpec
from headway.engine.process.messages import Log
from headway.engine.runner.base import ModelRunner, Runner
from headway.engine.runner.cache_layout import CacheLayout, plan_layout
from headway.engine.runner.cpu import CpuRunner
from headway.engine.runner.drafting import DraftRunner
from headway.engine.runner.gpu import GpuRunner
from headway.engine.runner.kv_cache import KVCache
from headway.engine.runner.pooling import DecoderPoolingRunner
from headway.engine.runner.sampler import open_cpu_sampler, open_sampler
from headway.engine.weights.loader import WeightLoader
from headway.engine.weights.peft import Shape
from headway.scheduling.cost import StepCost
from headway.scheduling.limits import Limits
from headway_kernels.gpu import Gpu

STDERR = 2
CPU_WORKING_BYTES = 256 << 20  # activations, logits, and the tensor that is being packed
GPU_MARGIN_BYTES = 512 << 20  # for fragmentation, and for library kernels that load on first use
DEFAULT_GPU_UTILIZATION = 0.9
FIRST_TOKEN_DELAY = 0.25
CPU_TRIAL_TOKENS = 24  # enough to be bound by arithmetic, and few enough for a quick start


class BuiltRunner(NamedTuple):
    """A runner, and what the scheduler and the frontend have to know of it."""

    runner: Runner
    limits: Limits
    cost: StepCost
    sizes: Sizes
    draft_runner: DraftRunner | None = None
    lora_targets: Mapping[str, Shape] = MappingProxyType({})


def limits_for(config: EngineConfig, spec: ModelSpec, sizes: Sizes, *, on_gpu: bool) -> Limits:
    """The scheduler's settings, for a model that has no KV cache yet."""
    return Limits(
        slots=sizes.slots,
        step_tokens=sizes.step_tokens,
        blocks=0,
        block_size=config.block_size,
        fcfs=config.scheduling_policy == "fcfs",
        prompts_run_alone=not on_gpu,  # a GPU's step costs little more when it is full
        first_token_delay=FIRST_TOKEN_DELAY if config.previews("pieces") else math.inf,
        max_step_s=config.max_step_ms / 1000,
        max_starvation_s=config.max_starvation_s or math.inf,
        starvation_share=config.starvation_share,
        max_loras=config.max_loras if config.enable_lora else 0,
        pools=spec.pooling is not None,
        whole_prompts=_needs_whole_prompts(spec),
    )


def _needs_whole_prompts(spec: ModelSpec) -> bool:
    """Any pooling but by the last token needs hidden states that no cache keeps."""
    return spec.pooling is not None and spec.pooling.method != "last"


class RunnerBuilder:
    """Loads the model, fits a KV cache into the memory that is left, and measures what a step costs.

    With a `coordinator`, every rank runs one, trial steps and all, and they agree on whatever a plan depends on.
    """

    def __init__(
        self,
        config: EngineConfig,
        spec: ModelSpec,
        weights: WeightLoader,
        vision: VisionBuilder,
        log: Log,
        coordinator: Coordinator | None,
    ) -> None:
        self._config = config
        self._spec = spec
        self._weights = weights
        self._vision = vision
        self._pooler: Pooler | None = None
        self._backend = backend = weights.backend
        self._log = log
        self._coordinator = coordinator
        self._partition = coordinator.partition if coordinator else WHOLE
        self._on_gpu = backend.device.type != "cpu"
        own_weights = self._partition.weight_count(spec, weights.source.count)
        self._weight_bytes = int(own_weights * backend.bytes_per_weight(weights.bits)) + vision.weight_bytes
        self._sizes = choose_sizes(config, spec, log, on_gpu=self._on_gpu)
        self._layout = self._plan_layout(self._sizes.context)
        self._draft: DraftBuilder | None = None
        slots = config.max_loras + 1  # one is for the starved
        loras = LoraBank(backend, weights.dtype, slots=slots, max_rank=config.max_lora_rank)
        self._loras = loras if config.enable_lora else None

    def add_draft(self, spec: ModelSpec, weights: WeightLoader) -> None:
        self._set_draft(DraftBuilder(self._config, spec, weights, self._sizes, self._spec.vocab_size))

    def add_mtp_head(self) -> None:
        self._set_draft(MtpBuilder(self._config, self._spec, self._weights, self._sizes))

    def _set_draft(self, draft: DraftBuilder) -> None:
        self._draft = draft
        self._weight_bytes += self._draft.fixed_bytes
        if not self._layout.costs.keeps_all:  # the draft's cache goes by the table that does
            self._layout = self._plan_layout(NO_WINDOWS)

    def on_cpu(self) -> BuiltRunner:
        available_bytes = self._host_bytes()
        needs = {"the weights": self._weight_bytes, "working space": CPU_WORKING_BYTES}
        kind = "memory for each rank" if self._coordinator else "memory"
        require_memory(kind, available_bytes, needs | self._min_cache)
        spare_bytes = available_bytes - sum(needs.values())
        blocks = self._fit_cache(spare_bytes // 2, spare_bytes)
        return self._measured(*self._start(self._load_model(gpu=None), blocks, gpu=None), gpu=None)

    def on_gpu(self, gpu: Gpu) -> BuiltRunner:
        gpu.release_unused()
        free_at_start, total_bytes = gpu.memory()
        allowed_bytes, kind = free_at_start - GPU_MARGIN_BYTES, "GPU memory"
        share_bytes = int(total_bytes * (self._config.gpu_memory_utilization or DEFAULT_GPU_UTILIZATION))
        if share_bytes < allowed_bytes and not self._config.kv_cache_memory_bytes:
            allowed_bytes, kind = share_bytes, "GPU memory within --gpu-memory-utilization"
        require_memory(kind, allowed_bytes, {"the weights": self._weight_bytes} | self._min_cache)

        if self._coordinator:
            self._log.append((logging.INFO, "CUDA graphs are off, because the model is split among ranks"))
        model = self._load_model(gpu)
        gpu.release_unused()
        # A runner without a cache, measured while its graphs and its largest step's memory are still held.
        trial = self._start(model, 0, gpu)
        used_bytes = free_at_start - gpu.memory()[0] + staging_bytes(self._config, self._layout.block_bytes)
        used_bytes += FEATURE_CACHE_BYTES if self._vision.encoder else 0
        del trial
        gpu.release_unused()
        require_memory(kind, allowed_bytes, {"the weights and the largest step": used_bytes} | self._min_cache)

        blocks = self._fit_cache(self._min_over_ranks(allowed_bytes - used_bytes), math.inf)
        return self._measured(*self._start(model, blocks, gpu), gpu)

    def _plan_layout(self, context: int) -> CacheLayout:
        own_caches = list(map(self._partition.cache, self._spec.caches))
        layout = plan_layout(own_caches, self._backend.kv_bytes_per_slot, self._config.block_size, context)
        longest_run = self._sizes.context if _needs_whole_prompts(self._spec) else self._vision.longest_run
        return replace(layout, costs=replace(layout.costs, longest_run=longest_run))

    @property
    def _whole_layout(self) -> CacheLayout:
        """For reckoning memory: each block counts together with its twin in the draft's cache."""
        twin_bytes = self._draft.block_bytes if self._draft else 0
        return replace(self._layout, planes=1, plane_bytes=self._layout.block_bytes + twin_bytes)

    @property
    def _min_cache(self) -> dict[str, int]:
        cache_bytes = self._config.kv_cache_memory_bytes or least_cache_bytes(self._whole_layout)
        return {"the KV cache (--kv-cache-memory-bytes)": cache_bytes}

    def _min_over_ranks(self, number: int) -> int:
        return self._coordinator.min_over_ranks(number) if self._coordinator else number

    def _host_bytes(self) -> int:
        """This rank's share of the machine's available memory."""
        return self._min_over_ranks(host.available_bytes()) // self._partition.ranks

    def _load_model(self, gpu: Gpu | None) -> CausalLM:
        hidden = self._partition.rank > 0 or not os.isatty(STDERR)
        with Progress(console=Console(stderr=True, quiet=hidden), disable=hidden) as progress:
            task = progress.add_task("Loading weights", total=self._weights.source.count)
            self._weights.on_read = lambda count: progress.advance(task, count)
            self._vision.load(gpu)
            model = self._load_decoder()
        if self._draft:
            self._draft.load()
        self._min_over_ranks(0)  # so that no step waits for a rank that fails to load
        return model

    def _load_decoder(self) -> CausalLM:
        spec, weights, context = self._spec, self._weights, self._sizes.context
        if spec.pooling:
            model, self._pooler = load_pooling_model(spec, weights, context)
            return cast(CausalLM, model)
        peers = self._connect(self._coordinator) if self._coordinator else None
        return load_model(spec, weights, context, peers, self._loras, predicts=isinstance(self._draft, MtpBuilder))

    def _connect(self, coordinator: Coordinator) -> Collectives:
        peers = coordinator.connect(self._backend.device)
        summary = (
            f"Tensor parallelism: {coordinator.partition.ranks} ranks over {peers.name}, each with "
            f"{self._weight_bytes / 1e6:,.0f} MB of weights. Threads and the KV cache's bytes are given for one rank"
        )
        self._log.append((logging.INFO, summary))
        return peers

    def _fit_cache(self, offered_bytes: int, spare_bytes: float) -> int:
        """Returns its number of blocks."""
        layout = self._whole_layout
        blocks, context = fit_cache(self._config, self._sizes, layout, offered_bytes, self._log)
        prefixes = fit_prefixes(self._config, blocks, layout, spare_bytes, self._log)
        cache_bytes = blocks * layout.block_bytes
        self._sizes = replace(self._sizes, context=context, cache_bytes=cache_bytes, prefix_blocks=prefixes)
        return blocks

    @property
    def _draft_tokens(self) -> int:
        return self._config.speculation.num_speculative_tokens if self._config.speculation else 0

    def _start(self, model: CausalLM, blocks: int, gpu: Gpu | None) -> tuple[Started, Started | None]:
        """Gives the model and its draft model each a cache and a runner."""
        cache = KVCache(self._backend, self._layout, blocks)
        runner = self._new_gpu_runner(model, cache, gpu) if gpu else self._new_cpu_runner(model, cache)
        if self._vision.encoder:
            runner.image_features = self._vision.encoder.features
        if gpu:
            Profiler(self._with_pooler(runner, gpu), cache, self._sizes, gpu.synchronize).warm_up(self._draft_tokens)
        started = Started(model, cache, runner)
        return started, self._draft.start(started, gpu, self._sizes) if self._draft else None

    def _with_pooler(self, runner: ModelRunner, gpu: Gpu | None) -> Runner:
        return DecoderPoolingRunner(runner, self._pooler, gpu.upload if gpu else Tensor.cpu) if self._pooler else runner

    def _new_cpu_runner(self, model: CausalLM, cache: KVCache) -> ModelRunner:
        if self._partition.rank > 0:
            return FollowerRunner(model, cache, Tensor.cpu, self._loras)
        return CpuRunner(model, cache, open_cpu_sampler(self._backend), self._loras)

    def _new_gpu_runner(self, model: CausalLM, cache: KVCache, gpu: Gpu) -> ModelRunner:
        if self._partition.rank > 0:
            return FollowerRunner(model, cache, gpu.upload, self._loras)
        config, sizes = self._config, self._sizes
        sampler = open_sampler(config, gpu, self._spec.vocab_size, sizes.slots)
        runner = GpuRunner(model, cache, gpu, sampler, self._loras, slots=sizes.slots, context=sizes.context)
        if config.previews("pieces") and not self._coordinator:  # other ranks couldn't drop a step at the same layer
            runner.queue_in_pieces()
        if not (config.enforce_eager or self._coordinator or self._pooler):
            runner.record_graphs(sizes.step_tokens)
        return runner

    def _measured(self, started: Started, draft: Started | None, gpu: Gpu | None) -> BuiltRunner:
        config, (_, cache, model_runner) = self._config, started
        runner = self._with_pooler(model_runner, gpu)
        synchronize = gpu.synchronize if gpu else lambda: None
        profiler = Profiler(runner, cache, self._sizes, synchronize)
        cost = profiler.measure_step_cost(trial_tokens := self._sizes.step_tokens if gpu else CPU_TRIAL_TOKENS)
        steps_resume = isinstance(model_runner, CpuRunner) and model_runner.resumes
        if not (gpu or config.max_num_batched_tokens):
            self._sizes = lengthen_steps(self._sizes, cost, self._spec.sparsity, steps_resume=steps_resume)
        limits = replace(
            limits_for(config, self._spec, self._sizes, on_gpu=gpu is not None),
            blocks=cache.scratch_block,
            steps_resume=steps_resume,
            swap=add_swap(config, cache, gpu, self._host_bytes(), profiler, cost, self._log),
            least_prompt_tokens=0 if gpu else least_prompt_tokens(self._spec.sparsity),
            cache_allowance=self._sizes.prefix_blocks,
            draft_tokens=self._draft_tokens,
            cache=cache.costs,
            whole_images=self._vision.longest_run > 0,
            image_cache_tokens=self._vision.cache_tokens,
        )
        draft_runner = None
        if self._draft and draft:
            draft_runner, draft_limits = self._draft.measured(draft, self._sizes, synchronize, trial_tokens)
            limits = replace(limits, draft_model=draft_limits)
        elif config.speculation:
            limits = replace(limits, ngrams=config.speculation.ngrams)
        self._min_over_ranks(0)  # no rank is ready until all are
        return BuiltRunner(runner, limits, cost, self._sizes, draft_runner, self._loras.shapes if self._loras else {})
