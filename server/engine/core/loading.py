"""The engine's start-up: from settings to a model, a KV cache, a runner and a core, within the memory at hand."""

import logging
import math
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

from headway import host
from headway.engine.config import EngineConfig
from headway.engine.core import devices
from headway.engine.core.capacity import (
    Sizes,
    choose_sizes,
    fit_cache,
    fit_prefixes,
    least_cache_bytes,
    lengthen_steps,
    require_memory,
)
from headway.engine.core.engine_core import EngineCore
from headway.engine.core.profiler import Profiler
from headway.engine.core.swap import add_swap, staging_bytes
from headway.engine.distributed.channel import Channel, FollowerConfig
from headway.engine.distributed.collectives import Collectives
from headway.engine.distributed.ranks import Coordinator, Follower, FollowerRunner, Leader, LeaderRunner
from headway.engine.models.config_files import spec_from
from headway.engine.models.layers.lora import LoraBank
from headway.engine.models.layers.parallel import WHOLE
from headway.engine.models.loader import check_divisible, load_model
from headway.engine.models.registry import CausalLM
from headway.engine.models.spec import ModelSpec
from headway.engine.process.messages import EngineInfo, Log
from headway.engine.runner.base import Runner
from headway.engine.runner.cache_layout import plan_layout
from headway.engine.runner.cpu import CpuRunner
from headway.engine.runner.gpu import GpuRunner
from headway.engine.runner.kv_cache import KVCache
from headway.engine.runner.sampler import open_sampler
from headway.engine.weights import checkpoint
from headway.engine.weights.loader import WeightLoader
from headway.engine.weights.peft import Shape
from headway.engine.weights.sources import open_tensors
from headway.engine.weights.tensors import RandomTensors
from headway.errors import StartupError, starting
from headway.sampling.sampler import choose_rows, sample_rows
from headway.scheduling.cost import StepCost
from headway.scheduling.plan import Limits
from headway_kernels.cpu.backend import CpuBackend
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
    lora_targets: dict[str, Shape]


def load_core(
    config: EngineConfig,
    *,
    overlap: bool | None = None,
    supervised: bool = False,
    on_fetched: Callable[[str], None] = lambda folder: None,
) -> tuple[EngineCore, EngineInfo]:
    """Loads the model, and returns a core that is ready for requests.

    By default, steps overlap on a GPU only: on the CPU, a step occupies the thread that would plan the next.
    A `supervised` process ends as soon as another rank dies. In any other, the next step raises.
    """
    with starting(f"load {config.model!r}"):
        log: Log = []
        gpu = devices.find_gpu(config, log)
        other_gpus = devices.find_other_gpus(config, gpu)
        source = checkpoint.locate(config.model, config.revision, config.download_dir, config.load_format)
        config_file = checkpoint.fetch_config(*source, config.load_format)
        if config.trust_remote_code:  # config.json may name a class in the files beside it
            checkpoint.fetch_files(*source, with_weights=False, with_code=True)
        spec = spec_from(config_file, trust_remote_code=config.trust_remote_code)
        if ignored := ", ".join(spec.ignored_rope_settings):
            log.append((logging.WARNING, f"These rope settings in config.json have no effect: {ignored:.200}"))
        check_divisible(spec, config.tensor_parallel_size)
        devices.check_deterministic(config, spec, gpu)
        is_dummy, pickled = config.load_format == "dummy", config.load_format == "pt"
        folder = checkpoint.fetch_files(*source, with_weights=not is_dummy, pickled=pickled)
        eos_token_ids = checkpoint.read_eos_token_ids(folder, spec.eos_token_id)
        on_fetched(str(folder))

        if other_gpus:
            settled = replace(config, model=str(folder), revision=None, device="cuda" if gpu else "cpu")
            leader = Leader(settled, supervised=supervised)
            with leader.in_lockstep(StartupError):
                leader.start(other_gpus)
                runner, limits, cost, sizes, lora_targets = _build_runner(config, folder, spec, gpu, log, leader)
            runner = LeaderRunner(runner, leader)
        else:
            runner, limits, cost, sizes, lora_targets = _build_runner(config, folder, spec, gpu, log, coordinator=None)
        overlap = gpu is not None if overlap is None else overlap
        may_abandon = not other_gpus and (not overlap or config.previews("pieces"))
        core = EngineCore(limits, cost, runner, overlap=overlap, may_abandon=may_abandon)
        host_blocks = limits.swap.blocks if limits.swap.keeps_prefixes else 0
        return core, EngineInfo(
            folder=str(folder),
            vocab_size=spec.vocab_size,
            max_model_len=sizes.context,
            eos_token_ids=eos_token_ids,
            slots=sizes.slots,
            blocks=limits.blocks,
            cache_bytes=sizes.cache_bytes,
            cached_tokens=int(min(limits.blocks, limits.cache_allowance) + host_blocks) * limits.block_size,
            on_gpu=gpu is not None,
            limits=limits,
            load=core.scheduler.load,
            log=log,
            lora_targets=lora_targets,
        )


