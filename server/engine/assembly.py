"""Puts a model, a KV cache and a runner together within the memory of a CPU or a GPU."""

import logging
import math
from dataclasses import replace
from functools import partial

import torch
from rich.console import Console
from rich.progress import Progress

from headway.engine import host
from headway.engine.capacity import choose_sizes, fit_cache, fit_swap, require_memory
from headway.engine.config import EngineConfig
from headway.engine.core import EngineCore
from headway.engine.cpu_runner import CpuRunner
from headway.engine.gpu_runner import GpuRunner
from headway.engine.graphs import DecodeGraphs
from headway.engine.kv_cache import KvCache
from headway.engine.messages import Log
from headway.engine.models.decoder import Decoder
from headway.engine.models.llama import Llama
from headway.engine.models.spec import ModelSpec
from headway.engine.models.weights import Weights
from headway.engine.runner import Runner
from headway.engine.trials import Trials
from headway.sampling.choice import choose_rows
from headway.sampling.sampler import sample_rows
from headway.scheduling.cost import StepCost
from headway.scheduling.limits import Limits, SwapLimits
from headway_kernels.backend import Backend
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.gpu import Gpu

CPU_WORKING_BYTES = 256 << 20  # activations, logits, and the tensor that is being packed
CPU_CACHE_BYTES = 224 << 20  # a block takes memory only once it is used, and prefixes would use them all in time
GPU_MARGIN_BYTES = 512 << 20  # for fragmentation, and for library kernels that load on first use
DEFAULT_GPU_UTILIZATION = 0.9
CPU_TRIAL_TOKENS = 24  # enough to be bound by arithmetic, and few enough for a quick start


