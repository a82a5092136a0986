"""Puts a model, a KV cache and a runner together within the memory of a CPU or a GPU."""

import logging
import math
import os
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

from headway import host
from headway.engine.config import EngineConfig
from headway.engine.core.capacity import Sizes, choose_sizes, fit_cache, fit_prefixes, fit_swap, require_memory
from headway.engine.core.profiler import Profiler
from headway.engine.distributed.llama import SplitLlama
from headway.engine.distributed.runners import FollowingRunner
from headway.engine.distributed.team import Team
from headway.engine.models.decoder import Decoder
from headway.engine.models.llama import Llama
from headway.engine.models.parts import WHOLE
from headway.engine.models.spec import ModelSpec
from headway.engine.models.weights import Weights
from headway.engine.process.messages import Log
from headway.engine.runner.base import Runner
from headway.engine.runner.cpu import CpuRunner
from headway.engine.runner.gpu import GpuRunner
from headway.engine.runner.graphs import DecodeGraphs
from headway.engine.runner.kv_cache import KVCache
from headway.sampling.sampler import choose_rows, sample_rows
from headway.scheduling.cost import StepCost
from headway.scheduling.plan import Limits, SwapLimits
from headway_kernels.backend import Backend
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.gpu import Gpu

STDERR = 2
CPU_WORKING_BYTES = 256 << 20  # activations, logits, and the tensor that is being packed
GPU_MARGIN_BYTES = 512 << 20  # for fragmentation, and for library kernels that load on first use
DEFAULT_GPU_UTILIZATION = 0.9
CPU_TRIAL_TOKENS = 24  # enough to be bound by arithmetic, and few enough for a quick start


class Assembled(NamedTuple):
    runner: Runner
    limits: Limits
    cost: StepCost
    sizes: Sizes


