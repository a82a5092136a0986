"""From settings to a loaded core."""

import logging

from headway.engine import checkpoint, devices, host
from headway.engine.assembly import Assembly
from headway.engine.config import EngineConfig
from headway.engine.core import EngineCore
from headway.engine.messages import Log, Ready
from headway.engine.models.spec import read_spec
from headway.engine.models.weights import Checkpoint, RandomTensors, Weights
from headway.errors import starting


def load_core(config: EngineConfig, *, overlap: bool | None = None) -> tuple[EngineCore, Ready]:
    """By default, steps overlap on a GPU only: on the CPU, a step occupies the thread that would plan the next."""
    with starting(f"load {config.model!r}"):
        log: Log = []
        gpu = devices.find_gpu(config, log)
        config_file = checkpoint.fetch_config(config.model, config.revision)
        if config.trust_remote_code:  # config.json may name a class in the files beside it
            checkpoint.fetch_files(config.model, config.revision, with_weights=False, with_code=True)
        with starting(f"read {config_file}"):
            spec = read_spec(config_file, trust_remote_code=config.trust_remote_code)
        is_dummy, pickled = config.load_format == "dummy", config.load_format == "pt"
        folder = checkpoint.fetch_files(config.model, config.revision, with_weights=not is_dummy, pickled=pickled)
        eos_token_ids = checkpoint.read_eos_token_ids(folder, spec.eos_token_id)

        source = RandomTensors(spec) if is_dummy else Checkpoint(folder, pickled=pickled)
        dtype = devices.choose_dtype(config, source.dtype, gpu, overflows_float16=spec.family.overflows_float16)
        backend = devices.open_backend(config, gpu, dtype, log)
        type_name = config.quantization or devices.name_of(dtype)
        weights = f"{source.count / 1e6:,.0f}M {'RANDOM ' * is_dummy}weights in {type_name}"
        log.append((logging.INFO, f"Back end: {backend.description}; {weights}"))
        if not spec.family.native:
            log.append((logging.INFO, f"The {spec.config.model_type} layers run as transformers' code"))

        assembly = Assembly(config, spec, Weights(source, dtype, backend.device), backend, log)
        core = assembly.on_gpu(gpu, overlap=overlap is not False) if gpu else assembly.on_cpu(overlap=bool(overlap))
        host.release_freed_memory()
        limits = core.scheduler.limits
        return core, Ready(
            folder=str(folder),
            vocab_size=spec.vocab_size,
            max_model_len=assembly.sizes.context,
            eos_token_ids=eos_token_ids,
            slots=assembly.sizes.slots,
            blocks=limits.blocks,
            cached_tokens=int(min(limits.blocks, limits.cache_allowance)) * limits.block_size,
            on_gpu=gpu is not None,
            load=core.scheduler.load,
            log=log,
        )