def load_follower(start: FollowerConfig, channel: Channel) -> Runner:
    """Loads the partition of a rank other than 0, while rank 0 runs `load_core`."""
    config, folder = start.config, Path(start.config.model)
    if start.gpu_index is not None:
        torch.cuda.set_device(start.gpu_index)
    spec = spec_from(checkpoint.config_file_of(folder), trust_remote_code=config.trust_remote_code)
    return _build_runner(config, folder, spec, devices.find_gpu(config, []), [], Follower(start, channel)).runner


def _build_runner(
    config: EngineConfig, folder: Path, spec: ModelSpec, gpu: Gpu | None, log: Log, coordinator: Coordinator | None
) -> BuiltRunner:
    is_dummy, pickled = config.load_format == "dummy", config.load_format == "pt"
    source = RandomTensors(spec.dtype, spec.matrix_weights) if is_dummy else open_tensors(folder, pickled=pickled)
    rounding = devices.choose_rounding(config, folder, source.format)
    dtype = devices.choose_dtype(config, source.dtype, gpu, overflows_float16=spec.family.overflows_float16)
    backend = devices.open_backend(config, gpu, dtype, log)
    weights = WeightLoader(source, dtype, backend, rounding, dequantizes=config.dtype == "float32")
    weights.threads = devices.threads_of_a_rank(config, host.usable_cores())
    summary = f"{source.count / 1e6:,.0f}M {'RANDOM ' * is_dummy}weights in {weights.name}"
    log.append((logging.INFO, f"Back end: {backend.description}; {summary}"))
    if not spec.family.native:
        log.append((logging.INFO, f"The {spec.config.model_type} layers run as transformers' code"))

    builder = RunnerBuilder(config, spec, weights, log, coordinator)
    built = builder.on_gpu(gpu) if gpu else builder.on_cpu()
    host.release_freed_memory()
    return built


