"""From settings to a loaded core."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from headway import host
from headway.engine.config import EngineConfig
from headway.engine.core import devices
from headway.engine.core.assembly import Assembled, Assembly
from headway.engine.core.engine_core import EngineCore
from headway.engine.distributed.channel import Channel, Start
from headway.engine.distributed.leader import Leader
from headway.engine.distributed.runners import LeadingRunner
from headway.engine.distributed.team import Follower, Team
from headway.engine.models.parts import check_divisible
from headway.engine.models.spec import ModelSpec, read_spec
from headway.engine.models.weights import Checkpoint, RandomTensors, Weights
from headway.engine.process.messages import EngineInfo, Log
from headway.engine.runner.base import Runner
from headway.engine.weights import checkpoint
from headway.errors import StartupError, starting
from headway_kernels.gpu import Gpu


def load_core(
    config: EngineConfig, *, overlap: bool | None = None, supervised: bool = False
) -> tuple[EngineCore, EngineInfo]:
    """By default, steps overlap on a GPU only: on the CPU, a step occupies the thread that would plan the next.

    A `supervised` process ends as soon as another rank dies. In any other, the next step raises.
    """
    with starting(f"load {config.model!r}"):
        log: Log = []
        gpu = devices.find_gpu(config, log)
        other_gpus = devices.find_other_gpus(config, gpu)
        source = config.model, config.revision, config.download_dir
        config_file = checkpoint.fetch_config(*source)
        if config.trust_remote_code:  # config.json may name a class in the files beside it
            checkpoint.fetch_files(*source, with_weights=False, with_code=True)
        with starting(f"read {config_file}"):
            spec = read_spec(config_file, trust_remote_code=config.trust_remote_code)
        if ignored := ", ".join(spec.ignored_rope_settings):
            log.append((logging.WARNING, f"These rope settings in config.json have no effect: {ignored:.200}"))
        check_divisible(spec, config.tensor_parallel_size)
        is_dummy, pickled = config.load_format == "dummy", config.load_format == "pt"
        folder = checkpoint.fetch_files(*source, with_weights=not is_dummy, pickled=pickled)
        eos_token_ids = checkpoint.read_eos_token_ids(folder, spec.eos_token_id)

        if other_gpus:
            settled = replace(config, model=str(folder), revision=None, device="cuda" if gpu else "cpu")
            leader = Leader(settled, supervised=supervised)
            with leader.in_lockstep(StartupError):
                leader.start(other_gpus)
                runner, limits, cost, sizes = _assemble(config, folder, spec, gpu, log, leader)
            runner = LeadingRunner(runner, leader)
        else:
            runner, limits, cost, sizes = _assemble(config, folder, spec, gpu, log, team=None)
        overlap = gpu is not None if overlap is None else overlap
        core = EngineCore(limits, cost, runner, overlap=overlap, may_abandon=not other_gpus)
        return core, EngineInfo(
            folder=str(folder),
            vocab_size=spec.vocab_size,
            max_model_len=sizes.context,
            eos_token_ids=eos_token_ids,
            slots=sizes.slots,
            blocks=limits.blocks,
            cache_bytes=sizes.cache_bytes,
            cached_tokens=int(min(limits.blocks, limits.cache_allowance)) * limits.block_size,
            on_gpu=gpu is not None,
            load=core.scheduler.load,
            log=log,
        )


def load_follower(start: Start, channel: Channel) -> Runner:
    """What a rank other than 0 does meanwhile."""
    config, folder = start.config, Path(start.config.model)
    if start.gpu_index is not None:
        torch.cuda.set_device(start.gpu_index)
    spec = read_spec(folder / "config.json", trust_remote_code=config.trust_remote_code)
    return _assemble(config, folder, spec, devices.find_gpu(config, []), [], Follower(start, channel)).runner


def _assemble(
    config: EngineConfig, folder: Path, spec: ModelSpec, gpu: Gpu | None, log: Log, team: Team | None
) -> Assembled:
    is_dummy = config.load_format == "dummy"
    source = RandomTensors(spec) if is_dummy else Checkpoint(folder, pickled=config.load_format == "pt")
    dtype = devices.choose_dtype(config, source.dtype, gpu, overflows_float16=spec.family.overflows_float16)
    backend = devices.open_backend(config, gpu, dtype, log)
    type_name = config.quantization or devices.name_of(dtype)
    weights = f"{source.count / 1e6:,.0f}M {'RANDOM ' * is_dummy}weights in {type_name}"
    log.append((logging.INFO, f"Back end: {backend.description}; {weights}"))
    if not spec.family.native:
        log.append((logging.INFO, f"The {spec.config.model_type} layers run as transformers' code"))

    assembly = Assembly(config, spec, Weights(source, dtype, backend.device), backend, log, team)
    assembled = assembly.on_gpu(gpu) if gpu else assembly.on_cpu()
    host.release_freed_memory()
    return assembled