class Assembly:
    """`sizes` is final once `on_cpu` or `on_gpu` has returned."""

    def __init__(self, config: EngineConfig, spec: ModelSpec, weights: Weights, backend: Backend, log: Log) -> None:
        self._config = config
        self._spec = spec
        self._weights = weights
        self._backend = backend
        self._log = log
        self._on_gpu = backend.device.type != "cpu"
        self._with_graphs = not config.enforce_eager and not spec.family.experts
        self._weight_bytes = weights.count * backend.bytes_per_weight(weights.dtype)
        self._block_bytes = config.block_size * spec.layers * backend.kv_bytes_per_slot(spec.heads)
        self._least_cache = {
            "the KV cache (--kv-cache-memory-bytes)": config.kv_cache_memory_bytes or self._block_bytes
        }
        self.sizes = choose_sizes(config, spec, log, on_gpu=self._on_gpu)

    def on_cpu(self, *, overlap: bool = False) -> EngineCore:
        available_bytes = host.available_bytes()
        needs = {"the weights": self._weight_bytes, "working space": CPU_WORKING_BYTES}
        require_memory("memory", available_bytes, needs | self._least_cache)
        cache = self._allocate_cache((available_bytes - sum(needs.values())) // 2)
        choose = self._backend.choose if isinstance(self._backend, CpuBackend) else choose_rows
        runner = CpuRunner(self._load_model(), cache, partial(sample_rows, choose=choose))
        return self._core(runner, cache, gpu=None, overlap=overlap)

    def on_gpu(self, gpu: Gpu, *, overlap: bool = True) -> EngineCore:
        gpu.release_unused()
        free_at_start, total_bytes = gpu.memory()
        allowed_bytes, kind = free_at_start - GPU_MARGIN_BYTES, "GPU memory"
        share_bytes = int(total_bytes * (self._config.gpu_memory_utilization or DEFAULT_GPU_UTILIZATION))
        if share_bytes < allowed_bytes and not self._config.kv_cache_memory_bytes:
            allowed_bytes, kind = share_bytes, "GPU memory within --gpu-memory-utilization"
        require_memory(kind, allowed_bytes, {"the weights": self._weight_bytes} | self._least_cache)

        if self._spec.family.experts:
            self._log.append((logging.INFO, "CUDA graphs are off, because which experts run depends on the tokens"))
        model = self._load_model()
        gpu.release_unused()
        # A runner without a cache, measured while its graphs and its largest step's memory are still held.
        trial = self._start_gpu_runner(model, KvCache(self._backend, self._spec, 0, self._config.block_size), gpu)
        used_bytes = free_at_start - gpu.memory()[0]
        del trial
        gpu.release_unused()
        require_memory(kind, allowed_bytes, {"the weights and the largest step": used_bytes} | self._least_cache)

        cache = self._allocate_cache(allowed_bytes - used_bytes)
        return self._core(self._start_gpu_runner(model, cache, gpu), cache, gpu, overlap=overlap)

    def _load_model(self) -> Decoder:
        with Progress(console=Console(stderr=True)) as progress:
            task = progress.add_task("Loading weights", total=self._weights.count)
            self._weights.on_read = lambda count: progress.advance(task, count)
            if self._spec.family.native:
                return Llama(self._spec, self._weights, self._backend, self.sizes.context)
            # Imported late: transformers' modelling code takes seconds, and memory.
            from headway.engine.models.transformers_decoder import TransformersDecoder

            coarse = self._on_gpu or self._config.quantization is not None
            return TransformersDecoder(self._spec, self._weights, self._backend, coarse=coarse)

    def _allocate_cache(self, offered_bytes: int) -> KvCache:
        blocks, context = fit_cache(self._config, self.sizes, self._block_bytes, offered_bytes, self._log)
        self.sizes = replace(self.sizes, context=context)
        return KvCache(self._backend, self._spec, blocks, self._config.block_size)

    def _start_gpu_runner(self, model: Decoder, cache: KvCache, gpu: Gpu) -> GpuRunner:
        graphs = None
        if self._with_graphs:
            graphs = DecodeGraphs(model, cache, gpu, slots=self.sizes.slots, context=self.sizes.context)
        runner = GpuRunner(model, cache, gpu, graphs)
        Trials(runner, cache, self.sizes, gpu.synchronize).warm_up(self._config.speculative_ngram)
        return runner

    def _core(self, runner: Runner, cache: KvCache, gpu: Gpu | None, *, overlap: bool) -> EngineCore:
        config, trials = self._config, Trials(runner, cache, self.sizes, gpu.synchronize if gpu else lambda: None)
        cost = trials.measure_step_cost(self.sizes.step_tokens if gpu else CPU_TRIAL_TOKENS)
        limits = Limits(
            slots=self.sizes.slots,
            step_tokens=self.sizes.step_tokens,
            blocks=cache.scratch_block,
            block_size=cache.block_size,
            fcfs=config.scheduling_policy == "fcfs",
            prompts_run_alone=not gpu,  # a GPU's step costs little more when it is full
            swap=self._add_swap(cache, gpu, trials, cost),
            max_step_s=config.max_step_ms / 1000,
            max_starvation_s=config.max_starvation_s or math.inf,
            starvation_share=config.starvation_share,
            cache_allowance=self._cache_allowance(),
            draft_tokens=config.speculative_ngram,
        )
        return EngineCore(limits, cost, runner, overlap=overlap)

    def _cache_allowance(self) -> float:
        if not self._config.enable_prefix_caching:
            return 0  # what choices shared is of no use to anyone afterwards
        return math.inf if self._on_gpu or self._config.kv_cache_memory_bytes else CPU_CACHE_BYTES // self._block_bytes

    def _add_swap(self, cache: KvCache, gpu: Gpu | None, trials: Trials, step_cost: StepCost) -> SwapLimits:
        blocks = fit_swap(self._config, self._block_bytes, host.available_bytes(), on_gpu=self._on_gpu)
        if not blocks:
            return SwapLimits()
        cache.add_swap(blocks, gpu.allocate_on_host if gpu else lambda size: torch.empty(size, dtype=torch.uint8))
        cost, tokens = trials.measure_block_cost(step_cost), blocks * cache.block_size
        self._log.append((logging.INFO, f"Swap: {tokens:,} tokens; a block's round trip costs {cost:.2f} tokens' time"))
        return SwapLimits(blocks, cost)