class RunnerBuilder:
    """Loads the model, fits a KV cache into the memory that is left, and measures what a step costs.

    With a `coordinator`, every rank runs one, trial steps and all, and they agree on whatever a plan depends on.
    """

    def __init__(
        self, config: EngineConfig, spec: ModelSpec, weights: WeightLoader, log: Log, coordinator: Coordinator | None
    ) -> None:
        self._config = config
        self._spec = spec
        self._weights = weights
        self._backend = backend = weights.backend
        self._log = log
        self._coordinator = coordinator
        self._partition = coordinator.partition if coordinator else WHOLE
        self._on_gpu = backend.device.type != "cpu"
        own_weights = self._partition.weight_count(spec, weights.source.count)
        self._weight_bytes = int(own_weights * backend.bytes_per_weight(weights.bits))
        self._sizes = choose_sizes(config, spec, log, on_gpu=self._on_gpu)
        own_caches = list(map(self._partition.cache, spec.caches))
        self._layout = plan_layout(own_caches, backend.kv_bytes_per_slot, config.block_size, self._sizes.context)
        self._block_bytes = self._layout.block_bytes
        cache_bytes = config.kv_cache_memory_bytes or least_cache_bytes(self._layout)
        self._min_cache = {"the KV cache (--kv-cache-memory-bytes)": cache_bytes}
        slots = config.max_loras + 1  # one is for the starved
        loras = LoraBank(backend, weights.dtype, slots=slots, max_rank=config.max_lora_rank)
        self._loras = loras if config.enable_lora else None

    def on_cpu(self) -> BuiltRunner:
        available_bytes = self._host_bytes()
        needs = {"the weights": self._weight_bytes, "working space": CPU_WORKING_BYTES}
        kind = "memory for each rank" if self._coordinator else "memory"
        require_memory(kind, available_bytes, needs | self._min_cache)
        spare_bytes = available_bytes - sum(needs.values())
        cache = self._allocate_cache(spare_bytes // 2, spare_bytes)
        return self._measured(self._start_cpu_runner(self._load_model(), cache), cache, gpu=None)

    def on_gpu(self, gpu: Gpu) -> BuiltRunner:
        gpu.release_unused()
        free_at_start, total_bytes = gpu.memory()
        allowed_bytes, kind = free_at_start - GPU_MARGIN_BYTES, "GPU memory"
        share_bytes = int(total_bytes * (self._config.gpu_memory_utilization or DEFAULT_GPU_UTILIZATION))
        if share_bytes < allowed_bytes and not self._config.kv_cache_memory_bytes:
            allowed_bytes, kind = share_bytes, "GPU memory within --gpu-memory-utilization"
        require_memory(kind, allowed_bytes, {"the weights": self._weight_bytes} | self._min_cache)

        if obstacle := self._obstacle_to_graphs():
            self._log.append((logging.INFO, f"CUDA graphs are off, because {obstacle}"))
        model = self._load_model()
        gpu.release_unused()
        # A runner without a cache, measured while its graphs and its largest step's memory are still held.
        trial = self._start_gpu_runner(model, KVCache(self._backend, self._layout, 0), gpu)
        used_bytes = free_at_start - gpu.memory()[0] + staging_bytes(self._config, self._block_bytes)
        del trial
        gpu.release_unused()
        require_memory(kind, allowed_bytes, {"the weights and the largest step": used_bytes} | self._min_cache)

        cache = self._allocate_cache(self._min_over_ranks(allowed_bytes - used_bytes), math.inf)
        return self._measured(self._start_gpu_runner(model, cache, gpu), cache, gpu)

    def _min_over_ranks(self, number: int) -> int:
        return self._coordinator.min_over_ranks(number) if self._coordinator else number

    def _host_bytes(self) -> int:
        """This rank's share of the machine's available memory."""
        return self._min_over_ranks(host.available_bytes()) // self._partition.ranks

    def _load_model(self) -> CausalLM:
        hidden = self._partition.rank > 0 or not os.isatty(STDERR)
        with Progress(console=Console(stderr=True, quiet=hidden), disable=hidden) as progress:
            task = progress.add_task("Loading weights", total=self._weights.source.count)
            self._weights.on_read = lambda count: progress.advance(task, count)
            peers = self._connect(self._coordinator) if self._coordinator else None
            model = load_model(self._spec, self._weights, self._sizes.context, peers, self._loras)
        self._min_over_ranks(0)  # so that no step waits for a rank that fails to load
        return model

    def _connect(self, coordinator: Coordinator) -> Collectives:
        peers = coordinator.connect(self._backend.device)
        summary = (
            f"Tensor parallelism: {coordinator.partition.ranks} ranks over {peers.name}, each with "
            f"{self._weight_bytes / 1e6:,.0f} MB of weights. Threads and the KV cache's bytes are given for one rank"
        )
        self._log.append((logging.INFO, summary))
        return peers

    def _allocate_cache(self, offered_bytes: int, spare_bytes: float) -> KVCache:
        blocks, context = fit_cache(self._config, self._sizes, self._layout, offered_bytes, self._log)
        prefixes = fit_prefixes(self._config, blocks, self._block_bytes, spare_bytes, self._log)
        self._sizes = replace(
            self._sizes, context=context, cache_bytes=blocks * self._block_bytes, prefix_blocks=prefixes
        )
        return KVCache(self._backend, self._layout, blocks)

    def _obstacle_to_graphs(self) -> str | None:
        return "the model is split among ranks" if self._coordinator else None

    def _start_cpu_runner(self, model: CausalLM, cache: KVCache) -> Runner:
        if self._partition.rank > 0:
            return FollowerRunner(model, cache, Tensor.cpu, self._loras)
        choose = self._backend.choose if isinstance(self._backend, CpuBackend) else choose_rows
        return CpuRunner(model, cache, partial(sample_rows, choose=choose), self._loras)

    def _start_gpu_runner(self, model: CausalLM, cache: KVCache, gpu: Gpu) -> Runner:
        runner = self._new_gpu_runner(model, cache, gpu)
        Profiler(runner, cache, self._sizes, gpu.synchronize).warm_up(self._config.speculative_ngram)
        return runner

    def _new_gpu_runner(self, model: CausalLM, cache: KVCache, gpu: Gpu) -> Runner:
        if self._partition.rank > 0:
            return FollowerRunner(model, cache, gpu.upload, self._loras)
        config, sizes = self._config, self._sizes
        sampler = open_sampler(config, gpu, self._spec.vocab_size, sizes.slots)
        runner = GpuRunner(model, cache, gpu, sampler, self._loras, slots=sizes.slots, context=sizes.context)
        if config.previews("pieces") and not self._coordinator:  # other ranks couldn't drop a step at the same layer
            runner.queue_in_pieces()
        if not (config.enforce_eager or self._obstacle_to_graphs()):
            runner.record_graphs(sizes.step_tokens)
        return runner

    def _measured(self, runner: Runner, cache: KVCache, gpu: Gpu | None) -> BuiltRunner:
        config, profiler = self._config, Profiler(runner, cache, self._sizes, gpu.synchronize if gpu else lambda: None)
        cost = profiler.measure_step_cost(self._sizes.step_tokens if gpu else CPU_TRIAL_TOKENS)
        steps_resume = isinstance(runner, CpuRunner) and runner.resumes
        if steps_resume and not config.max_num_batched_tokens:
            self._sizes = lengthen_steps(self._sizes, cost)
        limits = Limits(
            slots=self._sizes.slots,
            step_tokens=self._sizes.step_tokens,
            blocks=cache.scratch_block,
            block_size=cache.block_size,
            fcfs=config.scheduling_policy == "fcfs",
            prompts_run_alone=not gpu,  # a GPU's step costs little more when it is full
            first_token_delay=FIRST_TOKEN_DELAY if config.previews("pieces") else math.inf,
            steps_resume=steps_resume,
            swap=add_swap(config, cache, gpu, self._block_bytes, self._host_bytes(), profiler, cost, self._log),
            max_step_s=config.max_step_ms / 1000,
            max_starvation_s=config.max_starvation_s or math.inf,
            starvation_share=config.starvation_share,
            cache_allowance=self._sizes.prefix_blocks,
            draft_tokens=config.speculative_ngram,
            max_loras=config.max_loras if config.enable_lora else 0,
            cache=cache.costs,
        )
        self._min_over_ranks(0)  # no rank is ready until all are
        return BuiltRunner(runner, limits, cost, self._sizes, self._loras.shapes if self._loras else {})
