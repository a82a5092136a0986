"""From settings to a loaded core."""

import logging

from rich.console import Console
from rich.progress import Progress

from headway.engine import checkpoint, host
from headway.engine.capacity import plan_capacity
from headway.engine.config import EngineConfig
from headway.engine.core import EngineCore
from headway.engine.messages import Ready
from headway.engine.models.llama import Llama
from headway.engine.models.spec import ModelSpec, read_spec
from headway.engine.models.weights import Weights
from headway.engine.runner import Runner
from headway.errors import StartupError, starting
from headway.scheduling.scheduler import Limits
from headway_kernels.backend import Backend
from headway_kernels.cpu.backend import CpuBackend, usable_instruction_sets
from headway_kernels.reference import ReferenceBackend

REINSTALL = "Install a C++ compiler and Python's headers, then reinstall Headway."
FALLBACK_WARNING = (
    "*** THE CPU KERNELS WERE NOT COMPILED. *** The torch reference back end is several times slower, and a "
    f"request's answer may depend on what else is running. {REINSTALL}"
)


def load_core(config: EngineConfig, *, overlap: bool = False) -> tuple[EngineCore, Ready]:
    with starting(f"load {config.model!r}"):
        return _load(config, overlap)


def _load(config: EngineConfig, overlap: bool) -> tuple[EngineCore, Ready]:
    backend, log = _open_backend(config)
    config_file = checkpoint.fetch_config(config.model, config.revision)
    with starting(f"read {config_file}"):
        spec = read_spec(config_file)
    folder = checkpoint.fetch_files(config.model, config.revision)
    eos_token_ids = checkpoint.read_eos_token_ids(folder, spec.eos_token_id)
    weights = Weights(folder, config.dtype)
    capacity = plan_capacity(
        config,
        model_context=spec.max_positions,
        weight_bytes=weights.count * backend.bytes_per_weight(weights.dtype),
        token_bytes=spec.layers * backend.kv_bytes_per_slot(spec.heads),
        available_bytes=host.available_bytes(),
    )
    model = _load_model(spec, weights, backend, capacity.max_model_len)
    caches = [backend.allocate_kv(spec.heads, capacity.blocks * config.block_size) for _ in range(spec.layers)]
    limits = Limits(
        slots=config.max_num_seqs,
        step_tokens=config.step_tokens,
        blocks=capacity.blocks,
        block_size=config.block_size,
        preempt_for_slots=config.scheduling_policy == "priority",
    )
    core = EngineCore(limits, Runner(model, caches, config.block_size), overlap=overlap)
    dtype = str(weights.dtype).removeprefix("torch.")
    log.append((logging.INFO, f"Back end: {backend.description}; {weights.count / 1e6:,.0f}M weights in {dtype}"))
    return core, Ready(str(folder), spec.vocab_size, capacity.max_model_len, eos_token_ids, log + capacity.log)


def _open_backend(config: EngineConfig) -> tuple[Backend, list[tuple[int, str]]]:
    threads = config.num_threads or host.usable_cores()
    if config.kernels == "reference":
        return ReferenceBackend(threads), []
    usable = usable_instruction_sets()
    if config.kernels == "auto":
        if not usable:
            return ReferenceBackend(threads), [(logging.WARNING, FALLBACK_WARNING)]
        return CpuBackend(usable[0], threads), []
    if config.kernels not in usable:
        reason = "This processor doesn't run them." if usable else f"They were not compiled. {REINSTALL}"
        raise StartupError(f"The {config.kernels} kernels can't be used. {reason}")
    return CpuBackend(config.kernels, threads), []


def _load_model(spec: ModelSpec, weights: Weights, backend: Backend, max_length: int) -> Llama:
    with Progress(console=Console(stderr=True)) as progress:
        task = progress.add_task("Loading weights", total=weights.count)
        weights.on_read = lambda count: progress.advance(task, count)
        return Llama(spec, weights, backend, max_length)