class Assembly:
    """With a `team`, every rank runs one, trial steps and all, and they agree on whatever a plan depends on."""

    def __init__(
        self, config: EngineConfig, spec: ModelSpec, weights: Weights, backend: Backend, log: Log, team: Team | None
    ) -> None:
        self._config = config
        self._spec = spec
        self._weights = weights
        self._backend = backend
        self._log = log
        self._team = team
        self._part = team.part if team else WHOLE
        self._on_gpu = backend.device.type != "cpu"
        self._own_spec = replace(spec, heads=self._part.heads(spec.heads))
        self._weight_bytes = self._part.weight_count(spec, weights.count) * backend.bytes_per_weight(weights.dtype)
        self._block_bytes = config.block_size * spec.layers * backend.kv_bytes_per_slot(self._own_spec.heads)
        self._least_cache = {
            "the KV cache (--kv-cache-memory-bytes)": config.kv_cache_memory_bytes or self._block_bytes
        }
        self._sizes = choose_sizes(config, spec, log, on_gpu=self._on_gpu)

    def on_cpu(self) -> Assembled:
        available_bytes = self._host_bytes()
        needs = {"the weights": self._weight_bytes, "working space": CPU_WORKING_BYTES}
        require_memory("memory for each rank" if self._team else "memory", available_bytes, needs | self._least_cache)
        spare_bytes = available_bytes - sum(needs.values())
        cache = self._allocate_cache(spare_bytes // 2, spare_bytes)
        return self._measured(self._start_cpu_runner(self._load_model(), cache), cache, gpu=None)

    def on_gpu(self, gpu: Gpu) -> Assembled:
        gpu.release_unused()
        free_at_start, total_bytes = gpu.memory()
        allowed_bytes, kind = free_at_start - GPU_MARGIN_BYTES, "GPU memory"
        share_bytes = int(total_bytes * (self._config.gpu_memory_utilization or DEFAULT_GPU_UTILIZATION))
        if share_bytes < allowed_bytes and not self._config.kv_cache_memory_bytes:
            allowed_bytes, kind = share_bytes, "GPU memory within --gpu-memory-utilization"
        require_memory(kind, allowed_bytes, {"the weights": self._weight_bytes} | self._least_cache)

        if obstacle := self._obstacle_to_graphs():
            self._log.append((logging.INFO, f"CUDA graphs are off, because {obstacle}"))
        model = self._load_model()
        gpu.release_unused()
        # A runner without a cache, measured while its graphs and its largest step's memory are still held.
        trial = self._start_gpu_runner(model, KVCache(self._backend, self._own_spec, 0, self._config.block_size), gpu)
        used_bytes = free_at_start - gpu.memory()[0]
        del trial
        gpu.release_unused()
        require_memory(kind, allowed_bytes, {"the weights and the largest step": used_bytes} | self._least_cache)

        cache = self._allocate_cache(self._least(allowed_bytes - used_bytes), math.inf)
        return self._measured(self._start_gpu_runner(model, cache, gpu), cache, gpu)

    def _least(self, number: int) -> int:
        return self._team.least(number) if self._team else number

    def _host_bytes(self) -> int:
        """The ranks share one machine."""
        return self._least(host.available_bytes()) // self._part.ranks

    def _load_model(self) -> Decoder:
        hidden = self._part.rank > 0 or not os.isatty(STDERR)
        with Progress(console=Console(stderr=True, quiet=hidden), disable=hidden) as progress:
            task = progress.add_task("Loading weights", total=self._weights.count)
            self._weights.on_read = lambda count: progress.advance(task, count)
            if self._team:
                return self._load_part(self._team)
            if self._spec.family.native:
                return Llama(self._spec, self._weights, self._backend, self._sizes.context)
            # Imported late: transformers' modelling code takes seconds, and memory.
            from headway.engine.models.transformers_decoder import TransformersDecoder

            coarse = self._on_gpu or self._config.quantization is not None
            return TransformersDecoder(self._spec, self._weights, self._backend, coarse=coarse)

    def _load_part(self, team: Team) -> Decoder:
        peers = team.connect(self._backend.device)
        summary = (
            f"Tensor parallelism: {team.part.ranks} ranks over {peers.name}, each with "
            f"{self._weight_bytes / 1e6:,.0f} MB of weights. Threads and the KV cache's bytes are given for one rank"
        )
        self._log.append((logging.INFO, summary))
        model = SplitLlama(self._spec, self._weights, self._backend, self._sizes.context, peers)
        team.least(0)  # so that no step waits for a rank that fails to load
        return model

    def _allocate_cache(self, offered_bytes: int, spare_bytes: float) -> KVCache:
        blocks, context = fit_cache(self._config, self._sizes, self._block_bytes, offered_bytes, self._log)
        prefixes = fit_prefixes(self._config, blocks, self._block_bytes, spare_bytes, self._log)
        self._sizes = replace(
            self._sizes, context=context, cache_bytes=blocks * self._block_bytes, prefix_blocks=prefixes
        )
        return KVCache(self._backend, self._own_spec, blocks, self._config.block_size)

    def _obstacle_to_graphs(self) -> str | None:
        if self._spec.family.experts:
            return "which experts run depends on the tokens"
        return "the model is split among ranks" if self._team else None

    def _start_cpu_runner(self, model: Decoder, cache: KVCache) -> Runner:
        if self._part.rank > 0:
            return FollowingRunner(model, cache, upload=Tensor.cpu)
        choose = self._backend.choose if isinstance(self._backend, CpuBackend) else choose_rows
        return CpuRunner(model, cache, partial(sample_rows, choose=choose))

    def _start_gpu_runner(self, model: Decoder, cache: KVCache, gpu: Gpu) -> Runner:
        graphs = None
        if not (self._config.enforce_eager or self._obstacle_to_graphs()):
            graphs = DecodeGraphs(model, cache, gpu, slots=self._sizes.slots, context=self._sizes.context)
        is_follower = self._part.rank > 0
        runner = FollowingRunner(model, cache, gpu.upload) if is_follower else GpuRunner(model, cache, gpu, graphs)
        Profiler(runner, cache, self._sizes, gpu.synchronize).warm_up(self._config.speculative_ngram)
        return runner

    def _measured(self, runner: Runner, cache: KVCache, gpu: Gpu | None) -> Assembled:
        config, trials = self._config, Profiler(runner, cache, self._sizes, gpu.synchronize if gpu else lambda: None)
        cost = trials.measure_step_cost(self._sizes.step_tokens if gpu else CPU_TRIAL_TOKENS)
        limits = Limits(
            slots=self._sizes.slots,
            step_tokens=self._sizes.step_tokens,
            blocks=cache.scratch_block,
            block_size=cache.block_size,
            fcfs=config.scheduling_policy == "fcfs",
            prompts_run_alone=not gpu,  # a GPU's step costs little more when it is full
            swap=self._add_swap(cache, gpu, trials, cost),
            max_step_s=config.max_step_ms / 1000,
            max_starvation_s=config.max_starvation_s or math.inf,
            starvation_share=config.starvation_share,
            cache_allowance=self._sizes.prefix_blocks,
            draft_tokens=config.speculative_ngram,
        )
        self._least(0)  # no rank is ready until all are
        return Assembled(runner, limits, cost, self._sizes)

    def _add_swap(self, cache: KVCache, gpu: Gpu | None, trials: Profiler, step_cost: StepCost) -> SwapLimits:
        blocks = fit_swap(self._config, self._block_bytes, self._host_bytes(), on_gpu=self._on_gpu)
        if not blocks:
            return SwapLimits()
        cache.add_swap(blocks, gpu.allocate_on_host if gpu else lambda size: torch.empty(size, dtype=torch.uint8))
        cost, tokens = trials.measure_block_cost(step_cost), blocks * cache.block_size
        self._log.append((logging.INFO, f"Swap: {tokens:,} tokens; a block's round trip costs {cost:.2f} tokens' time"))
        return SwapLimits(blocks, cost)
